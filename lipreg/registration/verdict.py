"""Verify a fitted field, and judge whether it aligns the images."""

from typing import NamedTuple

from lipreg.fields.certificate import prove, rounding_strain
from lipreg.fields.deformation import Deformation
from lipreg.fields.repair import hold
from lipreg.fields.sampling import world_points
from lipreg.geometry import Volume
from lipreg.registration.problem import Problem
from lipreg.registration.similarity import similarity

# Unrelated lungs stay below this, and one patient's lie well above: see docs/benchmarks.md.
MIN_SIMILARITY = 0.4
# A field that keeps less of the free fit's similarity than this is off by a vessel's width.
MIN_KEPT = 0.7
# The field is fitted inside the mask, so the budget is taken from outside it first.
MASK_WEIGHT = 30.0


class Verified(NamedTuple):
    deformation: Deformation
    budget_limited: bool
    fold_free: bool
    max_strain: float
    proven_bound: float


class Verdict(NamedTuple):
    reason: str  # why the registration failed, or nothing
    similarity_before: float
    similarity_after: float


def verify(problem: Problem, fitted: Volume, *, guaranteed: bool) -> Verified:
    """Hold a `guaranteed` method's lattice to its limits, and prove what then holds."""
    grid, lattice = problem.fixed.source.grid, fitted
    voxel_mm = float(grid.spacing.min())
    if guaranteed:
        inside = problem.fixed.coverage(world_points(fitted.grid, problem.device).view(-1, 3))
        weights = 1 + MASK_WEIGHT * inside.cpu().numpy().reshape(fitted.grid.shape)
        lattice = hold(fitted, weights, problem.budget, voxel_mm, problem.device)
    rounding = rounding_strain(lattice, voxel_mm)
    strain, fold_free = prove(lattice, rounding=rounding, device=problem.device)
    deformation = Deformation(lattice.oriented(grid.direction))
    bound = strain + rounding if strain else 0.0
    return Verified(deformation, lattice is not fitted, fold_free, strain, bound)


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
