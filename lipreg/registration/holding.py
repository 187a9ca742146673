"""Hold a fitted field to its budgets and keep it from folding, layer by layer."""

from typing import NamedTuple

import numpy as np

from lipreg.cores import in_parallel
from lipreg.fields.certificate import Exempt, prove, rounding_strain
from lipreg.fields.filters import resize, resize_volume
from lipreg.fields.repair import ROUNDINGS, hold, reconciled
from lipreg.fields.rigid import overall_turn, turned
from lipreg.fields.sampling import CPU, world_points
from lipreg.fields.slip import Joined, join, spread
from lipreg.fields.stiffening import Stiff, stiffened
from lipreg.fields.tissues import Tissues
from lipreg.fields.undivided import tied
from lipreg.geometry import Volume
from lipreg.nn import full_precision
from lipreg.registration.layered import INSIDE, OUTSIDE, layered
from lipreg.registration.problem import Fit, Problem
from lipreg.registration.stiff import stiff_cells

# A field is fitted inside its mask, so the budget is taken from outside it first.
MASK_WEIGHT = 30.0
TURN_STEP = 23  # so few of the nodes give the turn, and a prime falls in no rows


class Held(NamedTuple):
    lattice: Volume
    limited: bool = False  # by the largest budget, or to keep it from folding
    tissues: Tissues | None = None
    turn: np.ndarray | None = None  # the patient's, in a whole body
    joined: Joined | None = None


def held_field(problem: Problem, fit: Fit, posing: float) -> Held:
    """`posing` is the strain that rounding may add once the pose has followed."""
    if problem.is_whole:
        return _held_body(problem, fit, posing)
    grid = fit.lattice.grid
    inside = problem.fixed.coverage(world_points(grid, problem.device).view(-1, 3))
    stiff = stiff_cells(fit.tissues, fit.lattice) if fit.tissues else None
    mask = inside.cpu().numpy().reshape(grid.shape)
    return Held(*_Limits(problem, posing).held(fit.lattice, mask, stiff), fit.tissues)


@full_precision(CPU)
def _held_body(problem: Problem, fit: Fit, posing: float) -> Held:
    """Each layer is held by itself, without the patient's turn. Then the two are joined."""
    body, (grid, fine), wall = problem.bodies[0], problem.body_lattices(), fit.wall
    inside, lungs = (
        resize(part[None], body.grid, grid)[0].cpu().numpy() > 0.5
        for part in (body.inside, body.lungs)
    )
    organs = resize_volume(wall.depth, grid).numpy() > 0 if wall else lungs
    points = grid.to_world(np.argwhere(inside > organs if wall else inside)[::TURN_STEP])
    turn, tissues = overall_turn(wall.field if wall else fit.lattice, points), fit.tissues
    assert tissues
    limits = _Limits(problem, posing, turn)
    if not (wall and wall.sliding):
        smooth = (
            spread(fit.lattice, wall.field, wall.depth, problem.budget) if wall else fit.lattice
        )
        return Held(*limits.held(smooth, lungs, stiff_cells(tissues, smooth)), tissues, turn)

    shared = layered(tissues, fit.changed, wall.depth, grid)
    stiff = shared.shares(stiff_cells(shared.tissues, wall.field), grid)
    masks = {INSIDE: organs, OUTSIDE: inside > organs}
    (inner, first), (outer, second) = in_parallel(
        lambda side, field: limits.held(field, masks[side], stiff[side]),
        (INSIDE, OUTSIDE),
        (fit.lattice, wall.field),
    )
    fields = {INSIDE: inner, OUTSIDE: outer}
    for side in (INSIDE, OUTSIDE):
        other = fields[-side]
        for part in (part for own, part in shared.ties if own == side):
            other = tied(other, fields[side], shared.depth, part.points(grid), side)
        if other is not fields[-side]:
            forced = stiff[-side].only(~stiff[-side].is_bone)
            fields[-side] = limits.held(other, masks[-side], forced)[0]
    joined = join(fields[INSIDE], fields[OUTSIDE], shared.depth, fine, problem.finest_mm, posing)
    return Held(joined.lattice, first or second, shared.tissues, turn, joined)


class _Limits(NamedTuple):
    """Those that hold everywhere. The strain leaves out the `turn`, if there is one."""

    problem: Problem
    posing: float
    turn: np.ndarray | None = None

    def held(self, field: Volume, mask: np.ndarray, stiff: Stiff | None) -> tuple[Volume, bool]:
        """A field within these and the `stiff` cells' own, and whether these changed it."""
        problem, turn = self.problem, self.turn
        rounding = ROUNDINGS * rounding_strain(field, problem.finest_mm)
        # Turned back, the values may be far larger, and so may their rounding.
        budget = problem.budget - (0 if turn is None else rounding)
        upright = self._upright(field)
        options = budget, problem.finest_mm, problem.device, self.posing
        held = hold(upright, 1 + MASK_WEIGHT * mask, *options)
        limited = field if held is upright else self._turned_back(held)
        if not stiff:
            return limited, held is not upright
        shaped, rounding = stiffened(limited, stiff, budget), rounding + self.posing
        exempt = None if turn is None else Exempt(turn, None)
        strain, fold_free = prove(shaped, exempt=exempt, rounding=rounding)
        if not (fold_free and strain <= budget - rounding):
            forced = stiff.only(~stiff.is_bone)
            shaped = reconciled(self._upright(shaped), held, forced, budget, rounding)
            shaped = self._turned_back(shaped)
        return shaped, held is not upright

    def _upright(self, field: Volume) -> Volume:
        return field if self.turn is None else turned(field, self.turn.T)

    def _turned_back(self, field: Volume) -> Volume:
        return field if self.turn is None else turned(field, self.turn)
