"""The files that a registration leaves in its output folder."""

import json
from pathlib import Path

from lipreg.io.fields import write_field
from lipreg.io.images import write_volume
from lipreg.registration.metrics import dense_determinant
from lipreg.result import Result

# The summary comes last: where it exists, the set is complete.
SMALL_OUTPUTS = ("transform.safetensors", "summary.json")
ALL_OUTPUTS = ("warped.nii.gz", "displacement.nii.gz", "jacobian.nii.gz", *SMALL_OUTPUTS)


def write_outputs(result: Result, folder: Path, *, dense: bool = True) -> None:
    """Write `ALL_OUTPUTS`, or without `dense` only the `SMALL_OUTPUTS`, into a staging folder."""
    if dense:
        assert result.moving is not None
        grid = result.fixed_grid
        write_volume(folder / "warped.nii.gz", result.warp_volume(result.moving))
        write_field(folder / "displacement.nii.gz", result.deformation.dense(grid))
        write_volume(folder / "jacobian.nii.gz", dense_determinant(result.deformation, grid))
    result.save(folder / "transform.safetensors")
    (folder / "summary.json").write_text(json.dumps(result.summary, indent=2) + "\n")
