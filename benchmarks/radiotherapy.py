"""DICOM-RT against plastimatch, and its speed: python -m benchmarks.radiotherapy STUDY FOLDER...

A folder holds a CT series, an RTSTRUCT, an RTDOSE, or several of them.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pydicom

import lipreg
from benchmarks.plastimatch import DVH_STEP_GY, histograms, masks_of
from benchmarks.studies import run_study
from lipreg.api.structures import redrawn
from lipreg.fields.deformation import Deformation, lattice_grid
from lipreg.fields.resample import resample
from lipreg.fields.sampling import world_points
from lipreg.geometry import Volume
from lipreg.io.dicom import rtstruct
from lipreg.io.dicom.derived import write_ct
from lipreg.io.dicom.files import file_kind
from lipreg.io.dicom.reg import write_reg
from lipreg.io.images import read_structures, read_volume
from lipreg.io.sources import read_reference
from lipreg.io.structures import StructureSet
from lipreg.registration.lungs import find_body

DOSE = "RT Dose Storage"
PIXEL_MM = 0.5  # on which plastimatch fills the structures for a DVH


def dvh(folders: list[Path]) -> None:
    """Each structure's figures against plastimatch's."""
    for folder in folders:
        dose, contours = _find(folder, DOSE), _find(folder, rtstruct.KIND)
        summed = lipreg.accumulate(dose, structures=contours)
        grid, top = summed.total.grid, float(summed.total.array.max())
        steps = np.array([1, *(PIXEL_MM / grid.spacing[1:])])
        theirs = histograms(dose, contours, grid.subgrid((0, 0, 0), steps, grid.shape / steps), top)
        for row, (_, histogram) in zip(summed.table, summed.structures, strict=True):
            percents = theirs[row["structure"]]
            doses = DVH_STEP_GY * (np.arange(len(percents)) - 0.5).clip(0)  # the bins' lower edges
            mean = np.trapezoid(percents, doses) / 100
            gaps = [
                abs(row[f"D{share}%"] - np.interp(-share, -percents, doses))
                for share in (98, 95, 50, 5, 2)
            ]
            curve = np.abs(histogram.percent_at(doses) - percents).max()
            print(
                f"{row['structure']:<16} {row['ml']:8.1f} ml: mean {row['Dmean'] / mean - 1:+.2%}; "
                f"D figures within {max(gaps) / top:.2%} of the peak; V within {curve:.2f} points"
            )


def shift(folders: list[Path]) -> None:
    """The Dice of shifted contours with the originals, both as plastimatch fills them."""
    for folder in folders:
        contours, scan = _find(folder, rtstruct.KIND), read_reference(folder, "CT")
        for slices in (2.0, 1.3):
            matrix = np.eye(4)
            matrix[:3, 3] = 3.3, -2.1, slices * scan.grid.spacing[0]
            with TemporaryDirectory() as scratch:
                write_reg(reg := Path(scratch, "reg.dcm"), matrix, scan, scan)
                lipreg.apply(reg, contours, output := Path(scratch, "rs.dcm"), like=folder)
                ours = masks_of(output, scan.grid)
            truth = masks_of(contours, scan.grid.moved(matrix), xor=True)
            scores = (
                f"{name} {2 * (mask & ours[name]).sum() / (mask.sum() + ours[name].sum()):.4f}"
                for name, mask in truth.items()
            )
            print(f"{slices} slices: {', '.join(scores)}")


def speed(folders: list[Path]) -> None:
    """For the first folder's CT and contours, with its body added, and the last folder's dose."""
    moving, scan = folders[0], read_reference(folders[0], "CT")
    ct = read_volume(moving)
    with TemporaryDirectory() as scratch:
        fixed, contours, carried, dose, output = (
            Path(scratch, name) for name in ("fixed", "a.dcm", "b.dcm", "dose.dcm", "out.dcm")
        )
        nodes = lattice_grid(ct.grid, 8.0)
        offsets = world_points(nodes).numpy() - nodes.corners().mean(0)
        breath = np.exp(-np.square(offsets / 110).sum(-1, keepdims=True)) * (2, 4, -12)
        fixed.mkdir()
        motion = Deformation(Volume(breath.astype(np.float32), nodes))
        write_ct(fixed, resample(ct, ct.grid, motion, fill=-1000), scan)
        given = read_structures(_find(moving, rtstruct.KIND), "contours").structures
        (body,) = StructureSet.of(find_body(ct), "the body").structures
        everything = StructureSet([*given, replace(body, name="Body", number=99)])
        rtstruct.write_rtstruct(contours, redrawn(everything, ct.grid), scan, "with the body")
        data = pydicom.dcmread(path := _find(folders[-1], DOSE))
        away = ct.grid.corners().mean(0) - read_volume(path).grid.corners().mean(0)
        data.ImagePositionPatient = (data.ImagePositionPatient + away).round(3).tolist()
        data.FrameOfReferenceUID = scan.headers[0].FrameOfReferenceUID
        data.save_as(dose)

        result = lipreg.register(fixed, moving)
        print(f"register {ct.grid.shape}: {result.summary['seconds']:.1f} s")
        back = {"like": moving, "to": "moving"}
        for name, job in {
            "carry the contours": lambda: lipreg.apply(result, contours, carried, like=fixed),
            "carry them back": lambda: lipreg.apply(result, carried, output, **back),
            "carry the dose": lambda: lipreg.apply(result, dose, output, like=fixed),
            "carry a dose back": lambda: lipreg.apply(result, dose, output, **back),
            "write the CT": lambda: lipreg.apply(result, moving, f"{scratch}/ct", like=fixed),
            "export": lambda: lipreg.export(
                result, output, tool="dicom", fixed=fixed, moving=moving
            ),
            "evaluate": lambda: lipreg.evaluate(
                result, fixed_labels=carried, moving_labels=contours
            ),
            "accumulate two doses": lambda: lipreg.accumulate(
                [dose] * 2, [result] * 2, like=fixed, structures=carried
            ).save(f"{scratch}/sum"),
        }.items():
            began = perf_counter()
            job()
            print(f"{name}: {perf_counter() - began:.1f} s")


def _find(folder: Path, kind: str) -> Path:
    return next(path for path in sorted(folder.rglob("*")) if file_kind(path, "file") == kind)


if __name__ == "__main__":
    run_study(__doc__, dvh, shift, speed)
