"""A transform as the displacement file that another tool reads."""

from typing import Literal

from lipreg.errors import check_choice
from lipreg.io import nifti
from lipreg.io.atomic import staged_file
from lipreg.io.fields import write_field
from lipreg.io.images import image_suffix
from lipreg.io.paths import PathLike, output_suffix
from lipreg.result import Result, open_successful

CONVENTIONS: dict[str, Literal["itk", "slicer"]] = {"itk": "itk", "ants": "itk", "slicer": "slicer"}


def export(
    transform: Result | PathLike, output: PathLike, *, tool: str = "itk", inverse: bool = False
) -> None:
    """Write the field that pulls the moving image onto the fixed grid, pre-alignment included.

    Args:
        transform: a result, its saved file, or the output folder of `lipreg register`.
        tool: "itk", "ants" or "slicer".
        inverse: write the field on the moving grid that pulls the fixed image there instead.
    """
    check_choice("tool", tool, CONVENTIONS)
    if tool == "ants":
        output_suffix(output, nifti.SUFFIXES)
    image_suffix(output)
    result, files = open_successful(transform)
    with staged_file(output, inputs=files) as stage:
        grid = result.moving_grid if inverse else result.fixed_grid
        deformation = result.inverse_on(grid) if inverse else result.deformation
        write_field(stage, deformation.dense(grid), convention=CONVENTIONS[tool])
