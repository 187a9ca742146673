"""Voxel grids in the one frame that lipreg uses inside: LPS millimetres."""

from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
from numpy.typing import ArrayLike

type Box = tuple[slice, ...]

# Array axes that run towards the head, the back and the patient's left.
AXIAL = np.eye(3)[:, ::-1]
# Cells of a lattice that are shorter than this are halves of the cells that were fitted.
HALVED_BELOW_MM = 2.7
SCATTERED = 20_000  # points that stand for a mask


@dataclass(frozen=True)
class Provenance:
    """What is known of the scan that a grid was read from. Grids made from that one lose it."""

    # One-way digests of DICOM's UIDs, which tell scans apart and name no patient.
    frame: str = ""
    series: str = ""  # for contours, the one that they were drawn on
    is_restacked: bool = False  # so the grid's voxels are not the file's
    gap_mm: float = 0.0  # the widest gap between slices that holds no data


@dataclass(frozen=True, eq=False)
class Grid:
    """Voxel `array[a, b, c]` has its centre at `affine @ (a, b, c, 1)`.

    Everything here follows the array's axes, slowest first, which is the reverse of ITK's and
    NIfTI's order. The axes are perpendicular: `lipreg.io` lets no sheared grid in.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    provenance: Provenance = Provenance()

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def direction(self) -> np.ndarray:
        """(3, 3), with the unit vector of each array axis as a column."""
        return self.affine[:3, :3] / self.spacing

    @property
    def voxel_volume(self) -> float:
        return float(self.spacing.prod())

    def to_world(self, indices: ArrayLike) -> np.ndarray:
        """(..., 3) continuous array indices to LPS mm."""
        return mapped(self.affine, np.asarray(indices))

    def to_index(self, points: ArrayLike) -> np.ndarray:
        """(..., 3) LPS mm to continuous array indices."""
        return (np.asarray(points) - self.affine[:3, 3]) @ np.linalg.inv(self.affine[:3, :3]).T

    def contains(self, points: ArrayLike) -> np.ndarray:
        """Whether each of (..., 3) points in LPS mm lies in some voxel."""
        index = self.to_index(points)
        a, b, c = np.moveaxis((index >= -0.5) & (index < np.array(self.shape) - 0.5), -1, 0)
        return np.asarray(a & b & c)

    def corners(self) -> np.ndarray:
        """(8, 3) centres of the corner voxels."""
        return self.to_world(list(product(*((0, n - 1) for n in self.shape))))

    def subgrid(self, start: ArrayLike, step: ArrayLike, shape: ArrayLike) -> "Grid":
        """The grid whose voxel `n` lies at index `start + n * step` of this one."""
        affine = self.affine.copy()
        affine[:3, 3] = self.to_world(start)
        affine[:3, :3] *= step
        return Grid(tuple(int(n) for n in np.asarray(shape)), affine)

    def crop(self, box: Box) -> "Grid":
        """The grid of `array[box]`, for three slices."""
        ranges = [range(n)[part] for n, part in zip(self.shape, box, strict=True)]
        start, step, shape = zip(*((r.start, r.step, len(r)) for r in ranges), strict=True)
        return self.subgrid(start, step, shape)

    def oriented(self, direction: np.ndarray = AXIAL) -> "Grid":
        """The same voxels, flipped and permuted to lie nearest to `direction`."""
        return Volume(np.broadcast_to(False, self.shape), self).oriented(direction).grid

    def moved(self, matrix: np.ndarray) -> "Grid":
        """The same voxels after a rigid motion."""
        return Grid(self.shape, matrix @ self.affine)

    def covering(self, points: np.ndarray) -> "Grid":
        """The box of these voxels, continued without end, that holds (N, 3) points."""
        reach = self.to_index(points).round(3)
        start = np.floor(reach.min(0))
        return self.subgrid(start, 1, np.ceil(reach.max(0)) + 1 - start)

    def cell_centres(self) -> "Grid":
        """The grid of the middles of the cells that have these voxels for corners."""
        return self.subgrid((0.5,) * 3, 1, np.array(self.shape) - 1)

    def box_round(self, other: "Grid", margin: int) -> Box:
        """The slices that hold another grid and `margin` more voxels, and always at least two."""
        reach, shape = self.to_index(other.corners()).round(3), np.array(self.shape)
        starts = (np.floor(reach.min(0)) - margin).clip(0, shape - 2).astype(int)
        stops = (np.ceil(reach.max(0)) + margin + 1).clip(starts + 2, shape).astype(int)
        return tuple(map(slice, starts.tolist(), stops.tolist()))

    def box_of(self, coarse: "Grid") -> Box:
        """The slices that take every voxel of a grid with the same corners and fewer voxels."""
        return tuple(
            slice(None, None, (n - 1) // (m - 1))
            for n, m in zip(self.shape, coarse.shape, strict=True)
        )

    def positions_of(self, other: "Grid") -> list[np.ndarray]:
        """Where a grid with the same axes has its voxels along each of them, held to this one."""
        start, step = self.to_index(other.affine[:3, 3]), other.spacing / self.spacing
        return [
            (start[axis] + step[axis] * np.arange(n)).round(9).clip(0, self.shape[axis] - 1)
            for axis, n in enumerate(other.shape)
        ]

    def matches(self, other: "Grid") -> bool:
        """Whether both grids have the same voxels, to a hundredth of one."""
        drift = np.abs(self.corners() - other.corners()).max()
        return self.shape == other.shape and bool(drift < 0.01 * self.spacing.min())


@dataclass(frozen=True, eq=False)
class Volume:
    """An array on a grid. Channels, if there are any, come last."""

    array: np.ndarray
    grid: Grid

    def crop(self, box: Box) -> "Volume":
        return Volume(self.array[box], self.grid.crop(box))

    @property
    def marked_ml(self) -> float:
        return float(np.count_nonzero(self.array) * self.grid.voxel_volume / 1000)

    def thinned(self, spacing_mm: float) -> "Volume":
        """A view of every n-th voxel, about `spacing_mm` apart."""
        steps = voxels_in(spacing_mm, self.grid.spacing)
        return self.crop(tuple(slice(None, None, step) for step in steps))

    def oriented(self, direction: np.ndarray = AXIAL) -> "Volume":
        """A view of the same voxels, flipped and permuted to lie nearest to `direction`."""
        cosines = direction.T @ self.grid.direction
        order = list(max(permutations(range(3)), key=lambda o: np.abs(cosines[range(3), o]).sum()))
        grid = Grid(tuple(self.grid.shape[a] for a in order), self.grid.affine[:, [*order, 3]])
        permuted = Volume(self.array.transpose(*order, *range(3, self.array.ndim)), grid)
        return permuted.crop(
            tuple(slice(None, None, 1 if c > 0 else -1) for c in cosines[range(3), order])
        )


def mapped(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(..., 3) points under a 4 × 4 affine matrix."""
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def halved_cells(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The same trilinear (channels, ...) float32 values on `shape` nodes, to the last bit.

    Along each axis, `shape` has the same nodes, or one more between every two.
    """
    fine = np.empty((len(values), *shape), np.float32)
    a, b, c = ((n - 1) // max(m - 1, 1) for n, m in zip(shape, values.shape[1:], strict=True))

    def halve(rows: np.ndarray, stride: int) -> None:
        if stride > 1:
            halves = rows[::2] * np.float32(0.5)
            np.add(halves[:-1], halves[1:], out=rows[1::2])

    # A slice at a time stays in the processor's cache, which is many times faster.
    for channel, planes in zip(values, fine, strict=True):
        for number, given in enumerate(channel):
            plane = planes[a * number]
            plane[::b, ::c] = given
            halve(plane[::b].T, c)
            halve(plane, b)
            if number:
                halve(planes[a * number - a : a * number + 1], a)
    return fine


def voxels_in(mm: float, spacing: np.ndarray) -> np.ndarray:
    """The nearest whole number of voxels in `mm` along each axis, at least one."""
    return np.maximum(mm / spacing + 0.499, 1).astype(int)


def scattered(mask: Volume) -> np.ndarray:
    """(N, 3) voxel centres spread evenly through a non-empty mask."""
    for strides in (np.maximum(np.array(mask.grid.shape) // 80, 1), (1, 1, 1)):
        sparse = mask.crop(tuple(slice(None, None, stride) for stride in strides))
        if len(found := np.argwhere(sparse.array)) > 1000:
            break
    return sparse.grid.to_world(found[np.random.default_rng(0).permutation(len(found))[:SCATTERED]])


def bounding_box(mask: Volume, margin_mm: float = 0.0) -> Box:
    """The slices that hold a non-empty mask and a margin, as far as its grid reaches."""
    plane = np.asarray(mask.array.any(0))
    profiles = (mask.array.any((1, 2)), plane.any(1), plane.any(0))
    margins = np.ceil(margin_mm / mask.grid.spacing - 1e-3).astype(int)
    hits = map(np.flatnonzero, profiles)
    return tuple(
        slice(max(int(hit[0] - margin), 0), min(int(hit[-1] + margin + 1), n))
        for hit, margin, n in zip(hits, margins, mask.grid.shape, strict=True)
    )
