"""What a registration returns, whatever its method."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from lipreg.errors import InputError, RegistrationError
from lipreg.geometry import Grid, Volume
from lipreg.io.atomic import staged_file
from lipreg.io.images import ImageLike, read_volume, to_sitk
from lipreg.io.paths import PathLike
from lipreg.io.transforms import SavedTransform, read_transform, write_transform
from lipreg.registration.deformation import Deformation
from lipreg.registration.hounsfield import hounsfield_offset
from lipreg.registration.metrics import dense_determinant
from lipreg.registration.resample import resample

# An inverse that misses by more than this has not converged.
INVERSE_LIMIT_MM = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A transform from the fixed image's space to the moving image's: x -> x + u(x), in LPS mm.

    The masks, which mark where it was fitted, lie on the two images' grids. The images and the
    (fixed, moving) landmarks are not saved, so a loaded result has None for them.
    """

    deformation: Deformation
    fixed_mask: Volume
    moving_mask: Volume
    summary: dict[str, Any]
    losses: list[list[float]]
    fixed: Volume | None = None
    moving: Volume | None = None
    landmarks: tuple[np.ndarray, np.ndarray] | None = None
    input_files: list[Path] = field(default_factory=list)

    @property
    def fixed_grid(self) -> Grid:
        return self.fixed_mask.grid

    @property
    def moving_grid(self) -> Grid:
        return self.moving_mask.grid

    def to_moving(self, points: ArrayLike) -> np.ndarray:
        """Where (N, 3) points of the fixed image lie in the moving image."""
        return self.deformation.forward(_as_points(points))

    def to_fixed(self, points: ArrayLike) -> np.ndarray:
        """Where (N, 3) points of the moving image lie in the fixed image."""
        found, misses = self.deformation.inverse(_as_points(points))
        if count := np.count_nonzero(~(misses <= INVERSE_LIMIT_MM)):
            raise RegistrationError(
                f"the inverse did not converge at {count} of {len(misses)} points (by up to "
                f"{misses.max():.2f} mm): this field folds, which the default method's cannot"
            )
        return found

    def warp(
        self, image: ImageLike, *, labels: bool = False, fill: float | None = None
    ) -> sitk.Image:
        """An image in the moving image's space, on any grid, pulled onto the fixed grid.

        Labels keep their values and type. Other images are interpolated linearly, as float32.
        Where the image has no data, CT gets air and the rest 0, unless `fill` is given.
        """
        return to_sitk(self.warp_volume(read_volume(image), labels=labels, fill=fill))

    def warp_volume(
        self, image: Volume, *, labels: bool = False, fill: float | None = None
    ) -> Volume:
        """`warp`, without the conversion to SimpleITK."""
        fill = default_fill(image, labels) if fill is None else fill
        return resample(image, self.fixed_grid, self.deformation, labels=labels, fill=fill)

    def displacement_field(self) -> sitk.Image:
        """u on the fixed grid, as float32 vectors in LPS mm, pre-alignment included."""
        return to_sitk(self.deformation.dense(self.fixed_grid))

    def jacobian_determinant(self) -> sitk.Image:
        """det J on the fixed grid: the volume in the moving image of a unit of fixed tissue."""
        return to_sitk(dense_determinant(self.deformation, self.fixed_grid))

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `lipreg.load`."""
        masks = self.fixed_mask, self.moving_mask
        with staged_file(path, inputs=self.input_files) as stage:
            write_transform(
                stage, SavedTransform(self.deformation.lattice, *masks, self.summary, self.losses)
            )

    def save_report(self, path: PathLike) -> None:
        """Write the report, one HTML file that opens offline."""
        from lipreg.report.pair import report_page

        with staged_file(path, inputs=self.input_files) as stage:
            stage.write_text(report_page(self), "utf-8", errors="replace")

    def _repr_html_(self) -> str:
        from lipreg.report.pair import notebook_view

        return notebook_view(self)

    def __repr__(self) -> str:
        return f"<lipreg.Result: {self.summary['method']}, {self.summary['status']}>"


def load(path: PathLike) -> Result:
    """Open a transform that `Result.save` or `lipreg register` wrote."""
    saved = read_transform(path)
    masks = saved.fixed_mask, saved.moving_mask
    return Result(Deformation(saved.lattice), *masks, saved.summary, saved.losses)


def default_fill(image: Volume, labels: bool) -> float:
    """Air for a CT in HU. In unsigned storage, and in every other image, that is 0."""
    if labels or image.array.min() > -500:
        return 0.0
    # A tightly cropped or masked CT lacks the soft tissue by which CT is recognised.
    is_ct = hounsfield_offset(image) == 0 or np.median(image.array[::4, ::4, ::4]) < -400
    return -1000.0 if is_ct else 0.0


def _as_points(points: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(points, np.float64)
    except (TypeError, ValueError):
        raise InputError("points must be an (N, 3) array of LPS millimetres") from None
    if array.ndim != 2 or array.shape[1] != 3:
        raise InputError(f"points must be an (N, 3) array of LPS millimetres, not {array.shape}")
    if not np.isfinite(array).all():
        raise InputError("points must be finite, but some are NaN or infinite")
    return array
