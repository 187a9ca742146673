"""A CT on voxels of about 3 mm, where anatomy is decided. Only boundaries are drawn finer."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from lipreg.anatomy.hounsfield import AIR_HU, GAS_HU, WATER_HU
from lipreg.anatomy.morphology import box_sums, components, dilate, erode, filled
from lipreg.anatomy.reading import Reading
from lipreg.geometry import Box, Grid, Volume, bounding_box, voxels_in

COARSE_MM = 3.0
# Lung is at most this dense, and this much lighter than the densest tissue of a clipped scan.
DENSEST_LUNG_HU, LIGHTER_BY_HU = -200.0, 50.0
# Air that is clipped or padded lies within this of -1000 HU on average. Anything solid lies above.
EMPTY_HU = 12.0
# The couch's shell is thinner than twice this, and a loose part is under this share of the body.
BULK_RADIUS_MM, LOOSE_SHARE = 5.0, 0.1
# Where the blurred coarse mask lies between these, the fine voxels' own values decide.
SURELY_OUT, SURELY_IN = 0.05, 0.97
IN_PLANE = np.array([0, 1, 1])


@dataclass(frozen=True, eq=False)
class CoarseCT:
    """A CT turned to axial order, cropped to its tissue and averaged in blocks."""

    volume: Volume
    axes: np.ndarray  # the patient's, as `Volume.oriented` takes them
    offset: float
    missing: np.ndarray  # fine voxels of the box without data
    box: Box
    block: np.ndarray  # fine voxels along each axis of a coarse one
    spacing: np.ndarray
    hu: np.ndarray  # clipped to the range from air to water
    void: np.ndarray  # coarse voxels without data
    is_shaded: bool

    @classmethod
    def of(cls, reading: Reading, axes: np.ndarray) -> "CoarseCT | None":
        if (offset := reading.offset) is None:
            return None
        axial = reading.values.oriented(axes)
        missing = reading.missing.oriented(axes).array if reading.missing else None
        tissue = axial.array > offset + GAS_HU
        if missing is not None:
            tissue[missing] = False
        if not tissue.any():
            return None
        box = bounding_box(Volume(tissue, axial.grid))
        block = voxels_in(COARSE_MM, axial.grid.spacing)
        array, missing = axial.array[box], None if missing is None else missing[box]
        hu = _block_means(array, missing, offset, block)
        beyond = _empty_columns(array, offset) & ~tissue[box].any(0)
        missing = np.broadcast_to(beyond, array.shape) if missing is None else missing | beyond
        void = missing[:: block[0], :: block[1], :: block[2]].copy()
        spacing = block * axial.grid.spacing
        return cls(
            reading.values, axes, offset, missing, box, block, spacing, hu, void, reading.is_shaded
        )

    @property
    def voxel_ml(self) -> float:
        return float(self.spacing.prod()) / 1000

    @property
    def grid(self) -> Grid:
        fine = self.volume.oriented(self.axes).grid.crop(self.box)
        return fine.subgrid((self.block - 1) / 2, self.block, self.hu.shape)

    @cached_property
    def aerated(self) -> np.ndarray:
        """Lighter than any tissue, even in a scan that was clipped below fat."""
        return self.hu < min(DENSEST_LUNG_HU, self.hu.max() - LIGHTER_BY_HU)

    def steps(self, mm: float) -> np.ndarray:
        """Coarse voxels in `mm` along each axis, at least one."""
        return voxels_in(mm, self.spacing)

    def sharpened(self, mask: np.ndarray, low: float, high: float, *, barred: np.ndarray) -> Volume:
        """The coarse mask on the volume's grid. Near its surface, HU from low to high decide."""
        # 0 a voxel outside the surface, about 0.6 on it, and over 1 a voxel inside.
        depth = box_sums(mask, np.full(3, 3)) / np.float32(27) + np.float32(0.2) * mask
        depth[barred] = 0
        result = Volume(np.zeros_like(self.volume.array, bool), self.volume.grid)
        values, out = (part.oriented(self.axes).array[self.box] for part in (self.volume, result))
        along_z, along_y, along_x = map(_interpolation, values.shape, self.block)
        for z, weights in enumerate(along_z):
            (layers,) = weights.nonzero()
            plane = np.tensordot(weights[layers], depth[layers], 1)
            rows, columns = (np.flatnonzero((plane > SURELY_OUT).any(axis)) for axis in (1, 0))
            if not rows.size:
                continue
            y, x = (
                slice(max(hit[0] - 1, 0) * size, (hit[-1] + 2) * size)
                for hit, size in zip((rows, columns), self.block[1:], strict=True)
            )
            fine, raw = along_y[y] @ plane @ along_x[x].T, values[z, y, x]
            matches = (raw > low + self.offset) & (raw < high + self.offset)
            inside = (fine > SURELY_IN) | ((fine > SURELY_OUT) & matches)
            out[z, y, x] = inside & ~self.missing[z, y, x]
        return result


def _empty_columns(array: np.ndarray, offset: float) -> np.ndarray:
    """(y, x) air round the patient in every slice. Some scanners pad their circle with it."""
    slices = array[:: max(len(array) // 16, 1)]
    return ~filled(slices.mean(0, np.float32) > offset + AIR_HU + EMPTY_HU)


def _block_means(
    array: np.ndarray, missing: np.ndarray | None, offset: float, block: np.ndarray
) -> np.ndarray:
    """Mean HU of each block, with padding as air. Short blocks at the end repeat their edge."""
    shape = -(-np.array(array.shape) // block)
    sums = np.zeros(shape, np.float32)
    plane = np.empty((shape * block)[1:], np.float32)
    rows, columns = array.shape[1:]
    for z, total in enumerate(sums):
        layers = np.minimum(np.arange(block[0]) + z * block[0], len(array) - 1)
        slab = np.subtract(array[layers], offset, dtype=np.float32)
        if missing is not None:
            slab[missing[layers]] = AIR_HU
        slab.clip(AIR_HU, WATER_HU, out=slab).sum(0, out=plane[:rows, :columns])
        plane[rows:] = plane[rows - 1]
        plane[:, columns:] = plane[:, columns - 1 : columns]
        for y, x in product(range(block[1]), range(block[2])):
            total += plane[y :: block[1], x :: block[2]]
    return sums / np.float32(block.prod())


def _interpolation(size: int, block: int) -> np.ndarray:
    """The (fine, coarse) matrix that interpolates linearly between the centres of blocks."""
    centres = np.arange(-(-size // block))
    position = np.clip((np.arange(size) + 0.5) / block - 0.5, 0, centres[-1])
    return np.maximum(1 - np.abs(position[:, None] - centres), 0).astype(np.float32)


def bulk(solid: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The large, thick parts of `solid`: the patient, and not the shell of the couch."""
    reach = voxels_in(BULK_RADIUS_MM, spacing) * IN_PLANE
    labels, sizes = components(erode(solid, reach))
    return dilate((sizes > LOOSE_SHARE * sizes.max()).take(labels), reach + IN_PLANE, within=solid)


def patient(solid: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """The `bulk`, with the holes of each slice filled."""
    return np.stack([filled(plane) for plane in bulk(solid, spacing)])
