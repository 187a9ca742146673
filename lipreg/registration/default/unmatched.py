"""Lung that only one scan shows, as after a collapse or under an effusion, must pull on nothing.

A first fit squeezes such lung against the edge of the fluid. So the field is let go wherever the
vessels disagree, and what is lung in one scan alone is then left out of a second fit.
"""

from dataclasses import replace

import numpy as np

from lipreg.anatomy.morphology import dilate
from lipreg.fields.sampling import Sampler, as_tensor
from lipreg.registration.default.layers import Inside, fit_inside
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.lung_pair import FixedLungs, LungPair

# So much lung that disagrees or has no counterpart, and this share of it, calls for a second fit.
LEAST_ML, LEAST_SHARE = 40.0, 0.02
# The margins that are left out: for letting go, and round what has no counterpart.
LETTING_GO_MM, MARGIN_MM = 12.0, 8.0
# These levels follow the vessels alone. The second set runs twice, as its margin moves.
LETTING_GO = [Level(3, 28, 3, 200, 0.01, 4), Level(2, 20, 3, 100, 0.01, 4)]
REGROWING, REGROWTHS = [Level(4, 20, 3, 200, 0.01, 3), Level(2, 14, 3, 80, 0.01, 2)], 2
NO_WORSE = 0.01  # a second fit is kept unless its vessels correlate less by this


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
    # A deep breath out can leave lung solid too. A drag looks much the same until it is let go.
    if lungs.ml(doubtful) < least_ml or lungs.ml(doubtful > before.squeezed) < least_ml / 3:
        return refiner, first
    field = leaving_out(doubtful, LETTING_GO_MM).lungs(first.lungs, LETTING_GO)
    for _ in range(REGROWTHS):
        field = leaving_out(pair(field).alone, MARGIN_MM).lungs(field, REGROWING)
    free = pair(field)
    if lungs.ml(free.alone > free.squeezed) < least_ml:
        return refiner, first
    again = leaving_out(free.alone, MARGIN_MM)
    second = fit_inside(again, field, cage_levels, lung_levels)
    after = pair(second.lungs)
    if not after.agreement(after.shared) > before.agreement(after.shared) - NO_WORSE:
        return refiner, first
    again.losses[:0] = refiner.losses
    return again, second
