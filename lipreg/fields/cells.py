"""The cells of a trilinear field, and the exact range of its gradient in each."""

import math
from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.jacobians import Gradients, cross, dot, jacobian_columns
from lipreg.fields.sampling import CORNERS, CPU, as_tensor, chunk_size, empty, slabs
from lipreg.geometry import Grid, Volume

# Takes the gradients at the corners of N cells, each entry (2, 2, 2, N) or broadcast to it.
type Measure = Callable[[Gradients], Tensor]
# Covers the rounding of a ceiling, which is computed in float32.
_CEILING_SLACK = 1 + 1e-5
FEW_SHARE = 0.02  # of all cells; fewer are sorted faster than all are scanned


class Cells:
    """A cell is known by its flat index in `shape`, which is one more than the lattice's.

    The outermost cells stand for the space beyond the lattice, where the border's values continue.
    Cells that lie wholly outside the grid `within` are left out.
    """

    def __init__(self, field: Volume, device: torch.device = CPU, within: Grid | None = None):
        self.grid = grid = field.grid
        self.shape = tuple(size + 1 for size in grid.shape)
        self.nodes = as_tensor(np.moveaxis(field.array, -1, 0), device).view(3, -1)
        self._to_axes = as_tensor(grid.direction.T, device, np.float64)
        self._corners = as_tensor(CORNERS, device, np.int64)
        self._low, self._high = np.zeros(3), np.array(grid.shape)
        if within is not None:
            reach = grid.to_index(within.corners()).round(3)
            self._low = (np.floor(reach.min(0)) + 1).clip(0, grid.shape)
            self._high = np.ceil(reach.max(0)).clip(0, grid.shape)

    def field(self) -> Volume:
        """The field as its `nodes` now stand."""
        array = self.nodes.cpu().numpy().reshape(3, *self.grid.shape)
        return Volume(np.moveaxis(array, 0, -1), self.grid)

    def ceilings(self) -> Tensor:
        """A cheap Frobenius bound on ‖G‖₂ in each cell, and -1 for those that are left out."""
        nodes, ceilings = self.nodes.view(3, *self.grid.shape), empty(self.shape, self.nodes.device)

        def fill(rows: slice) -> None:
            total = ceilings[1:-1, 1:-1, 1:-1][rows].zero_()
            for axis, spacing in enumerate(self.grid.spacing):
                change = nodes[:, rows.start : rows.stop + 1].diff(dim=axis + 1)
                edges = dot(change, change)
                for other in {0, 1, 2} - {axis}:
                    size = edges.shape[other] - 1
                    edges = edges.narrow(other, 0, size).maximum(edges.narrow(other, 1, size))
                total.add_(edges, alpha=(_CEILING_SLACK / spacing) ** 2)
            total.sqrt_()

        in_parallel(fill, slabs(self.grid.cell_centres(), nodes.device))
        # A cell beyond the lattice has only edges that its inner neighbour has too.
        for layers in (ceilings.movedim(axis, 0) for axis in range(3)):
            layers[0], layers[-1] = layers[1], layers[-2]
        for axis, (low, high) in enumerate(zip(self._low, self._high, strict=True)):
            layers = ceilings.movedim(axis, 0)
            layers[: int(low)] = layers[int(high) + 1 :] = -1
        return ceilings.flatten()

    def at(self, places: np.ndarray) -> Tensor:
        """The cells whose first corners are (N, 3) nodes."""
        flat = np.ravel_multi_index(tuple(places.T + 1), self.shape)
        return as_tensor(flat, self.nodes.device, np.int64)

    def corners(self, cells: Tensor) -> Tensor:
        """(8, N) columns of `nodes` at the corners of (N,) cells."""
        flat = cells.new_zeros(())
        places = _unravelled(cells, self.shape)
        for place, corner, size in zip(places, self._corners.T, self.grid.shape, strict=True):
            flat = flat * size + (place + corner[:, None] - 1).clamp_(0, size - 1)
        return flat

    def vectors(self, corners: Tensor) -> Tensor:
        """(3, 8, N) values of `nodes`."""
        return self.nodes.gather(1, corners.reshape(1, -1).expand(3, -1)).view(3, *corners.shape)

    def around(self, nodes: Tensor) -> Tensor:
        """The cells that have a corner at any of `nodes`."""
        flat = nodes.new_zeros(())
        places = _unravelled(_distinct(nodes, self.grid.shape), self.grid.shape)
        for axis, (place, corner) in enumerate(zip(places, self._corners.T, strict=True)):
            cell = (place + corner[:, None]).clamp_(int(self._low[axis]), int(self._high[axis]))
            flat = flat * self.shape[axis] + cell
        return _distinct(flat, self.shape)

    def gradients(self, vectors: Tensor) -> list[Tensor]:
        """G in the grid's frame at the corners, from (3, 8, N) values of `nodes`, in their type."""
        u = (self._to_axes.to(vectors) @ vectors.flatten(1)).view(3, 2, 2, 2, -1)
        return [u.diff(dim=axis + 1) / step for axis, step in enumerate(self.grid.spacing.tolist())]

    def highest(
        self, cells: Tensor, measure: Measure, dtype: torch.dtype = torch.float64
    ) -> Tensor:
        """The highest of the values that `measure` gives for each of `cells`."""

        def of(chunk: Tensor) -> Tensor:
            gradients = self.gradients(self.vectors(self.corners(chunk)).to(dtype))
            return measure(gradients).flatten(0, -2).amax(0)

        return torch.cat(in_parallel(of, cells.split(chunk_size(cells.device))))


def determinant_coefficients(gradients: Gradients) -> Tensor:
    """(27, N) Bernstein coefficients of det J, which lies between them throughout each cell.

    Each column of J is constant along its own axis and linear along the other two. So det J has
    degree two along each axis, and a coefficient is a mean of determinants of columns from corners.
    """
    a, b, c = jacobian_columns(gradients)
    # Six axes of two: the y and z of column a, the x and z of b, and the x and y of c.
    areas = cross([v[:, 0, :, None, None] for v in b], [v[:, :, 0] for v in c])
    volumes = dot([v[0, :, :, None, None, None, None] for v in a], areas)
    return _MEANS.to(volumes) @ volumes.flatten(0, 5)


def _bernstein_means() -> Tensor:
    means = torch.zeros(3, 3, 3, 64, dtype=torch.float64)
    for term, (ay, az, bx, bz, cx, cy) in enumerate(product((0, 1), repeat=6)):
        means[bx + cx, ay + cy, az + bz, term] = 1
    return (means / means.sum(-1, keepdim=True)).view(27, 64)


_MEANS = _bernstein_means()


def _unravelled(flat: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    """As `torch.unravel_index`, whose first call spends half a second on imports."""
    return flat // (shape[1] * shape[2]), flat // shape[2] % shape[1], flat % shape[2]


def _distinct(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    """As `torch.unique`, whose sort is slow for many values."""
    if FEW_SHARE * math.prod(shape) > flat.numel():
        return flat.unique()
    seen = flat.new_zeros(shape, dtype=torch.bool).flatten()
    return seen.index_fill_(0, flat.flatten(), True).nonzero()[:, 0]
