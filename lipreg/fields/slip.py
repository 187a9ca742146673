"""Join two fields that slide along a wall into one lattice that does not fold."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.cells import Cells
from lipreg.fields.certificate import (
    PLAINLY_UNFOLDED,
    least_determinants,
    over_budget,
    rounding_strain,
)
from lipreg.fields.filters import blur, resize
from lipreg.fields.repair import unfold
from lipreg.fields.sampling import as_tensor
from lipreg.geometry import Grid, Volume, halved_cells

LAYER_MM = 6.0
# The layer's middle lies this far outside the wall, as the lung's surface must move with the lung.
OFFSET_MM = 0.5
LEAST_DET = 0.01  # above what rounding on the voxels can take away
# Where det J falls below this, the fields cross by so much that the layer is widened first.
DEEP_FOLD = -1.0
# The layer is widened by the first blur, within the second of a fold. Both are in mm, along the
# body's axis and across it, and grow with each attempt.
WIDENING_MM, FOLD_REACH_MM = np.array([16.0, 3.0, 3.0]), np.array([12.0, 4.0, 4.0])
FOLD_GAIN, ATTEMPTS = 20.0, 4
# Two fits of the same motion differ by up to this, so a smaller jump is no slip.
LEAST_SLIP_MM = 2.0


class Joined(NamedTuple):
    lattice: Volume
    slip: Volume  # at each node, the mm by which the fields differ if it is a blend, or else 0


def join(inner: Volume, outer: Volume, depth: Volume, fine: Grid, voxel_mm: float) -> Joined:
    """`inner` where the `depth` in mm is positive, `outer` beyond, and a thin blend between them.

    All grids are in axial order. `fine` is the fields' lattice with some axes' cells halved.
    """
    rounding = sum(rounding_strain(field, voxel_mm) for field in (inner, outer))
    inside, outside = (
        as_tensor(halved_cells(np.moveaxis(field.array, -1, 0), fine.shape))
        for field in (inner, outer)
    )
    share = resize(as_tensor(depth.array)[None], depth.grid, fine)[0]
    share = share.add_(OFFSET_MM).div_(LAYER_MM).add_(0.5).clamp_(0, 1)
    share = share.square().mul_(share.mul_(-2).add_(3))

    def blended() -> tuple[Cells, Tensor, Tensor]:
        cells = Cells(Volume(outside.lerp(inside, share).movedim(0, -1).numpy(), fine))
        (steep,) = (cells.ceilings() > PLAINLY_UNFOLDED - LEAST_DET).nonzero(as_tuple=True)
        return cells, steep, least_determinants(cells, steep, rounding)

    cells, steep, least = blended()
    stubborn = steep[least < DEEP_FOLD]
    for attempt in range(1, ATTEMPTS + 1):
        if len(stubborn):
            share = _widened(share, cells, stubborn, attempt)
            cells, steep, least = blended()
        if not len(stubborn := unfold(cells, steep[least < LEAST_DET], LEAST_DET, rounding)):
            break
    slip = inside.sub_(outside).square_().sum(0).sqrt_().mul_((share > 0) & (share < 1))
    return Joined(cells.field(), Volume(slip.numpy(), fine))


def slip_layer(joined: Joined, turn: np.ndarray, budget: float) -> Volume:
    """The cells in which the fields slide, as booleans at their centres.

    Both fields are within the `budget`, so a cell that is not lies between them, and is included.
    """
    sliding = joined.slip.array > LEAST_SLIP_MM
    for axis in range(3):
        rows = sliding.swapaxes(0, axis)
        sliding = (rows[1:] | rows[:-1]).swapaxes(0, axis)
    layer = over_budget(joined.lattice, turn, budget, sliding)
    return Volume(layer, joined.lattice.grid.cell_centres())


def _widened(share: Tensor, cells: Cells, folded: Tensor, scale: int) -> Tensor:
    grid = cells.grid
    marks = torch.zeros_like(share)
    marks.view(-1)[cells.corners(folded).flatten()] = 1
    near = blur(marks, grid, scale * FOLD_REACH_MM, grid).mul_(scale * FOLD_GAIN).clamp_(max=1)
    wider = share.lerp(blur(share, grid, scale * WIDENING_MM, grid), near)
    # The blur's tails would make the layer far thicker than it needs to be.
    return wider.where((wider - share).abs() > 1e-3, share)
