"""Measurements beyond one pair's TRE: python -m benchmarks.studies STUDY FOLDER..."""

import argparse
import sys
from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np

import lipreg
from benchmarks.dirlab.cases import PairFolder
from lipreg.fields.resample import resample
from lipreg.io.images import read_volume
from lipreg.io.points import read_points
from lipreg.registration.default import schedules
from lipreg.registration.default.refinement import Level
from lipreg.registration.lungs import find_lungs

BONE_HU, SPINE_MM = 150, 25


def phases(folders: list[Path]) -> None:
    """A cycle against separate runs, for a folder of NAME.nii.gz and NAME_points.csv."""
    (folder,) = folders
    paths = sorted(folder.glob("*.nii.gz"))
    images = [read_volume(path) for path in paths]
    points = [
        read_points(str(path).replace(".nii.gz", "_points.csv"), image.grid)
        for path, image in zip(paths, images, strict=True)
    ]
    began = perf_counter()
    separate = [lipreg.register(images[0], image).to_moving(points[0]) for image in images[1:]]
    halfway = perf_counter()
    together = lipreg.register_phases(images).carry_points(points[0])[1:]
    times = 0, halfway - began, perf_counter() - halfway
    for name, mapped, seconds in zip(
        ("unregistered", "separate", "cycle"), ([points[0]], separate, together), times, strict=True
    ):
        errors = np.linalg.norm(np.subtract(mapped, points[1:]), axis=2).mean(1)
        print(f"{name}: TRE {errors.mean():.3f} mm in {seconds:.1f} s; by phase {errors.round(2)}")


def bones(folders: list[Path]) -> None:
    """How far the spine is moved, and how well the bones overlap, for scans of one sitting."""
    for folder in folders:
        (fixed, moving), _, _ = PairFolder(folder.name, folder).read()
        bone = fixed.array > BONE_HU
        points = fixed.grid.to_world(np.argwhere(bone))
        lungs = fixed.grid.to_world(np.argwhere(find_lungs(fixed).array))
        # The bone on the midline, behind the middle of the lungs and level with them.
        (x, y, z), (middle, front, _) = points.T, lungs.mean(0)
        level = (z > lungs[:, 2].min()) & (z < lungs[:, 2].max())
        spine = points[(np.abs(x - middle) < SPINE_MM) & (y > front) & level]
        results = {r: lipreg.register(fixed, moving, region=r) for r in ("auto", "lungs")}
        for name, motion in {
            "unregistered": None,
            **{r: v.deformation for r, v in results.items()},
        }.items():
            warped = resample(moving, fixed.grid, motion, fill=None).array > BONE_HU
            dice = 2 * (bone & warped).sum() / (bone.sum() + warped.sum())
            moved = np.linalg.norm(motion.forward(spine) - spine, axis=1).mean() if motion else 0
            print(f"{folder.name}, {name}: the spine moves {moved:.2f} mm; bone Dice {dice:.2f}")


def ablation(folders: list[Path]) -> None:
    """What the networks and the refinement each earn, inside the given masks and in a body."""
    schedule, layers = schedules.SCHEDULES["default"], schedules.LAYER_LEVELS["default"]
    pyramid = [Level(8, 32, 6, 500), Level(5, 24, 6, 200), *schedule.coarse]
    variants = {
        "both": ("lungs", schedule, layers),
        "networks alone": ("lungs", schedule._replace(coarse=[], levels=[]), layers),
        "refinement alone": ("lungs", schedule._replace(stages=[]), layers),
        "a pyramid instead": ("lungs", schedule._replace(stages=[], coarse=pyramid), layers),
        "whole body": ("auto", schedule, layers),
        "whole body, no network": ("auto", schedule, layers._replace(networks=0)),
    }
    for folder in folders:
        images, (fixed_mask, moving_mask), (start, truth) = PairFolder(folder.name, folder).read()
        print(f"{folder.name}, unregistered: {np.linalg.norm(start - truth, axis=1).mean():.2f} mm")
        given: dict[str, Any] = {"fixed_mask": fixed_mask, "moving_mask": moving_mask}
        given |= {"fixed_points": start, "moving_points": truth}
        for name, (region, some_steps, some_layers) in variants.items():
            with (
                patch.dict(schedules.SCHEDULES, default=some_steps),
                patch.dict(schedules.LAYER_LEVELS, default=some_layers),
            ):
                summary = attempt(*images, region=region, **given).summary
            if region == "lungs" or summary["fitted"] == "body":
                print(
                    "{}, {}: {tre:.2f} mm in {seconds:.1f} s".format(folder.name, name, **summary)
                )


def volumes(folders: list[Path]) -> None:
    """det J summed over the given fixed mask, against the volume of the given moving mask."""
    for folder in folders:
        images, (fixed, moving), _ = PairFolder(folder.name, folder).read()
        if fixed is None or moving is None:
            sys.exit(f"{folder} needs both masks")
        row = lipreg.maps(lipreg.register(*images), labels=fixed).table[-1]  # the mask's own
        true_ml = np.count_nonzero(moving.array) * moving.grid.voxel_volume / 1000
        print(f"{folder.name}: {row['moving_ml'] / true_ml - 1:+.2%} of {true_ml:.0f} ml")


def unrelated(folders: list[Path]) -> None:
    """The similarity that the fit reaches between the pairs' different patients."""
    for first, second in permutations(folders, 2):
        summary = attempt(first / "fixed.nii.gz", second / "moving.nii.gz").summary
        print(first.name, second.name, "{similarity_after:.2f} {status}".format(**summary))


def attempt(*images: Any, **options: Any) -> lipreg.Result:
    """The result, of a failed fit too."""
    try:
        return lipreg.register(*images, **options)
    except lipreg.RegistrationError as error:
        return error.result


def run_study(description: str | None, *studies: Callable[[list[Path]], None]) -> None:
    """The one that the command line names, on its folders."""
    named = {study.__name__: study for study in studies}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("study", choices=named)
    parser.add_argument("folders", nargs="+", type=Path)
    arguments = parser.parse_args()
    named[arguments.study](arguments.folders)


if __name__ == "__main__":
    run_study(__doc__, phases, bones, ablation, volumes, unrelated)
