"""The one kind of transform: a trilinear displacement field on a lattice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.filters import separable
from lipreg.fields.sampling import (
    CPU,
    Lookup,
    as_tensor,
    rows_of,
    slabs,
    world_points,
)
from lipreg.geometry import Grid, Volume
from lipreg.nn import full_precision


def lattice_grid(grid: Grid, spacing_mm: float) -> Grid:
    """Every n-th voxel of `grid`, about `spacing_mm` apart, and enough of them to cover it."""
    stride = np.maximum(np.floor(spacing_mm / grid.spacing + 0.51), 1)
    cells = np.maximum(np.ceil((np.array(grid.shape) - 1) / stride), 1)
    return grid.subgrid((0, 0, 0), stride, cells + 1)


class Motion(ABC):
    """A displacement u that can be evaluated on any grid."""

    @abstractmethod
    def on(self, grid: Grid) -> Tensor:
        """u as (3, *grid.shape) float32."""

    def dense(self, grid: Grid) -> Volume:
        """u on a grid of any size. In memory it lies by component, as in NIfTI and MONAI."""
        array = np.empty((3, *grid.shape), np.float32)
        for rows in slabs(grid):
            torch.from_numpy(array[:, rows]).copy_(self.on(rows_of(grid, rows)))
        return Volume(np.moveaxis(array, 0, -1), grid)


@dataclass(frozen=True, eq=False)
class Deformation(Motion):
    """x -> x + u(x), in LPS mm. Past the lattice, u keeps the value of the nearest border point.

    `lattice` holds u as (*shape, 3) float32.
    """

    lattice: Volume

    def displacement(self, points: Tensor) -> Tensor:
        """u at (N, 3) points, in their precision and on their device."""
        return self._lookup(points)

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.lattice)

    def forward(self, points: np.ndarray) -> np.ndarray:
        """The images of (N, 3) points."""
        return points + self.displacement(as_tensor(points, dtype=np.float64)).numpy()

    def on(self, grid: Grid, device: torch.device = CPU) -> Tensor:
        lattice = self.lattice.grid
        if np.abs(grid.direction - lattice.direction).max() > 1e-5:
            values = self.displacement(world_points(grid).view(-1, 3).double())
            return values.T.to(device, torch.float32).contiguous().view(3, *grid.shape)
        start = lattice.to_index(grid.affine[:3, 3])
        step = grid.spacing / lattice.spacing
        positions = [
            (start[axis] + step[axis] * np.arange(n)).round(9).clip(0, lattice.shape[axis] - 1)
            for axis, n in enumerate(grid.shape)
        ]
        # Only the nodes in reach are copied, as another tool's lattice has one for every voxel.
        nodes = [np.arange(int(p[0]), np.ceil(p[-1]) + 1, dtype=int) for p in positions]
        reached = self.lattice.array[tuple(slice(n[0], n[-1] + 1) for n in nodes)]
        values = as_tensor(np.moveaxis(reached, -1, 0).copy(), device)
        if all(map(np.array_equal, positions, nodes)):
            return values
        hats = [(1 - abs(p[:, None] - n)).clip(0) for p, n in zip(positions, nodes, strict=True)]
        # Apart from the rest, a large shift adds no rounding.
        shift = values[:, :1, :1, :1]
        with full_precision(device):
            return separable(values - shift, [as_tensor(h, device) for h in hats]).add_(shift)
