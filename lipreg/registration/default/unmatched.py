"""Lung that only one scan shows, as after a collapse or under an effusion, must pull on nothing.

A first fit squeezes such lung against the edge of the fluid. So the field is let go wherever the
vessels disagree, and what is lung in one scan alone is then left out of a second fit.
"""

from dataclasses import replace

import numpy as np
import torch

from lipreg.anatomy.morphology import dilate, erode
from lipreg.fields.filters import filled_in
from lipreg.fields.sampling import Sampler, as_tensor, points_at
from lipreg.registration.default.layers import Inside, LayerLevels, fit_inside
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.lung_pair import THIN_MM, FixedLungs, LungPair
from lipreg.registration.problem import Problem

LEAST_ML = 30.0  # so much lung that disagrees or has no counterpart calls for a second fit
# A deep breath out can leave lung solid too, but the mass is then wrong in less than this of it.
UNBALANCED_SHARE = 0.25
# The margins that are left out: for letting go, and round what has no counterpart.
LETTING_GO_MM, MARGIN_MM = 12.0, 8.0
LETTINGS_GO = 3  # each uncovers more of what the drag had hidden
# These levels follow the vessels alone.
LETTING_GO = [Level(3, 28, 3, 200, 0.01, 4), Level(2, 20, 3, 100, 0.01, 4)]
REGROWING = [Level(4, 20, 3, 200, 0.01, 3), Level(2, 14, 3, 80, 0.01, 2)]
# One voxel in so many gives the trend. Lung that is thinner than the second shows little of it.
TREND_STEP, TREND_MM = 7, 15.0
NO_WORSE = 0.02  # a second fit is kept unless its vessels correlate less by this


def without_unmatched(
    refiner: Refiner, first: Inside, levels: LayerLevels, lung_levels: list[Level]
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

    before = pair(first.lungs)
    doubtful = before.disagreeing | before.alone
    if (doubtful_ml := lungs.ml(doubtful)) < LEAST_ML:
        return refiner, first
    if lungs.ml(doubtful & before.unbalanced) < max(LEAST_ML, UNBALANCED_SHARE * doubtful_ml):
        return refiner, first
    field, core = first.lungs, erode(lungs.mask, lungs.steps(THIN_MM))
    for _ in range(LETTINGS_GO):
        margin = dilate(doubtful, lungs.steps(LETTING_GO_MM))
        field = _let_go(problem, field.on(lungs.grid), core > margin)
        field = leaving_out(doubtful, LETTING_GO_MM).lungs(field, LETTING_GO)
        doubtful = pair(field).alone
    field = leaving_out(doubtful, MARGIN_MM).lungs(field, REGROWING)
    if lungs.ml(alone := pair(field).alone) < LEAST_ML:
        return refiner, first
    again = leaving_out(alone, MARGIN_MM)
    second = fit_inside(again, field, levels, lung_levels)
    after = pair(second.lungs)
    clear = after.shared > dilate(alone, lungs.steps(LETTING_GO_MM))
    if not after.agreement(clear) > before.agreement(clear) - NO_WORSE:
        return refiner, first
    again.losses[:0] = refiner.losses
    return again, second


def _let_go(problem: Problem, field: Field, trusted: np.ndarray) -> Field:
    """`field` where it is trusted. Elsewhere its affine trend, and what the nearest lung adds."""
    known, grid = as_tensor(trusted, problem.device, bool), field.grid
    trend = Field.affine(problem.start.matrix, grid, problem.device).vectors
    if trusted.any():
        rest = Field(field.vectors - trend, grid)
        trend = (
            trend
            + rest.trend(points_at(grid, known.nonzero()[::TREND_STEP]), grid, TREND_MM).vectors
        )
    added = [filled_in(part, known, grid) for part in field.vectors - trend]
    return Field(trend + torch.stack(added), grid)
