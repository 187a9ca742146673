"""A transform as the file that another tool reads."""

from typing import Any, Literal

import numpy as np

from lipreg.api.result import Result, open_successful
from lipreg.cores import sharing_cores
from lipreg.errors import InputError, check_choice
from lipreg.fields.inverse import inverse_field
from lipreg.geometry import Volume
from lipreg.io import matrices, nifti
from lipreg.io.atomic import staged_file
from lipreg.io.dicom.reg import write_reg
from lipreg.io.fields import write_field
from lipreg.io.images import ImageLike, image_suffix, source_files
from lipreg.io.paths import PathLike, output_suffix, suffix_of
from lipreg.io.sources import read_reference
from lipreg.registration.methods import LINEAR

CONVENTIONS: dict[str, Literal["itk", "slicer"]] = {"itk": "itk", "ants": "itk", "slicer": "slicer"}


@sharing_cores()
def export(
    transform: Result | PathLike,
    output: PathLike,
    *,
    tool: str = "itk",
    inverse: bool = False,
    fixed: ImageLike | None = None,
    moving: ImageLike | None = None,
) -> None:
    """Write the field that pulls the moving image onto the fixed grid, pre-alignment included.

    A rigid or affine result can also be written as an ITK transform, named .tfm or .mat.

    Args:
        transform: a result, its saved file, or the output folder of `lipreg register`.
        tool: "itk", "ants", "slicer", or "dicom" for a registration object.
        fixed, moving: for "dicom", the two series.
        inverse: write the field on the moving grid that pulls the fixed image there instead.
    """
    check_choice("tool", tool, (*CONVENTIONS, "dicom"))
    if (tool == "dicom") != (fixed is not None) or (fixed is None) != (moving is None):
        raise InputError('tool "dicom", and no other, takes the fixed and the moving series')
    if tool == "dicom":
        _export_dicom(transform, output, {"fixed": fixed, "moving": moving}, inverse)
        return
    if suffix_of(output, matrices.SUFFIXES):
        result, files = open_successful(transform)
        with staged_file(output, inputs=files) as stage:
            matrices.write_matrix(
                stage, np.linalg.inv(result.matrix()) if inverse else result.matrix()
            )
        return
    if tool == "ants":
        output_suffix(output, nifti.SUFFIXES)
    image_suffix(output)
    result, files = open_successful(transform)
    with staged_file(output, inputs=files) as stage:
        field = (
            inverse_field(result.deformation, result.moving_grid)
            if inverse
            else result.deformation.stream(result.fixed_grid)
        )
        write_field(stage, field, convention=CONVENTIONS[tool])


def _export_dicom(
    transform: Result | PathLike, output: PathLike, scans: dict[str, Any], inverse: bool
) -> None:
    output_suffix(output, (".dcm",))
    result, files = open_successful(transform)
    pair = []
    for side, scan in scans.items():
        pair.append(series := read_reference(scan, f"{side} image"))
        if series.modality == "RTDOSE":
            raise InputError(f"{series.label} is a dose, and a registration refers to scans")
        result.check_reference(series.grid, side, f"the series given as {side}")
        files += [*source_files(scan), *series.files]
    registered, source = pair[::-1] if inverse else pair
    with staged_file(output, inputs=files) as stage:
        motion: np.ndarray | Volume
        if result.summary["method"] in LINEAR:
            motion = np.linalg.inv(result.matrix()) if inverse else result.matrix()
        elif inverse:
            motion = inverse_field(result.deformation, registered.grid)
        else:
            # On the lattice's nodes the field is exact, and as proven. DICOM sets the handedness.
            nodes = result.deformation.lattice.grid.oriented(registered.grid.direction)
            motion = result.deformation.dense(nodes.covering(registered.grid.corners()))
        write_reg(stage, motion, registered, source)
