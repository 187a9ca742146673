"""Regions pulled through a motion one by one, since they may overlap."""

from itertools import product

import numpy as np
import torch
from torch.nn.functional import avg_pool3d

from lipreg.cores import in_parallel
from lipreg.fields.deformation import Deformation, Motion, lattice_grid
from lipreg.fields.resample import resample, trilinear_at
from lipreg.fields.sampling import (
    CPU,
    floats,
    points_at,
    rows_of,
    slab_size,
    world_points,
)
from lipreg.geometry import Box, Grid, Volume, voxels_in
from lipreg.io.streams import thin_slabs
from lipreg.io.structures import FULL, HALF, Structure, trimmed
from lipreg.nn import full_precision

CELL_MM, BULGE_MM = 6.0, 4.0  # the motion may stray so far from a cell's corners inside it
# Half a slice from two planes, every voxel between their outlines would be a tie.
TIE_BREAK = 0.01
SKETCH_MM = 3.0


class Carrier:
    """Pulls regions onto `grid`, and works only where each one lands."""

    def __init__(self, motion: Motion | None, grid: Grid) -> None:
        self.motion, self.grid = motion, grid
        self._nodes = lattice_grid(grid, CELL_MM)
        with full_precision(CPU):
            starts = world_points(self._nodes).movedim(-1, 0)
            ends = (starts if motion is None else starts + motion.on(self._nodes)).numpy()
        corners = [ends[:, a, b, c] for a, b, c in product(*[(slice(-1), slice(1, None))] * 3)]
        self._low, self._high = np.min(corners, 0) - BULGE_MM, np.max(corners, 0) + BULGE_MM

    @full_precision(CPU)
    def carried(self, shares: Volume) -> Volume | None:
        """Interpolated shares, on pixels as small as the source's, or None if none land."""
        if (box := self._landing(shares.grid)) is None:
            return None
        grid = refined(self.grid.crop(box), shares.grid)
        source = Volume(shares.array, shares.grid.subgrid((TIE_BREAK, 0, 0), 1, shares.grid.shape))
        # A sketch settles what is wholly inside or outside, which leaves a band along the outline.
        _, down, across = steps = np.r_[1, voxels_in(SKETCH_MM, grid.spacing[1:])]
        nodes = grid.subgrid((0, 0, 0), steps, np.ceil(grid.shape / steps) + np.array([0, 1, 1]))
        rough = Deformation(self.motion.dense(nodes, torch.float32)) if self.motion else None
        sketch = resample(_block_means(source), nodes, rough).array
        corners = [sketch[:, b, c] for b, c in product((slice(-1), slice(1, None)), repeat=2)]
        is_inside, is_outside = np.min(corners, 0) > FULL - 0.01, np.max(corners, 0) < 0.01
        values, band = (
            cells.repeat(down, 1).repeat(across, 2)[:, : grid.shape[1], : grid.shape[2]]
            for cells in (is_inside * np.uint8(FULL), ~(is_inside | is_outside))
        )

        def fill(rows: slice) -> None:
            voxels = np.unravel_index(np.flatnonzero(band[rows]), band[rows].shape)
            points = points_at(rows_of(grid, rows), torch.from_numpy(np.stack(voxels, 1)))
            if self.motion and rough:
                points += self.motion.near(points, rough)
            values[rows][voxels] = trilinear_at(source, points).round()

        in_parallel(fill, thin_slabs(grid.shape, 4 * slab_size(CPU)))
        return trimmed(Volume(values, grid))

    def mask(self, shares: Volume) -> tuple[Box, np.ndarray] | None:
        """A box of the grid and the mask in it, from the nearest voxels."""
        if (box := self._landing(shares.grid)) is None:
            return None
        return box, resample(shares, self.grid.crop(box), self.motion, labels=True).array > HALF

    def _landing(self, source: Grid) -> Box | None:
        low, high = (end(source.corners(), 0)[:, None, None, None] for end in (np.min, np.max))
        if not len(cells := np.argwhere(((self._high >= low) & (self._low <= high)).all(0))):
            return None
        reach = self._nodes.subgrid(cells.min(0), 1, np.ptp(cells, axis=0) + 2)
        return self.grid.box_round(reach, 0)


def _block_means(shares: Volume) -> Volume:
    """Over about `SKETCH_MM`, so that no thin part can slip between the sketch's nodes."""
    size = voxels_in(SKETCH_MM, shares.grid.spacing)
    padded = np.pad(shares.array, np.c_[size, size + -np.array(shares.grid.shape) % size])
    means = avg_pool3d(floats(padded, CPU)[None], size.tolist())[0].numpy()
    return Volume(means, shares.grid.subgrid((size - 1) / 2 - size, size, means.shape))


def refined(grid: Grid, source: Grid) -> Grid:
    """The same slices, with their pixels split until they are about as small as the source's."""
    parts = np.maximum(np.floor(grid.spacing / source.spacing.min() + 0.25), 1)
    parts[0] = 1
    return grid.subgrid((0, 0, 0), 1 / parts, (np.array(grid.shape) - 1) * parts + 1)


def shares_on(structure: Structure, grid: Grid) -> tuple[Box, np.ndarray]:
    """`Structure.shares_in`, for oblique grids too."""
    if found := structure.shares_in(grid):
        return found
    shares = structure.shares()
    box = grid.box_round(shares.grid, 0)
    return box, resample(shares, grid.crop(box), labels=True).array
