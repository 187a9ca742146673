"""Join two fields that slide along a wall into one lattice that does not fold."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from lipreg.cores import both
from lipreg.fields.cells import Cells
from lipreg.fields.certificate import (
    PLAINLY_UNFOLDED,
    Survey,
    least_determinants,
    rounding_strain,
)
from lipreg.fields.filters import blur, resize_volume
from lipreg.fields.mending import unfold
from lipreg.fields.repair import LEAST_DET
from lipreg.fields.sampling import CORNERS, Lookup, as_tensor, points_at
from lipreg.geometry import Grid, Volume, bounding_box, halved_cells

LAYER_MM = 6.0
# Where det J falls below this, the fields cross by so much that the layer is widened first.
DEEP_FOLD = -1.0
# The layer is widened by the first blur, within the second of a fold. Both are in mm, along the
# body's axis and across it, and grow with each attempt.
WIDENING_MM, FOLD_REACH_MM = np.array([16.0, 3.0, 3.0]), np.array([12.0, 4.0, 4.0])
FOLD_GAIN, ATTEMPTS = 20.0, 5
UNFOLDING_STEPS = 150  # a fold that outlasts them needs a wider layer
LEAST_CHANGE = 1e-3  # the tails of a blur would only make the layer thicker
SAME_MM = 1e-3  # more than float32 rounds a lookup by
# Two fits of the same motion differ by up to this, so a smaller jump is no slip.
LEAST_SLIP_MM = 2.0
# A smooth blend takes this share of the budget, or of the shear that is still proven not to fold.
SHEAR_SHARE, STEEPEST_SHEAR = 0.75, 1.9
# Most of it lies outside the wall, so that the lungs stay right. Its width changes slowly.
OUTWARD_SHARE, SLIP_BLUR_MM = 0.9, 12.0


class Joined(NamedTuple):
    lattice: Volume
    sliding: np.ndarray  # the flat indices of the nodes at which the fields slide
    slip_mm: np.ndarray  # and by how far
    fields: tuple[Lookup, Lookup]

    def is_between(self, cells: np.ndarray) -> np.ndarray:
        """Whether each of (N, 3) cells differs from both fields."""
        nodes = (cells[:, None] + CORNERS).reshape(-1, 3)
        points = as_tensor(self.lattice.grid.to_world(nodes))
        own = as_tensor(self.lattice.array[tuple(nodes.T)])
        gaps = [(field(points) - own).reshape(-1, 24).abs().amax(1) for field in self.fields]
        return np.asarray((torch.minimum(*gaps) > SAME_MM).numpy())


def join(
    inner: Volume,
    outer: Volume,
    depth: Volume,
    fine: Grid,
    voxel_mm: float,
    posing: float = 0.0,
) -> Joined:
    """`inner` where the `depth` in mm is positive, `outer` beyond, and a thin blend between them.

    All grids are in axial order. `fine` is the fields' lattice with some axes' cells halved.
    `posing` is the strain that rounding may add once a rigid motion has followed.
    """
    rounding = max(rounding_strain(field, voxel_mm) for field in (inner, outer)) + posing
    ramp = resize_volume(depth, fine)
    ramp.div_(LAYER_MM).add_(0.5).clamp_(0, 1)
    share = ramp.square().mul_(ramp.mul_(-2).add_(3))

    # Far from the wall each field is taken as it is, which a saved transform stores briefly.
    side = share.numpy()[fine.box_of(inner.grid)] > 0.5

    def unblended() -> Cells:
        either = np.where(side, *(np.moveaxis(field.array, -1, 0) for field in (inner, outer)))
        return Cells(Volume(np.moveaxis(halved_cells(either, fine.shape), 0, -1), fine))

    def near_wall() -> Tensor:
        shares, sides = share.numpy(), halved_cells(side[None].astype(np.float32), fine.shape)[0]
        return as_tensor((shares != sides) | ((shares > 0) & (shares < 1)), dtype=bool)

    cells, blended = both(unblended, near_wall)
    lookups, slips = (Lookup(inner), Lookup(outer)), torch.zeros(share.numel())

    def blend(where: Tensor) -> tuple[Tensor, Tensor]:
        """Blend at some nodes. Returns the cells that may fold, and their least det J."""
        places = where.nonzero()
        nodes = places @ places.new_tensor(share.stride())
        points = points_at(fine, places)
        inside, outside = (lookup(points).T for lookup in lookups)
        part = share.view(-1)[nodes]
        cells.nodes[:, nodes] = outside.lerp(inside, part)
        slips[nodes] = (inside - outside).square().sum(0).sqrt() * ((part > 0) & (part < 1))
        (steep,) = (cells.ceilings() > PLAINLY_UNFOLDED - LEAST_DET).nonzero(as_tuple=True)
        return steep, least_determinants(cells, steep, rounding)

    steep, least = blend(blended)
    stubborn = steep[least < DEEP_FOLD]
    for attempt in range(1, ATTEMPTS + 1):
        if len(stubborn):
            steep, least = blend(_widen(share, cells, stubborn, attempt))
        short = steep[least < LEAST_DET]
        stubborn = unfold(cells, short, LEAST_DET, rounding, UNFOLDING_STEPS)
        if not len(stubborn):
            break
    (sliding,) = (slips > LEAST_SLIP_MM).nonzero(as_tuple=True)
    return Joined(cells.field(), sliding.numpy(), slips[sliding].numpy(), lookups)


def slip_layer(joined: Joined, survey: Survey, turn: np.ndarray, budget: float) -> Volume:
    """The cells in which the fields slide, as booleans at their centres.

    Both fields are within the `budget`, so a cell that is not lies between them, and is included.
    """
    sliding = np.zeros(joined.lattice.grid.shape, bool)
    sliding.ravel()[joined.sliding] = True
    layer = survey.over_budget(turn, budget, _either_end(sliding))
    return Volume(layer, joined.lattice.grid.cell_centres())


def corners_of(cells: np.ndarray) -> np.ndarray:
    """Which nodes of a lattice are corners of the marked cells."""
    return _either_end(np.pad(cells, 1))


def spread(inner: Volume, outer: Volume, depth: Volume, budget: float) -> Volume:
    """`join` without a slip layer: a blend so wide that its shear stays near the `budget`."""
    grid = inner.grid
    inside = resize_volume(depth, grid).numpy() > 0
    signed = np.subtract(
        *(distance_transform_edt(side, grid.spacing) for side in (inside, ~inside))
    )
    slip = blur(
        as_tensor(np.linalg.norm(inner.array - outer.array, axis=-1)), grid, SLIP_BLUR_MM, grid
    )
    width = LAYER_MM + slip.numpy() / (SHEAR_SHARE * min(budget, STEEPEST_SHEAR))
    share = (signed / width + OUTWARD_SHARE).clip(0, 1).astype(np.float32)[..., None]
    return Volume(outer.array + share * (inner.array - outer.array), grid)


def _either_end(marks: np.ndarray) -> np.ndarray:
    """For each block of 2 × 2 × 2, whether any of it is marked."""
    for axis in range(3):
        rows = marks.swapaxes(0, axis)
        marks = (rows[1:] | rows[:-1]).swapaxes(0, axis)
    return marks


def _widen(share: Tensor, cells: Cells, folded: Tensor, scale: int) -> Tensor:
    """Blur `share` in place round the `folded` cells. Returns where it changed."""
    marks, changed = np.zeros(cells.grid.shape, bool), torch.zeros_like(share, dtype=torch.bool)
    marks.ravel()[cells.corners(folded).numpy()] = True
    box = bounding_box(Volume(marks, cells.grid), 3 * scale * FOLD_REACH_MM[0])
    grid, part = cells.grid.crop(box), share[box]
    near = blur(as_tensor(marks[box]), grid, scale * FOLD_REACH_MM, grid)
    change = (blur(part, grid, scale * WIDENING_MM, grid) - part).mul_(
        near.mul_(scale * FOLD_GAIN).clamp_(max=1)
    )
    changed[box] = change.abs() > LEAST_CHANGE
    part.addcmul_(change, changed[box])
    return changed
