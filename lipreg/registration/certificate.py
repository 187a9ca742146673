"""Exact bounds for a trilinear field, and the repair of a field that breaks them.

Inside a cell, G = ∇u is a convex combination of its values at the cell's eight corners. The strain
‖G‖₂ and the squeeze -λ_min((G + Gᵀ) / 2) are convex in G, so both peak at corners. Where the
squeeze is below 1 throughout, x + u(x) is strictly monotone: one to one, with det J > 0.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lipreg.geometry import Volume
from lipreg.registration.deformation import Deformation, slabs
from lipreg.registration.sampling import CPU, as_tensor, chunk_size

# No line element may shrink below 1 - MAX_SQUEEZE of its length.
MAX_SQUEEZE = 0.95
_CORNERS = torch.tensor(list(product((0, 1), repeat=3)))

Measure = Callable[[Tensor], Tensor]


def strain(gradients: Tensor) -> Tensor:
    """‖G‖₂ of (3, 3, ...) gradients."""
    gram = sum(row[:, None] * row[None] for row in gradients)
    return _largest_eigenvalue(gram).clamp(min=0).sqrt()  # type: ignore[arg-type]


def squeeze(gradients: Tensor) -> Tensor:
    """-λ_min of the symmetric part of (3, 3, ...) gradients."""
    return _largest_eigenvalue((gradients + gradients.transpose(0, 1)) / -2)


def peaks(
    field: Volume, least_squeeze: float = 0.9, device: torch.device = CPU
) -> tuple[float, float]:
    """The largest strain and squeeze anywhere in a (*shape, 3) trilinear field.

    Only a squeeze near 1 matters, so the search for it starts at `least_squeeze`.
    """
    highest = {strain: 0.0, squeeze: least_squeeze}
    for rows in slabs(field.grid, device):
        start = min(rows.start, field.grid.shape[0] - 2)
        cells = _Cells(field.crop((slice(start, rows.stop + 1), slice(None), slice(None))), device)
        ceilings = cells.ceilings()
        steepest = ceilings.topk(min(int((ceilings >= 0).sum()), 512)).indices
        for measure in highest:
            highest[measure] = max(highest[measure], float(cells.worst(steepest, measure).max()))
            # Only cells whose ceiling is above the best so far can beat it.
            if len(rest := (ceilings > highest[measure]).nonzero()[:, 0]):
                highest[measure] = max(highest[measure], float(cells.worst(rest, measure).max()))
    return highest[strain], highest[squeeze]


def rounding_strain(field: Volume, voxel_mm: float) -> float:
    """The most that interpolating the field in float32, on such voxels, can add to a strain."""
    components = field.array.reshape(-1, 3).T.copy()
    size, spread = np.abs(components).max(), np.ptp(components, axis=1).max()
    return float(np.finfo(np.float32).eps * (4 * size + 32 * spread)) / voxel_mm


def hold(
    field: Volume, weights: np.ndarray, budget: float, voxel_mm: float, device: torch.device = CPU
) -> Volume:
    """A field near `field` that cannot fold and keeps its strain within `budget`.

    Cells that break a limit contract towards their mean displacement, from coarse to fine. Nodes
    with high `weights` move least. One global factor then removes what excess is left.
    """
    # Twice the allowance: once for rounding the lattice, and once for rounding the voxels.
    rounding = 2 * rounding_strain(field, voxel_mm)
    max_strain, max_squeeze = budget - rounding, MAX_SQUEEZE - rounding
    if min(max_strain, max_squeeze) <= 0:
        return _shrunk(field, weights, np.inf)

    def excess(candidate: Volume) -> float:
        largest, tightest = peaks(candidate, max_squeeze, device)
        return max(largest / max_strain, tightest / max_squeeze)

    def load(gradients: Tensor) -> Tensor:
        return torch.maximum(strain(gradients) / max_strain, squeeze(gradients) / max_squeeze)

    if excess(field) <= 1:
        return field
    for stride in (8, 4, 2, 1):
        box = (slice(None, None, stride),) * 3
        coarse = field.crop(box)
        if min(coarse.grid.shape) > 1:
            relaxed = _relax(coarse, weights[box], load, min(max_strain, max_squeeze))
            change = Deformation(Volume(relaxed - coarse.array, coarse.grid))
            field = Volume(field.array + change.dense(field.grid).array, field.grid)
    return _shrunk(field, weights, max(excess(field), 1.0))


def _shrunk(field: Volume, weights: np.ndarray, factor: float) -> Volume:
    centre = np.average(field.array.reshape(-1, 3), 0, weights.ravel()).astype(np.float32)
    return Volume(centre + (field.array - centre) / np.float32(factor), field.grid)


class _Cells:
    """The cells of a field, each known by the flat index of its first corner."""

    def __init__(self, field: Volume, device: torch.device = CPU) -> None:
        self.grid = field.grid
        self.spacing = as_tensor(field.grid.spacing, device, np.float64)
        # Components along the grid's own axes, so that G is in one orthonormal frame.
        direction = as_tensor(field.grid.direction, device, np.float64)
        self.nodes = (
            direction.T
            @ as_tensor(field.array, device, field.array.dtype.type).double().view(-1, 3).T
        )
        _, rows, columns = field.grid.shape
        self.corners = (_CORNERS @ torch.tensor([rows * columns, columns, 1])).to(device)

    def ceilings(self) -> Tensor:
        """A cheap Frobenius bound on both measures, by cell. Negative where no cell starts."""
        nodes = self.nodes.view(3, *self.grid.shape)
        total = nodes.new_zeros(())
        for axis in range(3):
            edges = nodes.diff(dim=axis + 1).square_().sum(0) / self.spacing[axis] ** 2
            for other in {0, 1, 2} - {axis}:
                size = edges.shape[other] - 1
                edges = torch.maximum(edges.narrow(other, 0, size), edges.narrow(other, 1, size))
            total = total + edges
        return pad(total.sqrt(), (0, 1) * 3, value=-1).flatten()

    def worst(self, cells: Tensor, measure: Measure) -> Tensor:
        """The highest value of `measure` over the corners of each of `cells`."""
        values = []
        for chunk in cells.split(chunk_size(cells.device)):
            u = self.nodes[:, chunk + self.corners[:, None]].view(3, 2, 2, 2, len(chunk))
            edges = [u.diff(dim=axis + 1) / self.spacing[axis] for axis in range(3)]
            gradients = torch.stack(torch.broadcast_tensors(*edges), 1)
            values.append(measure(gradients).flatten(0, 2).amax(0))
        return torch.cat(values)


def _relax(field: Volume, weights: np.ndarray, load: Measure, safe: float) -> np.ndarray:
    """Contract the cells whose `load` is above 1. None with a ceiling below `safe` can be."""
    cells = _Cells(field)
    mobility = as_tensor(weights.min() / weights, dtype=np.float64).flatten()
    ceilings = cells.ceilings()
    active, is_cell = (ceilings > safe).nonzero()[:, 0], ceilings >= 0
    work = 0
    for step in range(200):
        loads = cells.worst(active, load)
        work += len(active)
        if not (loads > 1).any() or work > 1.5e6:
            break
        # Aiming a little inside the limit lets the iteration end.
        active, loads = active[loads > 0.98], loads[loads > 0.98]
        nodes = active + cells.corners[:, None]
        u, moves = cells.nodes[:, nodes], mobility[nodes]
        mean = (u / moves).sum(1, keepdim=True) / (1 / moves).sum(0)
        # A strong pull is quick, but neighbours can pass an excess to and fro for ever.
        gain = 4 if step < 15 else 15 / step
        pull = (mean - u) * (gain * (1 - 0.96 / loads)).clamp(max=1) / 8
        cells.nodes.index_add_(1, nodes.flatten(), pull.flatten(1))
        moved = torch.zeros_like(is_cell).index_fill_(0, nodes.flatten(), True).nonzero()
        touched = torch.zeros_like(is_cell).index_fill_(0, (moved - cells.corners).flatten(), True)
        active = (touched & is_cell).nonzero()[:, 0]
    return (cells.nodes.T.numpy() @ field.grid.direction.T).reshape(field.array.shape).astype("f4")


def _largest_eigenvalue(matrix: Tensor) -> Tensor:
    """Of (3, 3, ...) symmetric matrices, by the trigonometric solution of the cubic."""
    mean = (matrix[0, 0] + matrix[1, 1] + matrix[2, 2]) / 3
    a, b, c = (matrix[i, i] - mean for i in range(3))
    d, e, f = matrix[0, 1], matrix[1, 2], matrix[0, 2]
    spread = ((a * a + b * b + c * c + 2 * (d * d + e * e + f * f)) / 6).sqrt()
    determinant = a * b * c + 2 * d * e * f - a * e * e - b * f * f - c * d * d
    cosine = (determinant / (2 * spread**3)).nan_to_num(0).clamp(-1, 1)
    return mean + 2 * spread * (cosine.acos() / 3).cos()
