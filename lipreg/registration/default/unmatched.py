"""Lung that only one scan shows, as after a collapse or under an effusion, must pull on nothing.

A first fit squeezes such lung against the edge of the fluid. So the field is let go wherever the
vessels disagree, and what is lung in one scan alone is then left out of a second fit.
"""

from dataclasses import replace

import numpy as np
import torch

from lipreg.anatomy.morphology import dilate, erode
from lipreg.fields.filters import filled_in
from lipreg.fields.sampling import Sampler, as_tensor
from lipreg.registration.default.layers import Inside, fit_inside
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.lung_pair import THIN_MM, FixedLungs, LungPair
from lipreg.registration.problem import Problem

# So much lung that disagrees or has no counterpart, and this share of it, calls for a second fit.
LEAST_ML, LEAST_SHARE = 40.0, 0.02
# The margins that are left out: for letting go, and round what has no counterpart.
LETTING_GO_MM, MARGIN_MM = 12.0, 8.0
LETTINGS_GO = 3  # each uncovers more of what the drag had hidden
# These levels follow the vessels alone.
LETTING_GO = [Level(3, 28, 3, 200, 0.01, 4), Level(2, 20, 3, 100, 0.01, 4)]
REGROWING = [Level(4, 20, 3, 200, 0.01, 3), Level(2, 14, 3, 80, 0.01, 2)]
NO_WORSE = 0.02  # a second fit is kept unless its vessels correlate less by this


def without_unmatched(
    refiner: Refiner, first: Inside, cage_levels: list[Level], lung_levels: list[Level]
) -> tuple[Refiner, Inside]:
    """The `first` fit, or a second one whose problem knows what has no counterpart."""
    problem = refiner.problem
    if not (problem.fixed.is_lungs and problem.moving.is_lungs):
        return refiner, first
    lungs = FixedLungs(problem.fixed)

    def pair(field: Field) -> LungPair:
        return LungPair(lungs, problem.moving, field.on(lungs.grid).vectors)

    def leaving_out(part: np.ndarray, margin_mm: float) -> Refiner:
        masks = np.stack([dilate(part, lungs.steps(margin_mm)), part > lungs.mask])
        unmatched = Sampler(as_tensor(masks, problem.device), lungs.grid)
        return Refiner(replace(problem, unmatched=unmatched))

    before, least_ml = pair(first.lungs), max(LEAST_ML, LEAST_SHARE * lungs.ml(lungs.mask))
    doubtful = before.disagreeing | before.alone
    # A deep breath out can leave lung solid too, but then its mass is all there.
    if lungs.ml(doubtful) < least_ml or lungs.ml(doubtful & before.unbalanced) < least_ml:
        return refiner, first
    field = first.lungs
    for _ in range(LETTINGS_GO):
        margin = dilate(doubtful, lungs.steps(LETTING_GO_MM))
        field = _let_go(
            problem, field.on(lungs.grid), erode(lungs.mask, lungs.steps(THIN_MM)) > margin
        )
        field = leaving_out(doubtful, LETTING_GO_MM).lungs(field, LETTING_GO)
        doubtful = pair(field).alone
    field = leaving_out(doubtful, MARGIN_MM).lungs(field, REGROWING)
    if lungs.ml(alone := pair(field).alone) < least_ml:
        return refiner, first
    again = leaving_out(alone, MARGIN_MM)
    second = fit_inside(again, field, cage_levels, lung_levels)
    after = pair(second.lungs)
    clear = after.shared > dilate(alone, lungs.steps(LETTING_GO_MM))
    if not after.agreement(clear) > before.agreement(clear) - NO_WORSE:
        return refiner, first
    again.losses[:0] = refiner.losses
    return again, second


def _let_go(problem: Problem, field: Field, trusted: np.ndarray) -> Field:
    """`field` where it is trusted. Elsewhere the start, and what the nearest lung adds to it."""
    start = Field.affine(problem.start.matrix, field.grid, problem.device).vectors
    known = as_tensor(trusted, problem.device, bool)
    added = [filled_in(part, known, field.grid) for part in field.vectors - start]
    return Field(start + torch.stack(added), field.grid)
