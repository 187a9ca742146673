"""Measurements beyond one pair's TRE: python -m benchmarks.studies STUDY FOLDER..."""

import argparse
import sys
from itertools import permutations
from pathlib import Path
from time import perf_counter

import numpy as np

import lipreg
from benchmarks.dirlab.cases import PairFolder
from lipreg.io.images import read_volume
from lipreg.io.points import read_points
from lipreg.registration.lungs import find_body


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
    times = halfway - began, perf_counter() - halfway
    for name, mapped, seconds in zip(
        ("separate", "cycle"), (separate, together), times, strict=True
    ):
        errors = np.linalg.norm(np.subtract(mapped, points[1:]), axis=2).mean(1)
        print(f"{name}: TRE {errors.mean():.3f} mm in {seconds:.1f} s; by phase {errors.round(2)}")


def body(folders: list[Path]) -> None:
    """What region="body" gains outside the lungs, and what it costs inside."""
    for folder in folders:
        (fixed, moving), _, points = PairFolder(folder.name, folder).read()
        landmarks = {"fixed_points": points[0], "moving_points": points[1]}
        results = {
            r: lipreg.register(fixed, moving, region=r, **landmarks) for r in ("lungs", "body")
        }
        warped = {r: result.warp_volume(moving, fill=np.nan).array for r, result in results.items()}
        outside = find_body(fixed).array & ~results["lungs"].fixed_mask.array
        outside &= (warped["lungs"] > -1500) & (warped["body"] > -1500)
        for region, result in results.items():
            a, b = fixed.array[outside], warped[region][outside]
            print(
                f"{folder.name}, {region}: TRE {result.summary['tre']:.2f} mm; outside the lungs "
                f"correlation {np.corrcoef(a, b)[0, 1]:.3f}, {np.abs(a - b).mean():.0f} HU apart"
            )


def volumes(folders: list[Path]) -> None:
    """det J summed over the given fixed mask, against the volume of the given moving mask."""
    for folder in folders:
        images, (fixed, moving), _ = PairFolder(folder.name, folder).read()
        if fixed is None or moving is None:
            sys.exit(f"{folder} needs both masks")
        (row,) = lipreg.maps(lipreg.register(*images), labels=fixed).table
        true_ml = np.count_nonzero(moving.array) * moving.grid.voxel_volume / 1000
        print(f"{folder.name}: {row['moving_ml'] / true_ml - 1:+.2%} of {true_ml:.0f} ml")


def unrelated(folders: list[Path]) -> None:
    """The similarity that the fit reaches between the pairs' different patients."""
    for first, second in permutations(folders, 2):
        try:
            result = lipreg.register(first / "fixed.nii.gz", second / "moving.nii.gz")
        except lipreg.RegistrationError as error:
            result = error.result
        print(first.name, second.name, "{similarity_after:.2f} {status}".format(**result.summary))


STUDIES = {study.__name__: study for study in (phases, body, volumes, unrelated)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("folders", nargs="+", type=Path)
    arguments = parser.parse_args()
    STUDIES[arguments.study](arguments.folders)
