"""Upright planes through the patient, and values on them. No whole volume is ever resampled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.ndimage import gaussian_filter, gaussian_filter1d

from lipreg.fields.deformation import Deformation
from lipreg.fields.sampling import CPU, as_tensor, values_at
from lipreg.geometry import Volume
from lipreg.nn import full_precision

MARGIN_MM = 24.0
PIXELS = 420
# Derivatives are taken at the middle of each block of this many pixels a side.
BLOCK = 3
# The LPS directions that run down and to the right, as radiologists view them.
VIEWS = {
    "coronal": ((0, 0, -1), (1, 0, 0)),
    "sagittal": ((0, 0, -1), (0, 1, 0)),
    "axial": ((0, 1, 0), (1, 0, 0)),
}


@dataclass(frozen=True, eq=False)
class Plane:
    """Square pixels. `axes` holds the unit vectors down and right, `corner` the top left edge."""

    name: str
    axes: np.ndarray
    corner: np.ndarray
    shape: tuple[int, ...]
    pixel_mm: float

    @property
    def size_mm(self) -> np.ndarray:
        return np.array(self.shape) * self.pixel_mm

    @cached_property
    def points(self) -> np.ndarray:
        """(*shape, 3) centres of the pixels."""
        pixels = np.moveaxis(np.indices(self.shape), 0, -1)
        return self.corner + ((pixels + 0.5) * self.pixel_mm) @ self.axes

    @property
    def letters(self) -> str:
        """The patient's sides at the top, bottom, left and right."""
        ends = (sign * axis for axis in self.axes for sign in (-1, 1))
        return "".join("LPSRAI"[np.r_[end, -end].argmax()] for end in ends)

    @property
    def position(self) -> str:
        normal = np.abs(self.axes).sum(0).argmin()
        return f"{'xyz'[normal]} = {self.corner[normal]:z.0f} mm"


def planes_through(points: np.ndarray, aims: np.ndarray) -> list[Plane]:
    """The plane of each view that holds the `points` and meets the most `aims`, at one scale."""
    low, high = points.min(0) - MARGIN_MM, points.max(0) + MARGIN_MM
    pixel_mm = float((high - low).max()) / PIXELS
    planes = []
    for name, view in VIEWS.items():
        axes = np.array(view, float)
        shape = BLOCK * np.ceil(np.abs(axes) @ (high - low) / (BLOCK * pixel_mm)).astype(int)
        normal = np.abs(axes).sum(0).argmin()
        centre = (low + high) / 2
        centre[normal] = _fullest(aims[:, normal])
        corner = centre - (shape * pixel_mm / 2) @ axes
        planes.append(Plane(name, axes, corner, tuple(shape.tolist()), pixel_mm))
    return planes


def sample(volume: Volume, points: np.ndarray) -> np.ndarray:
    """Trilinear values at (..., 3) points, and NaN outside the volume."""
    return np.where(volume.grid.contains(points), values_at(volume, points)[..., 0], np.nan)


def softened(mask: Volume, plane: Plane, points: np.ndarray) -> np.ndarray:
    """The mask at the plane's pixels, with the steps between its voxels smoothed away."""
    sigma = max(0.4 * mask.grid.spacing.min() / plane.pixel_mm, 0.8)
    return gaussian_filter(np.fmax(sample(mask, points), 0), sigma, truncate=2.5)


@full_precision(CPU)
def moved(deformation: Deformation, points: np.ndarray) -> np.ndarray:
    """x + u(x) at (..., 3) points, and 0 where a fit has diverged."""
    # Float32 is enough for a picture, and needs no copy of the lattice.
    vectors = deformation.displacement(as_tensor(points.reshape(-1, 3))).numpy()
    mapped = points + vectors.reshape(points.shape)
    return np.nan_to_num(mapped, copy=False, posinf=0, neginf=0)


def _fullest(coordinates: np.ndarray) -> float:
    """The one of `coordinates` round which they lie most densely."""
    counts, edges = np.histogram(coordinates, 128)
    peak = gaussian_filter1d(counts.astype(float), 6, mode="constant").argmax()
    return float(coordinates[np.abs(coordinates - edges[peak : peak + 2].mean()).argmin()])
