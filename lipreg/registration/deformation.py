"""The one kind of transform: a trilinear displacement field on a lattice."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lipreg.geometry import Grid, Volume
from lipreg.nn import full_precision
from lipreg.registration.filters import separable
from lipreg.registration.sampling import (
    CPU,
    Sampler,
    as_tensor,
    chunk_size,
    slab_size,
    world_points,
)

INVERSE_TOLERANCE_MM = 1e-4
INVERSE_SPACING_MM = 2.5


def lattice_grid(grid: Grid, spacing_mm: float) -> Grid:
    """Every n-th voxel of `grid`, about `spacing_mm` apart, and enough of them to cover it."""
    stride = np.maximum(np.floor(spacing_mm / grid.spacing + 0.51), 1)
    cells = np.maximum(np.ceil((np.array(grid.shape) - 1) / stride), 1)
    return grid.subgrid((0, 0, 0), stride, cells + 1)


def slabs(grid: Grid, device: torch.device = CPU) -> Iterator[slice]:
    """Runs of whole slices, so that work on a large grid needs little memory."""
    step = max(slab_size(device) // (grid.shape[1] * grid.shape[2]), 1)
    for start in range(0, grid.shape[0], step):
        yield slice(start, min(start + step, grid.shape[0]))


def rows_of(grid: Grid, rows: slice) -> Grid:
    return grid.crop((rows, slice(None), slice(None)))


@dataclass(frozen=True, eq=False)
class Deformation:
    """x -> x + u(x), in LPS mm. Past the lattice, u keeps the value of the nearest border point.

    `lattice` holds u as (*shape, 3) float32.
    """

    lattice: Volume

    @cached_property
    def _displacement(self) -> Sampler:
        values = as_tensor(np.moveaxis(self.lattice.array, -1, 0), dtype=np.float64)
        return Sampler(values, self.lattice.grid)

    def forward(self, points: np.ndarray) -> np.ndarray:
        """The images of (N, 3) points."""
        return self._forward(as_tensor(points, dtype=np.float64)).numpy()

    def inverse(
        self, points: np.ndarray, tolerance_mm: float = INVERSE_TOLERANCE_MM
    ) -> tuple[np.ndarray, np.ndarray]:
        """The points that map to (N, 3) `points`, and by how many mm each misses."""
        targets = as_tensor(points, dtype=np.float64).split(16 * chunk_size(CPU))
        found, misses = zip(*(self._solve(part, tolerance_mm) for part in targets), strict=True)
        return torch.cat(found).numpy(), torch.cat(misses).numpy()

    def inverted(self, grid: Grid, tolerance_mm: float) -> tuple["Deformation", np.ndarray]:
        """The inverse on a lattice over `grid`, and by how many mm each of its nodes misses."""
        nodes = lattice_grid(grid, INVERSE_SPACING_MM)
        vectors, misses = np.empty((*nodes.shape, 3), np.float32), np.empty(nodes.shape, np.float32)
        for rows in slabs(nodes):
            points = world_points(rows_of(nodes, rows)).numpy()
            found, miss = self.inverse(points.reshape(-1, 3), tolerance_mm)
            vectors[rows] = found.reshape(points.shape) - points
            misses[rows] = miss.reshape(points.shape[:3])
        return Deformation(Volume(vectors, nodes)), misses.ravel()

    def on(self, grid: Grid, device: torch.device = CPU) -> Tensor:
        """u as (3, *grid.shape) float32."""
        lattice = self.lattice.grid
        if np.abs(grid.direction - lattice.direction).max() > 1e-5:
            values = self._displacement(world_points(grid).view(-1, 3).double())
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

    def dense(self, grid: Grid) -> Volume:
        """u on a grid of any size. In memory it lies by component, as in NIfTI and MONAI."""
        array = np.empty((3, *grid.shape), np.float32)
        for rows in slabs(grid):
            torch.from_numpy(array[:, rows]).copy_(self.on(rows_of(grid, rows)))
        return Volume(np.moveaxis(array, 0, -1), grid)

    def _forward(self, points: Tensor) -> Tensor:
        return points + self._displacement(points)

    def _solve(self, targets: Tensor, tolerance_mm: float) -> tuple[Tensor, Tensor]:
        """Newton's method, with each point's step halved for as long as it brings no gain."""
        points = targets - self._displacement(targets - self._displacement.values.mean((1, 2, 3)))
        errors = self._forward(points) - targets
        damping = torch.ones(len(points), 1, dtype=points.dtype)
        axes = as_tensor(self.lattice.grid.direction.T, dtype=np.float64)
        for _ in range(100):
            (todo,) = (errors.norm(dim=1) > tolerance_mm).nonzero(as_tuple=True)
            if not len(todo):
                break
            x, error, target = points[todo], errors[todo], targets[todo]
            miss = error.norm(dim=1, keepdim=True)
            # Secants as long as the miss see past the kinks between cells.
            reach = miss.clamp(max=1.0)
            columns = [(self._forward(x + reach * axis) - target - error) / reach for axis in axes]
            step = torch.linalg.solve_ex(torch.stack(columns, -1), error).result @ axes
            trial = x - damping[todo] * step.nan_to_num(0, 0, 0).clamp(-1e3, 1e3)
            trial_error = self._forward(trial) - target
            gained = trial_error.norm(dim=1, keepdim=True) < miss
            taken = gained | (damping[todo] < 0.05)  # a short step off a kink
            points[todo] = trial.where(taken, x)
            errors[todo] = trial_error.where(taken, error)
            damping[todo] = (damping[todo] / 2).where(~taken, 1.0)
        return points, errors.norm(dim=1)
