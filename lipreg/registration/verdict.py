"""Judge whether a verified field aligns the images."""

from typing import NamedTuple

from lipreg.fields.deformation import Deformation
from lipreg.geometry import Volume
from lipreg.registration.problem import Problem
from lipreg.registration.similarity import similarity
from lipreg.registration.verification import Verified

# Unrelated lungs stay below this, and one patient's lie well above: see docs/benchmarks.md.
MIN_SIMILARITY = 0.4
# A field that keeps less of the free fit's similarity than this is off by a vessel's width.
MIN_KEPT = 0.7


class Verdict(NamedTuple):
    reason: str  # why the registration failed, or nothing
    similarity_before: float
    similarity_after: float


def judge(problem: Problem, fitted: Volume, verified: Verified, *, guaranteed: bool) -> Verdict:
    scans = problem.fixed, problem.moving
    after = similarity(*scans, verified.deformation)
    free = similarity(*scans, Deformation(fitted)) if verified.budget_limited else after
    reason = ""
    if guaranteed and not verified.fold_free:
        reason = "the field could not be proven free of folds; try another seed"
    elif not free >= MIN_SIMILARITY:
        reason = (
            f"the images still differ after the fit (similarity {free:.2f}, where "
            f"{MIN_SIMILARITY} is needed); check that they show the same patient's lungs"
        )
    elif after < max(MIN_SIMILARITY, MIN_KEPT * free):
        reason = (
            f"the budget of {problem.budget:g} is too tight for this motion: it lowers the "
            f"similarity from {free:.2f} to {after:.2f}; raise the budget"
        )
    return Verdict(reason, similarity(*scans, None), after)
