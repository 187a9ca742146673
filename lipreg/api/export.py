"""A transform as the file that another tool reads."""

from typing import Literal

import numpy as np

from lipreg.api.result import Result, open_successful
from lipreg.errors import check_choice
from lipreg.fields.inverse import inverse_field
from lipreg.io import matrices, nifti
from lipreg.io.atomic import staged_file
from lipreg.io.fields import write_field
from lipreg.io.images import image_suffix
from lipreg.io.paths import PathLike, output_suffix, suffix_of

CONVENTIONS: dict[str, Literal["itk", "slicer"]] = {"itk": "itk", "ants": "itk", "slicer": "slicer"}


def export(
    transform: Result | PathLike, output: PathLike, *, tool: str = "itk", inverse: bool = False
) -> None:
    """Write the field that pulls the moving image onto the fixed grid, pre-alignment included.

    A rigid or affine result can also be written as an ITK transform, named .tfm or .mat.

    Args:
        transform: a result, its saved file, or the output folder of `lipreg register`.
        tool: "itk", "ants" or "slicer".
        inverse: write the field on the moving grid that pulls the fixed image there instead.
    """
    check_choice("tool", tool, CONVENTIONS)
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
        if inverse:
            field = inverse_field(result.deformation, result.moving_grid)
        else:
            field = result.deformation.dense(result.fixed_grid)
        write_field(stage, field, convention=CONVENTIONS[tool])
