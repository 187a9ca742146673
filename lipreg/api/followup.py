"""Compare a follow-up CT with its baseline: the subtraction, and where each nodule is now."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from lipreg.anatomy.reading import Reading
from lipreg.anatomy.subtraction import subtract
from lipreg.api.outputs import ALL_OUTPUTS, write_outputs
from lipreg.api.register import register
from lipreg.api.result import Result
from lipreg.cores import in_parallel, sharing_cores
from lipreg.errors import InputError, check_choice
from lipreg.geometry import Volume
from lipreg.io.folders import owned_folder
from lipreg.io.images import (
    ImageLike,
    read_volumes,
    source_files,
    to_sitk,
    write_volume,
)
from lipreg.io.landmark_files import Notes
from lipreg.io.paths import PathLike
from lipreg.io.point_files import names_of, write_points
from lipreg.io.points import Marked, PointsLike, read_marked
from lipreg.report.followup import Nodule, followup_page

SUBTRACTION, CARRIED = "subtraction.nii.gz", ("carried_nodules.csv", "carried_nodules.mrk.json")
OUTPUTS = (SUBTRACTION, *CARRIED, *ALL_OUTPUTS)
MAX_NODULES = 200  # each takes six pictures in the report


@dataclass(frozen=True, eq=False, repr=False)
class FollowUp:
    """In the `result`, the current scan is the fixed image and the baseline the moving one."""

    result: Result
    nodules: list[Nodule]
    marked_in: str
    difference: Volume
    notes: list[Notes]

    def subtraction(self) -> sitk.Image:
        """The current scan less the baseline, in HU on the current grid. Growth is positive."""
        return to_sitk(self.difference)

    @sharing_cores()
    def save(self, folder: PathLike) -> None:
        """Write the files of `lipreg followup`."""
        with owned_folder(folder, OUTPUTS, "registration", inputs=self.result.input_files) as stage:
            self.write(stage)

    @sharing_cores()
    def write(self, stage: Path) -> None:
        """`save`, into a staging folder."""
        write_volume(stage / SUBTRACTION, self.difference)
        ends = [n.current if self.marked_in == "baseline" else n.baseline for n in self.nodules]
        errors = np.array([nodule.uncertainty_mm for nodule in self.nodules])
        for name in CARRIED:
            write_points(stage / name, np.reshape(ends, (-1, 3)), errors, self.notes)
        write_outputs(
            self.result,
            stage,
            page=lambda result: followup_page(result, self.difference, self.nodules),
        )


@sharing_cores()
def followup(
    baseline: ImageLike,
    current: ImageLike,
    *,
    nodules: PointsLike | None = None,
    marked_in: str = "baseline",
    point_units: str | None = None,
    **options: Any,
) -> FollowUp:
    """Register a `baseline` CT to the `current` one, and subtract it.

    Args:
        nodules: a landmark file or (N, 3) points, which never steer the fit.
        marked_in: the scan that they lie in, "baseline" or "current".
        options: those of `register`, for which the current scan is the fixed image.
    """
    check_choice("marked_in", marked_in, ("baseline", "current"))
    scans = {"baseline": baseline, "current": current}
    read = in_parallel(Reading.of, read_volumes(scans, "{} scan").values())
    readings = dict(zip(scans, read, strict=True))
    for name, reading in readings.items():
        if not reading.is_ct:
            raise InputError(f"the {name} scan is not a CT in HU, so it cannot be subtracted")
    before, now = readings.values()
    points, notes = Marked(np.zeros((0, 3)), [])
    if nodules is not None:
        points, notes = read_marked(
            nodules, readings[marked_in].source.grid, point_units, "nodules"
        )
        if len(points) > MAX_NODULES:
            raise InputError(f"{len(points)} nodules are marked, and the limit is {MAX_NODULES}")

    result = register(now.source, before.source, point_units=point_units, **options)
    files = [
        path.absolute() for source in (*scans.values(), nodules) for path in source_files(source)
    ]
    result = replace(result, input_files=[*files, *result.input_files])
    was, is_at = (
        (points, result.to_fixed(points))
        if marked_in == "baseline"
        else (result.to_moving(points), points)
    )
    errors = result.uncertainty_at(is_at).tolist()
    found = list(map(Nodule, names_of(notes), was, is_at, errors))
    lungs = result.fixed_mask if result.summary["has_lungs"] else None
    difference = subtract(
        now, before, result.deformation, result.body or result.fixed_mask, lungs, result.slip_cells
    )
    return FollowUp(result, found, marked_in, difference, notes)
