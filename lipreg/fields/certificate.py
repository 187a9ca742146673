"""Exact bounds for a trilinear field: its largest strain, and whether it can fold.

Inside a cell, G = ∇u is a convex combination of its values at the cell's eight corners. The strain
and the squeeze are convex in G, so both peak at corners. det J is bounded from below by its
Bernstein coefficients, and also by (1 - squeeze)³. docs/method.md has the argument.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.cells import Cells, Measure, determinant_coefficients
from lipreg.fields.jacobians import Gradients, dot, jacobian_columns, squeeze, strain
from lipreg.fields.sampling import CPU
from lipreg.geometry import Grid, Volume

# Where ‖G‖₂ is at most this, det J is at least 0.001, and the cell needs no closer look.
PLAINLY_UNFOLDED = 0.9
# The steepest cells are measured first, as their values rule most other cells out.
FIRST_CELLS = 512


class Proof(NamedTuple):
    max_strain: float
    fold_free: bool


def prove(
    field: Volume, *, within: Grid | None = None, rounding: float = 0.0, device: torch.device = CPU
) -> Proof:
    """Of a (*shape, 3) trilinear field, in all of space or only `within` a grid.

    The field counts as fold-free only if it stays so when `rounding` is added to its strain.
    """
    cells = Cells(field, device, within)
    ceilings = cells.ceilings()
    if not ceilings.max().isfinite():
        return Proof(math.nan, False)
    return Proof(peak(cells, ceilings, strain), not len(unproven(cells, ceilings, rounding)))


def peak(cells: Cells, ceilings: Tensor, measure: Measure, least: float = 0.0) -> float:
    """The highest value above `least` of a convex measure that never exceeds ‖G‖₂."""
    (rest,) = (ceilings > max(least, float(ceilings.max()) / 2)).nonzero(as_tuple=True)
    if len(rest):
        steepest = rest[ceilings[rest].topk(min(len(rest), FIRST_CELLS)).indices]
        least = max(least, float(cells.highest(steepest, measure).max()))
    (rest,) = (ceilings > least).nonzero(as_tuple=True)
    return max(least, float(cells.highest(rest, measure).max())) if len(rest) else least


def unproven(cells: Cells, ceilings: Tensor, rounding: float) -> Tensor:
    """The cells in which neither bound keeps det J above 0."""
    (steep,) = (ceilings > PLAINLY_UNFOLDED - rounding).nonzero(as_tuple=True)
    steep = steep[cells.highest(steep, partial(shortfall, rounding=rounding)) >= 0]
    return steep[cells.highest(steep, squeeze) >= 1 - rounding]


def shortfall(gradients: Gradients, rounding: float) -> Tensor:
    """How far det J's Bernstein coefficients lie below the most that `rounding` can take away."""
    # Hadamard's inequality bounds the change of a determinant by the lengths of its columns.
    lengths = [dot(j, j).flatten(0, 2).amax(0).sqrt() for j in jacobian_columns(gradients)]
    a, b, c = lengths
    change = (a + rounding) * (b + rounding) * (c + rounding) - a * b * c
    return change.detach() - determinant_coefficients(gradients)


def rounding_strain(field: Volume, voxel_mm: float) -> float:
    """The most that interpolating the field in float32, on such voxels, can add to a strain."""
    components = np.ascontiguousarray(np.moveaxis(field.array, -1, 0)).reshape(3, -1)
    low, high = components.min(1), components.max(1)
    size, spread = np.abs([low, high]).max(), (high - low).max()
    return float(np.finfo(np.float32).eps * (4 * size + 32 * spread)) / voxel_mm
