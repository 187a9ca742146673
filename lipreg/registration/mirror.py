"""Whether one scan is the mirror image of the other, which a symmetric body nearly hides."""

from dataclasses import replace

import numpy as np

from lipreg.fields.deformation import Deformation
from lipreg.fields.rigid import rigid_part
from lipreg.registration.default.stages import fit_stages
from lipreg.registration.problem import Problem
from lipreg.registration.similarity import JUDGE_BLUR_MM, match

LEAST_SCORE = 0.42  # below this, two patients' scans may match either way round
# A mirror plainly wins if it makes up this share of what the other start lacks.
EXPLAINS, SCORE_NOISE = 0.18, 0.05
# One that scores this share of the other start is fitted, and must then reach this similarity.
WORTH_A_FIT, SIMILARITY = 0.95, 0.55


def is_mirrored(problem: Problem, *, has_failed: bool) -> bool:
    start, mirror = problem.start, problem.start.mirror
    if mirror is None or mirror.score < LEAST_SCORE:
        return False
    if mirror.score - start.score > EXPLAINS * (1 + SCORE_NOISE - start.score):
        return True
    if not has_failed or mirror.score < WORTH_A_FIT * start.score:
        return False
    flip = rigid_part(mirror.matrix, problem.fixed.box.corners().mean(0))
    fixed, moving = (replace(scan, body=None) for scan in (problem.fixed, problem.moving))
    moving = moving.moved(np.linalg.inv(flip))
    trial = replace(problem, fixed=fixed, moving=moving, start=mirror.less(flip), unmatched=None)
    field = Deformation(fit_stages(trial, quality="fast").lattice)
    found = match(trial, field, JUDGE_BLUR_MM, is_broad=problem.is_lungless)
    return found.similarity() > SIMILARITY
