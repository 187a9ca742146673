"""The files that a registration leaves in its output folder."""

import json
from collections.abc import Callable
from contextlib import suppress
from operator import call
from pathlib import Path

from lipreg.api.result import Result
from lipreg.cores import in_parallel, sharing_cores
from lipreg.errors import InputError
from lipreg.fields.metrics import determinant_stream
from lipreg.io.atomic import staged_folder
from lipreg.io.fields import write_field
from lipreg.io.images import write_volume
from lipreg.registration.record import Record
from lipreg.report.pair import report_page

# The summary comes last: where it exists, the set is complete.
REPORT, SUMMARY = "report.html", "summary.json"
SMALL_OUTPUTS = ("transform.safetensors", SUMMARY)
ALL_OUTPUTS = (
    "warped.nii.gz",
    "displacement.nii.gz",
    "jacobian.nii.gz",
    "uncertainty.nii.gz",
    REPORT,
    *SMALL_OUTPUTS,
)
FAILURE_OUTPUTS = (REPORT, SUMMARY)
# A failed fit writes to this subfolder, so it never replaces or joins an earlier result.
FAILED = "failed"


@sharing_cores()
def write_outputs(
    result: Result, folder: Path, *, dense: bool = True, page: Callable[[Record], str] = report_page
) -> None:
    """Write `ALL_OUTPUTS`, or without `dense` only the `SMALL_OUTPUTS`, into a staging folder.

    Each image goes to its file slab by slab, so none is ever held. `page` makes the report.
    """
    grid, moving, deformation = result.fixed_grid, result.moving, result.deformation
    jobs: list[Callable[[], object]] = [lambda: result.save(folder / "transform.safetensors")]
    if dense:
        assert moving is not None
        # The images come last, since a core that falls free can share in any of them.
        jobs = [
            lambda: (folder / REPORT).write_text(page(result), "utf-8", errors="replace"),
            *jobs,
            lambda: write_volume(folder / "uncertainty.nii.gz", result.uncertainty_on(grid)),
            lambda: write_field(folder / "displacement.nii.gz", deformation.stream(grid)),
            lambda: write_volume(folder / "jacobian.nii.gz", determinant_stream(deformation, grid)),
            lambda: write_volume(folder / "warped.nii.gz", result.warping(moving)),
        ]
    in_parallel(call, jobs)
    _write_summary(result, folder)


def write_failure(attempt: Result, output: Path) -> Path:
    """Write a failed fit's report and summary, and no field. Returns the report's path."""
    folder = output / FAILED
    if any((folder / name).exists() for name in FAILURE_OUTPUTS) and not _holds_failure(folder):
        raise InputError(f"{folder} holds other results")
    with staged_folder(folder, FAILURE_OUTPUTS, inputs=attempt.input_files) as stage:
        attempt.save_report(stage / REPORT)
        _write_summary(attempt, stage)
    return folder / REPORT


def clear_failure(output: Path) -> None:
    """Remove what `write_failure` left, once a later fit has succeeded."""
    folder = output / FAILED
    if _holds_failure(folder):
        with suppress(OSError):
            for name in FAILURE_OUTPUTS:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()


def _write_summary(result: Result, folder: Path) -> None:
    (folder / SUMMARY).write_text(json.dumps(result.summary, indent=2) + "\n")


def _holds_failure(folder: Path) -> bool:
    try:
        return json.loads((folder / SUMMARY).read_bytes())["status"] == "failed"
    except (OSError, ValueError, LookupError, TypeError):
        return False
