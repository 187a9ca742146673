"""The points at which the refinement compares the images, and how they reach a lattice's nodes."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.sampling import CORNERS, as_tensor, chunk_size, world_points
from lipreg.geometry import Grid

# A cell is compared if its centre has this share of the mask's fullest coverage.
LEAST_COVERAGE = 0.1
# Steps of the R2 sequence, which spreads any number of points evenly over a square.
SPREAD = (0.754878, 0.569840)


class CellPoints:
    """The cells of a grid that reach into a mask, with the same points in each.

    They come in `chunks` of (8, N) corners.
    """

    def __init__(
        self, mask: Callable[[Tensor], Tensor], grid: Grid, point_mm3: float, device: torch.device
    ) -> None:
        centres = world_points(grid.cell_centres(), device)
        coverage = mask(centres.view(-1, 3)).view(centres.shape[:3])
        inside = coverage >= LEAST_COVERAGE * coverage.max()
        strides = np.array([grid.shape[1] * grid.shape[2], grid.shape[2], 1])
        firsts = (inside.nonzero() * as_tensor(strides, device, np.int64)).sum(1)
        self._shape = grid.shape
        self._corners = as_tensor(CORNERS @ strides, device, np.int64)[:, None] + firsts
        # No two points share a coordinate: rows of them would favour shifts by whole voxels.
        count = max(round(grid.voxel_volume / point_mm3), 8)
        places = (np.arange(count)[:, None] + 0.5) * (1 / count, *SPREAD) % 1
        weights = np.where(CORNERS[:, None], places, 1 - places).prod(2)
        self._to_points = as_tensor(weights.T, device)
        self._to_corners = as_tensor(weights / count, device)
        parts = math.ceil(len(firsts) * count / (8 * chunk_size(device)))
        self.chunks = [part.contiguous() for part in self._corners.chunk(max(parts, 1), 1)]

    def spread(self, values: Tensor, corners: Tensor) -> Tensor:
        """(3, *shape) values at the nodes, as (N, 3) values at the points of some cells."""
        gathered = values.flatten(1).gather(1, corners.view(1, -1).expand(3, -1))
        return _each(self._to_points, gathered.view(3, 8, -1)).flatten(1).T

    def shared(self, values: Tensor) -> Tensor:
        """(channels, N) values at the points of some cells, shared among their 8 corners."""
        return _each(self._to_corners, values.unflatten(1, (len(self._to_points), -1)))

    def collect(self, shares: Sequence[Tensor]) -> Tensor:
        """The (channels, *shape) sums of what was `shared` in every chunk."""
        sums = shares[0].new_zeros(len(shares[0]), math.prod(self._shape))
        # One corner at a time, no index repeats, and so a GPU adds in a fixed order.
        for share, corner in zip(torch.cat(list(shares), 2).unbind(1), self._corners, strict=True):
            sums.index_add_(1, corner, share)
        return sums.unflatten(1, self._shape)


def _each(matrix: Tensor, stack: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack)
