"""The one kind of transform: a trilinear displacement field on a lattice."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.sampling import (
    CPU,
    Lookup,
    as_tensor,
    rows_of,
    world_points,
)
from lipreg.fields.spreading import spread
from lipreg.geometry import Grid, Volume, mapped
from lipreg.io.streams import SLAB_VOXELS, Stream, thin_slabs


def lattice_grid(grid: Grid, spacing_mm: float) -> Grid:
    """Every n-th voxel of `grid`, about `spacing_mm` apart, and enough of them to cover it."""
    stride = np.maximum(np.floor(spacing_mm / grid.spacing + 0.51), 1)
    cells = np.maximum(np.ceil((np.array(grid.shape) - 1) / stride), 1)
    return grid.subgrid((0, 0, 0), stride, cells + 1)


class Motion(ABC):
    """A displacement u that can be evaluated on any grid."""

    slab_voxels = SLAB_VOXELS  # how many it is best asked for at once

    @abstractmethod
    def on(self, grid: Grid, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """u as (3, *grid.shape)."""

    @abstractmethod
    def near(self, points: Tensor, guess: "Deformation") -> Tensor:
        """u at (N, 3) points, for which a `guess` is close."""

    def dense(self, grid: Grid, dtype: torch.dtype = torch.float64) -> Volume:
        """u on a grid of any size. In memory it lies by component, as in NIfTI and MONAI.

        From float64, each value is rounded to float32 only once, as the proofs allow for.
        """
        array = np.empty((3, *grid.shape), np.float32)

        def fill(rows: slice) -> None:
            torch.from_numpy(array[:, rows]).copy_(self.on(rows_of(grid, rows), dtype=dtype))

        in_parallel(fill, thin_slabs(grid.shape, self.slab_voxels))
        return Volume(np.moveaxis(array, 0, -1), grid)


@dataclass(frozen=True, eq=False)
class Deformation(Motion):
    """x -> x + u(x), in LPS mm. Past the lattice, u keeps the value of the nearest border point.

    `lattice` holds u as (*shape, 3) float32. If there is a `pose`, that 4 × 4 rigid motion follows.
    It changes neither det J nor the strain, and no lattice could hold a turn in all of space.
    """

    lattice: Volume
    pose: np.ndarray | None = None

    @cached_property
    def unposed(self) -> "Deformation":
        return self if self.pose is None else Deformation(self.lattice)

    def displacement(self, points: Tensor) -> Tensor:
        """u at (N, 3) points, in their precision and on their device."""
        if self.pose is None:
            return self._lookup(points)
        pose = as_tensor(self.pose[:3], dtype=np.float64).to(points)
        moved = points + self.unposed.displacement(points)
        return torch.addmm(pose[:, 3], moved, pose[:, :3].T) - points

    def near(self, points: Tensor, guess: "Deformation") -> Tensor:
        return self.displacement(points)

    @cached_property
    def _lookup(self) -> Lookup:
        return Lookup(self.lattice)

    def forward(self, points: np.ndarray) -> np.ndarray:
        """The images of (N, 3) points."""
        return points + self.displacement(as_tensor(points, dtype=np.float64)).numpy()

    def round_image(self, corners: np.ndarray, *, inverse: bool) -> np.ndarray:
        """Points whose hull holds all that the hull of `corners` leads to, or is led to from."""
        pose = np.eye(4) if self.pose is None else self.pose
        if inverse:
            return (mapped(np.linalg.inv(pose), corners)[:, None] - self._extremes).reshape(-1, 3)
        return mapped(pose, corners[:, None] + self._extremes).reshape(-1, 3)

    @cached_property
    def _extremes(self) -> np.ndarray:
        """(8, 3) corners of the box that holds all of the lattice's vectors."""
        ends = [(part.min(), part.max()) for part in np.moveaxis(self.lattice.array, -1, 0)]
        return np.array(list(product(*ends)), float)

    def on(
        self, grid: Grid, device: torch.device = CPU, *, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        if self.pose is not None:
            vectors = self.unposed.on(grid, device, dtype=dtype)
            turn = as_tensor(self.pose[:3, :3], dtype=np.float64).to(vectors)
            rigid = Grid(grid.shape, (self.pose - np.eye(4)) @ grid.affine)
            offsets = world_points(rigid, device, dtype).movedim(-1, 0)
            return torch.tensordot(turn, vectors, 1).add_(offsets)
        if (lattice := self._along(grid)) is None:
            values = self.displacement(world_points(grid).view(-1, 3).double())
            return values.T.to(device, dtype).contiguous().view(3, *grid.shape)
        return spread(lattice, grid, device, dtype)

    def stream(self, grid: Grid) -> Stream:
        """The values of `dense`, for a file."""

        def component(axis: int, rows: slice) -> np.ndarray:
            slab = rows_of(grid, rows)
            if self.pose is None and (lattice := self._along(grid)):
                alone = Volume(lattice.array[..., axis, None], lattice.grid)
                return spread(alone, slab, CPU, torch.float64)[0].float().numpy()
            return self.on(slab, dtype=torch.float64)[axis].float().numpy()

        return Stream(grid, [partial(component, axis) for axis in range(3)])

    def _along(self, grid: Grid) -> Volume | None:
        """The lattice with the axes of `grid`, unless that is oblique to it."""

        def is_along(lattice: Volume) -> bool:
            return bool(np.abs(grid.direction - lattice.grid.direction).max() <= 1e-5)

        if is_along(self.lattice):
            return self.lattice
        return turned if is_along(turned := self.lattice.oriented(grid.direction)) else None
