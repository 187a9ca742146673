"""One registration on arrays: prepare, fit, hold to the budget, judge."""

from typing import Any

from lipreg.geometry import Volume
from lipreg.registration import certificate
from lipreg.registration.deformation import Deformation
from lipreg.registration.methods import GUARANTEED, METHODS
from lipreg.registration.metrics import boxed_determinant, volume_change
from lipreg.registration.problem import Problem
from lipreg.registration.sampling import Sampler, as_tensor, world_points
from lipreg.registration.similarity import similarity

# Unrelated lungs stay below this, and one patient's lie well above: see docs/method.md.
MIN_SIMILARITY = 0.4
# The field is fitted inside the mask, so the budget is taken from outside it first.
MASK_WEIGHT = 30.0


def solve(
    problem: Problem, method: str, options: dict[str, Any]
) -> tuple[Deformation, list[list[float]], dict[str, Any]]:
    """The deformation, the losses of its fit, and the summary's figures about it."""
    fit = METHODS[method](problem, **options)
    grid = problem.fixed.source.grid
    voxel_mm = float(grid.spacing.min())
    lattice = fit.lattice
    # The verdict is on the free fit: a tight budget makes a poor match, but not a wrong one.
    matched = after = _similarity(problem, lattice)
    if method in GUARANTEED:
        inside = problem.fixed.coverage(world_points(lattice.grid, problem.device).view(-1, 3))
        weights = 1 + MASK_WEIGHT * inside.cpu().numpy().reshape(lattice.grid.shape)
        lattice = certificate.hold(lattice, weights, problem.budget, voxel_mm, problem.device)
    if lattice is not fit.lattice:
        after = _similarity(problem, lattice)
    strain, squeeze = certificate.peaks(lattice, device=problem.device)
    rounding = certificate.rounding_strain(lattice, voxel_mm) if strain else 0.0
    deformation = Deformation(lattice.oriented(grid.direction))
    det, box = boxed_determinant(deformation, grid, problem.device)
    failed = not matched >= MIN_SIMILARITY
    figures = {
        "status": "failed" if failed else "ok",
        "reason": (
            f"the images still differ after the fit (similarity {matched:.2f}, where "
            f"{MIN_SIMILARITY} is needed); check that they show the same patient's lungs"
        )
        if failed
        else "",
        "budget_limited": lattice is not fit.lattice,
        "fold_free": squeeze + rounding < 1,
        "proven_bound": strain + rounding,
        "max_strain": strain,
        "network_bounds": fit.bounds,
        **volume_change(det, problem.fixed.region.array[box]),
        "similarity_before": similarity(problem.fixed, problem.moving, lambda points: points),
        "similarity_after": after,
    }
    return deformation, fit.losses, figures


def _similarity(problem: Problem, lattice: Volume) -> float:
    field = Sampler(as_tensor(lattice.array, problem.device).movedim(-1, 0), lattice.grid)
    return similarity(problem.fixed, problem.moving, lambda points: points + field(points))
