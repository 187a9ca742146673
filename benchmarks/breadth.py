"""Every feature through every interface: python -m benchmarks.breadth PAIR_FOLDER... [--only ...]

Python and MONAI calls are timed with their modules imported. Commands include start-up and files.
"""

import argparse
from collections.abc import Callable
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pydicom
from monai.transforms import LoadImaged

import lipreg
from benchmarks.timing import command, seconds
from lipreg.geometry import Volume
from lipreg.io.images import read_volume, write_volume
from lipreg.monai import Registerd, ddf_to_itk
from lipreg.registration.lungs import find_lungs
from lipreg.registration.paper.single import STEPS

type Call = Callable[[], object]
# The paper's methods with their number of steps. The two slow ones are cut short.
BASELINES = {"lipschitz-siren": STEPS, "lipschitz-ffn": STEPS, "siren": 25, "nodeo": 15}


def features(pair: Path) -> dict[str, tuple[Call | None, str | None, Call | None]]:
    """Each feature's Python call, command and MONAI call, with their inputs written here."""
    paths = {side: pair / f"{side}.nii.gz" for side in ("fixed", "moving")}
    fixed, moving = map(read_volume, paths.values())
    for name, path in paths.items():
        Path(f"{name}.nii.gz").symlink_to(path)
    result = lipreg.register(fixed, moving)
    result.save("t.safetensors")
    lipreg.export(result, "field.nii.gz")
    gaps = np.zeros(fixed.grid.shape, bool)
    gaps[4::8] = True
    write_volume("gaps.nii.gz", Volume(gaps, fixed.grid))
    write_volume("lungs.nii.gz", result.fixed_mask)
    write_dicom(moving, Path("dicom"))
    Path("pairs.csv").write_text("id,fixed,moving\na,fixed.nii.gz,moving.nii.gz\n")
    sample = LoadImaged(["fixed", "moving"], ensure_channel_first=True)(dict(paths.items()))
    ddf = Registerd()(sample)["ddf"]
    points = np.random.default_rng(0).normal(moving.grid.corners().mean(0), 30, (100_000, 3))

    def baseline(method: str, steps: int) -> None:
        with suppress(lipreg.RegistrationError):  # a fit that is cut short may well fail
            lipreg.register(fixed, moving, method=method, steps=steps)

    both, saved = "fixed.nii.gz moving.nii.gz", "t.safetensors"
    return {
        "read NIfTI": (partial(read_volume, "moving.nii.gz"), None, None),
        "read DICOM": (partial(read_volume, "dicom"), None, None),
        "find one mask": (partial(find_lungs, fixed), None, None),
        "register": (
            partial(lipreg.register, fixed, moving),
            f"register {both} -o out",
            partial(Registerd(), sample),
        ),
        "warp": (partial(result.warp, moving), f"apply {saved} moving.nii.gz -o w.nii.gz", None),
        "warp back": (
            partial(result.warp, fixed, to="moving"),
            f"apply {saved} fixed.nii.gz --to moving -o w.nii.gz",
            None,
        ),
        "invert 100,000 points": (partial(result.to_fixed, points), None, None),
        "export": (
            partial(lipreg.export, result, "u.nii.gz"),
            f"export {saved} -o u.nii.gz",
            partial(ddf_to_itk, ddf),
        ),
        "evaluate a field": (
            partial(lipreg.evaluate, "field.nii.gz"),
            "evaluate field.nii.gz",
            None,
        ),
        "maps": (
            partial(lipreg.maps, result),
            f"maps {saved} --fixed fixed.nii.gz --moving moving.nii.gz -o maps",
            None,
        ),
        "report": (partial(result.save_report, "report.html"), None, None),
        "followup": (
            partial(lipreg.followup, moving, fixed),
            "followup moving.nii.gz fixed.nii.gz -o followup",
            None,
        ),
        "register_phases, three phases": (
            partial(lipreg.register_phases, [fixed, moving, moving]),
            f"phases {both} moving.nii.gz -o phases",
            None,
        ),
        "cohort of one pair": (
            partial(lipreg.cohort, "pairs.csv", "first"),
            "cohort pairs.csv -o second",
            None,
        ),
        **{
            f"{method}, {steps} steps": (partial(baseline, method, steps), None, None)
            for method, steps in BASELINES.items()
        },
        "inpaint every eighth slice": (
            partial(lipreg.inpaint, "fixed.nii.gz", "gaps.nii.gz"),
            "inpaint fixed.nii.gz --mask gaps.nii.gz -o i.nii.gz",
            None,
        ),
        "upscale by 2": (
            partial(lipreg.upscale, "fixed.nii.gz", 2),
            "upscale fixed.nii.gz --factor 2 -o i.nii.gz",
            None,
        ),
        "sdf of the lungs": (partial(lipreg.sdf, "lungs.nii.gz"), "sdf lungs.nii.gz -o sdf", None),
    }


def write_dicom(image: Volume, folder: Path) -> None:
    """An uncompressed CT series, of no patient."""
    folder.mkdir()
    grid, series = image.grid, pydicom.uid.generate_uid()
    for number, pixels in enumerate(image.array):
        data = pydicom.Dataset()
        data.set_pixel_data(pixels.astype(np.int16), "MONOCHROME2", 16)
        data.SOPClassUID, data.Modality = pydicom.uid.CTImageStorage, "CT"
        data.SeriesInstanceUID = series
        data.ImageOrientationPatient = grid.direction[:, :0:-1].T.ravel().round(6).tolist()
        data.ImagePositionPatient = grid.to_world((number, 0, 0)).round(4).tolist()
        data.PixelSpacing = grid.spacing[1:].round(6).tolist()
        data.save_as(folder / f"{number}.dcm", enforce_file_format=True)


def measure(pair: Path, only: list[str]) -> None:
    print(f"| {pair.name} | Python | Command | MONAI |\n|---|---|---|---|")
    with TemporaryDirectory() as scratch, chdir(scratch):
        for name, (python, line, monai) in features(pair).items():
            if any(word in name for word in only):
                cells = (
                    python and f"{seconds(python):.2f}",
                    line and "{:.1f} ({:.1f} GB)".format(*command(*line.split())),
                    monai and f"{seconds(monai):.2f}",
                )
                print("", name, *(cell or "" for cell in cells), "", sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the features' names")
    arguments = parser.parse_args()
    for folder in arguments.folders:
        measure(folder.absolute(), arguments.only)
