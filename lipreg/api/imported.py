"""Another system's DICOM registration, in the shape of a result."""

import os
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.anatomy.kinds import default_fill
from lipreg.api.result import Result, open_successful
from lipreg.errors import InputError
from lipreg.fields.deformation import Deformation
from lipreg.fields.inverse import inverse_points
from lipreg.fields.resample import mask_on, nearest_at, resample
from lipreg.fields.sampling import values_at
from lipreg.geometry import Grid, Provenance, Volume, mapped, scattered
from lipreg.io.dicom.reg import Registration, is_rigid, registration_in
from lipreg.io.paths import PathLike

# Stands in for an image that is not known: every point of a patient lies between its corners.
EVERYWHERE = Grid(
    (2, 2, 2), np.diag([8e3, 8e3, 8e3, 1]) - np.outer((4e3, 4e3, 4e3, 0), np.eye(4)[3])
)
MOST_UNDEFINED = 0.01  # of a dose or a structure


@dataclass(frozen=True, eq=False, repr=False)
class Imported(Result):
    """It knows its scans' frames alone. The fixed mask is where its vectors are defined."""

    @classmethod
    def of(cls, found: Registration, path: PathLike) -> "Imported":
        fixed, moving = _anywhere(found.fixed), _anywhere(found.moving)
        if isinstance(field := found.motion, Volume):
            defined = np.isfinite(field.array).all(-1)
            if not defined.any():
                raise InputError(f"the registration {path} has no defined vector")
            fixed = Volume(defined, replace(field.grid, provenance=found.fixed))
            if not defined.all():
                nearest = ndimage.distance_transform_edt(~defined, None, False, True)
                field = Volume(field.array[tuple(nearest)], field.grid)
            deformation = Deformation(field)
        else:
            pose, corners = field if is_rigid(field) else None, EVERYWHERE.corners()
            vectors = (mapped(field, corners) - corners) * (pose is None)
            lattice = Volume(vectors.reshape(2, 2, 2, 3).astype(np.float32), EVERYWHERE)
            deformation = Deformation(lattice, pose)
        method = "imported" if deformation.pose is None else "rigid"
        return cls(deformation, fixed, moving, cast(Any, {"status": "ok", "method": method}), [])

    def to_moving(self, points: ArrayLike) -> np.ndarray:
        ends = super().to_moving(points)
        self._check_points(np.asarray(points, float))
        return ends

    def to_fixed(self, points: ArrayLike) -> np.ndarray:
        return self._check_points(super().to_fixed(points))

    def warp_volume(
        self, image: Volume, *, to: str = "fixed", grid: Grid | None = None, **options: Any
    ) -> Volume:
        """Where the registration is undefined, the result has no data."""
        warped = super().warp_volume(image, to=to, grid=grid, **options)
        if self.fixed_grid.matches(EVERYWHERE):
            return warped
        if to == "fixed":
            defined = mask_on(self.fixed_mask, warped.grid)
        else:
            defined = resample(
                self.fixed_mask, warped.grid, self.pull(to, warped.grid), labels=True
            )
        fill = options.get("fill")
        warped.array[~defined.array] = default_fill(image, False) if fill is None else fill
        return warped

    def check_reach(self, image: Volume, side: str, name: str, *, labels: bool) -> None:
        """A CT passes, and is cut. A dose or a structure that was cut would mislead."""
        if hounsfield_offset(image) is not None or not image.array.any():
            return
        points = scattered(Volume(image.array != 0, image.grid))
        weights = None if labels else np.abs(values_at(image, points)[:, 0])
        if side == "moving":
            points = inverse_points(self.deformation, points)
        if (
            share := np.average(~nearest_at(self.fixed_mask, points), weights=weights)
        ) > MOST_UNDEFINED:
            raise InputError(f"{share:.0%} of {name} lies where the registration is not defined")

    def _check_points(self, points: np.ndarray) -> np.ndarray:
        if not (defined := nearest_at(self.fixed_mask, points)).all():
            raise InputError(
                f"point {defined.argmin() + 1} lies where the registration is not defined"
            )
        return points


def imported(transform: object) -> Imported | None:
    """The transform, if it is the path of a DICOM file."""
    if isinstance(transform, str | os.PathLike) and (
        found := registration_in(transform, "transform")
    ):
        return Imported.of(found, transform)
    return None


def open_transform(transform: Any) -> tuple[Result, list[PathLike]]:
    """`open_successful`, for a DICOM registration too."""
    if result := imported(transform):
        return result, [transform]
    return open_successful(transform)


def _anywhere(scan: Provenance) -> Volume:
    return Volume(np.ones(EVERYWHERE.shape, bool), replace(EVERYWHERE, provenance=scan))
