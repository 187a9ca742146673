"""Mend single cells by the shortest steps: those that fold, and those over a budget."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from lipreg.cores import in_parallel
from lipreg.fields.cells import Cells
from lipreg.fields.certificate import least_determinants, shortfall
from lipreg.fields.jacobians import excess_strain, nearest_turn_less_identity, own_strain, strain
from lipreg.fields.sampling import as_tensor, chunk_size
from lipreg.nn import fitting

# A repair stops after this many steps, or this many visits to cells.
MAX_STEPS, MAX_VISITS = 200, 1.5e6
MOST_FAULTS = 60_000  # more strained cells would use those visits up before any was mended
# Unfolding aims this far above the det J that it needs. Momentum spreads a long fold quickly.
OVERSHOOT, MOMENTUM = 0.05, 0.9
# The share of a limit at which a step aims. Stiff tissue loses little by a low aim, and gains time.
AIM, TURNING_AIM = 0.97, 0.85
RELIEF_MOMENTUM = 0.8  # more would crush the cells beside a stiff one
SHEAR_MM = 1.0  # across a cell; from here on it moves along its shear as readily as across it


class Limits(NamedTuple):
    """For every cell: its largest strain, and whether that leaves out the cell's own rotation."""

    strains: Tensor
    turning: Tensor

    @classmethod
    def of(cls, cells: Cells, strain: float) -> "Limits":
        """One limit for the lattice's own cells, with their rotation."""
        inner = torch.full([size - 2 for size in cells.shape], strain)
        strains = pad(inner, (1,) * 6, value=math.inf).flatten()
        return cls(strains, torch.zeros_like(strains, dtype=torch.bool))

    def tightened(self, which: Tensor, strains: Tensor) -> "Limits":
        which, strains = which[strains.isfinite()], strains[strains.isfinite()]
        self.strains[which], self.turning[which] = strains, True
        return self

    def faults_among(self, cells: Cells, some: Tensor) -> Tensor:
        some = some[self.strains[some].isfinite()]
        found = [
            own[cells.highest(own, measure, torch.float32) > self.strains[own]]
            for own, measure in (
                (some[self.turning[some]], own_strain),
                (some[~self.turning[some]], strain),
            )
            if len(own)
        ]
        return torch.cat(found) if found else some


def relieve(
    cells: Cells,
    suspects: Tensor,
    limits: Limits,
    steps: int = MAX_STEPS,
    free: Tensor | None = None,
) -> Tensor:
    """Mend cells until no strain is over its limit. Returns those that still are."""
    axes, spacing = as_tensor(cells.grid.direction), cells.grid.spacing
    # (3 × 8, 8): how each corner's value adds to the slope along each axis at each corner.
    edges = [torch.eye(8).view(2, 2, 2, 8).diff(dim=axis) / spacing[axis] for axis in range(3)]
    slopes = torch.stack([edge.expand(2, 2, 2, 8) for edge in edges]).view(24, 8)

    def moves(some: Tensor, corners: Tensor) -> Tensor:
        """Newton's step on the sum of the squares of each corner's excess."""
        along_axes = (axes.T @ cells.vectors(corners).flatten(1)).view(3, 8, -1)
        strains = (slopes @ along_axes).view(3, 3, 8, -1).transpose(0, 1)
        turning = limits.turning[some]
        strains = strains - (nearest_turn_less_identity(strains.mean(2)) * turning)[:, :, None]
        aims = limits.strains[some] * torch.where(turning, TURNING_AIM, AIM)
        excess = excess_strain(strains.flatten(2), aims.repeat(8))
        excess = excess.transpose(0, 1).reshape(3, 24, -1)
        descent = -slopes.T @ excess * (1 if free is None else free[corners])
        length = excess.square().sum((0, 1)) / descent.square().sum((0, 1))
        # A cell that is all but pinned would otherwise fling its last free corner away.
        length = length.nan_to_num_(0).clamp_(max=float(spacing.max()) ** 2)
        return (axes @ (descent * length).flatten(1)).view(3, 8, -1)

    over = partial(limits.faults_among, cells)
    if len(faulty := over(suspects)) > MOST_FAULTS:
        return faulty
    return _mend(cells, faulty, moves, over, steps, RELIEF_MOMENTUM)


def unfold(
    cells: Cells,
    short: Tensor,
    least_det: float,
    rounding: float = 0.0,
    steps: int = MAX_STEPS,
    free: Tensor | None = None,
) -> Tensor:
    """Mend cells until det J is above `least_det`. Returns those that still fall short.

    `free` is 1 at each node that may move, and 0 at the rest.
    """

    def moves(_: Tensor, corners: Tensor) -> Tensor:
        steps = _unfolding(cells, cells.vectors(corners), least_det + OVERSHOOT, rounding)
        return steps if free is None else steps.mul_(free[corners])

    return _mend(
        cells,
        short,
        moves,
        lambda some: some[least_determinants(cells, some, rounding) < least_det],
        steps,
        MOMENTUM,
    )


def _mend(
    cells: Cells,
    faulty: Tensor,
    moves_of: Callable[[Tensor, Tensor], Tensor],
    faults_among: Callable[[Tensor], Tensor],
    steps: int,
    momentum: float,
) -> Tensor:
    """Move nodes until the `faulty` cells are sound, and all that they touch. Returns the rest.

    `moves_of` takes cells and their (8, N) corners, and gives the shortest step for each.
    """
    moved, velocity = faulty[:0], cells.nodes[:, :0]
    visits, size = 0, chunk_size(faulty.device)
    for _ in range(steps):
        if not len(faulty) or (visits := visits + len(faulty)) > MAX_VISITS:
            break
        corners = cells.corners(faulty)
        moves = torch.cat(in_parallel(moves_of, faulty.split(size), corners.split(size, 1)), 2)
        nodes, places, counts = corners.unique(return_inverse=True, return_counts=True)
        step = moves.new_zeros(3, len(nodes)).index_add_(1, places.flatten(), moves.flatten(1))
        step /= counts.sqrt()
        # Nodes that are still in a faulty cell keep their speed.
        again = torch.searchsorted(nodes, moved).clamp_(max=len(nodes) - 1)
        step.index_add_(1, again, velocity * (nodes[again] == moved), alpha=momentum)
        cells.nodes.index_add_(1, nodes, step)
        moved, velocity, faulty = nodes, step, faults_among(cells.around(nodes))
    return faulty


def _unfolding(cells: Cells, vectors: Tensor, aim: float, rounding: float) -> Tensor:
    """Newton's step for (3, 8, N) corners, on the sum of the squares of what each cell lacks."""
    with fitting(vectors.device):
        corners = vectors.clone().requires_grad_()
        cost = (aim + shortfall(cells.gradients(corners), rounding)).relu().square().sum(0)
        (slope,) = torch.autograd.grad(cost.sum(), corners)
    # A sheared cell may move more freely along its shear, which only reshapes the slip layer.
    spread = vectors - vectors.mean(1, keepdim=True)
    covariance = (spread[:, None] * spread).mean(2, keepdim=True)
    direction = slope + (covariance * slope).sum(1) / SHEAR_MM**2
    return direction * (-2 * cost.detach() / (slope * direction).sum((0, 1)).clamp(min=1e-12))
