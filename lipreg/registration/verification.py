"""Hold a fitted field to its limits, and prove what then holds."""

from typing import NamedTuple

import numpy as np

from lipreg.fields.certificate import Tissue, prove, rounding_strain
from lipreg.fields.deformation import Deformation
from lipreg.fields.filters import resize, resize_volume
from lipreg.fields.repair import ROUNDINGS, hold
from lipreg.fields.rigid import overall_turn, turned
from lipreg.fields.sampling import CPU, as_tensor, world_points
from lipreg.fields.slip import Joined, join, slip_layer, spread
from lipreg.geometry import Volume, mapped
from lipreg.nn import full_precision
from lipreg.registration.problem import Fit, Problem

# A field is fitted inside its mask, so the budget is taken from outside it first.
MASK_WEIGHT = 30.0
TURN_STEP = 23  # so few of the nodes give the turn, and a prime falls in no rows


class Verified(NamedTuple):
    deformation: Deformation
    in_frame: Deformation  # the same, to the moving scan where the fit sees it
    tissue: Tissue | None
    budget_limited: bool
    fold_free: bool
    max_strain: float
    proven_bound: float
    max_slip_mm: float


class _Held(NamedTuple):
    lattice: Volume
    limited: bool
    tissue: Tissue | None = None
    max_slip_mm: float = 0.0


def verify(problem: Problem, fit: Fit, *, guaranteed: bool) -> Verified:
    """A method that is not `guaranteed` keeps its field as it was fitted."""
    pose = _combined(problem.pose, fit.pose)
    posing = 0.0
    if pose is not None:
        voxels = problem.fixed.voxels
        shifts = mapped(pose, voxels.corners()) - voxels.corners()
        posing = rounding_strain(Volume(shifts, voxels), _voxel_mm(problem))
    held = _Held(fit.lattice, False)
    if guaranteed:
        held = (
            _held_body(problem, fit, posing)
            if problem.is_whole
            else _held_in_mask(problem, fit.lattice, posing)
        )
    rounding = rounding_strain(held.lattice, _voxel_mm(problem)) + posing
    strain, fold_free = prove(
        held.lattice, tissue=held.tissue, rounding=rounding, device=problem.device
    )
    lattice = held.lattice.oriented(problem.fixed.source.grid.direction)
    fields = Deformation(lattice, pose), Deformation(lattice, fit.pose)
    bound = strain + rounding if strain else 0.0
    return Verified(*fields, held.tissue, held.limited, fold_free, strain, bound, held.max_slip_mm)


def _combined(second: np.ndarray | None, first: np.ndarray | None) -> np.ndarray | None:
    if second is None or first is None:
        return first if second is None else second
    return None if np.allclose(both := second @ first, np.eye(4), atol=1e-9) else both


def _held_in_mask(problem: Problem, fitted: Volume, posing: float) -> _Held:
    inside = problem.fixed.coverage(world_points(fitted.grid, problem.device).view(-1, 3))
    weights = 1 + MASK_WEIGHT * inside.cpu().numpy().reshape(fitted.grid.shape)
    lattice = hold(fitted, weights, problem.budget, _voxel_mm(problem), problem.device, posing)
    return _Held(lattice, lattice is not fitted)


@full_precision(CPU)
def _held_body(problem: Problem, fit: Fit, posing: float) -> _Held:
    """Each layer is held by itself, without the patient's turn. Then the two are joined."""
    body, (grid, fine), wall = problem.bodies[0], problem.body_lattices(), fit.wall
    inside, lungs = (
        resize(part[None], body.grid, grid)[0].cpu().numpy() > 0.5
        for part in (body.inside, body.lungs)
    )
    organs = resize_volume(wall.depth, grid).numpy() > 0 if wall else lungs
    points = grid.to_world(np.argwhere(inside > organs if wall else inside)[::TURN_STEP])
    turn = overall_turn(wall.field if wall else fit.lattice, points)

    def held(fitted: Volume, mask: np.ndarray) -> Volume:
        upright, weights = turned(fitted, turn.T), 1 + MASK_WEIGHT * mask
        # Turned back, the values may be far larger, and so may their rounding.
        budget = problem.budget - ROUNDINGS * rounding_strain(fitted, _voxel_mm(problem))
        lattice = hold(upright, weights, budget, _voxel_mm(problem), problem.device, posing)
        return fitted if lattice is upright else turned(lattice, turn)

    if not (wall and wall.sliding):
        smooth = (
            spread(fit.lattice, wall.field, wall.depth, problem.budget) if wall else fit.lattice
        )
        lattice = held(smooth, lungs)
        return _Held(lattice, lattice is not smooth, Tissue(turn, None))
    inner, outer = held(fit.lattice, organs), held(wall.field, inside > organs)
    joined = join(inner, outer, wall.depth, fine, _voxel_mm(problem), posing)
    limit = problem.budget - posing - rounding_strain(joined.lattice, _voxel_mm(problem))
    tissue = Tissue(turn, slip_layer(joined, turn, limit))
    limited = inner is not fit.lattice or outer is not wall.field
    return _Held(joined.lattice, limited, tissue, _largest_slip(problem, joined))


def _largest_slip(problem: Problem, joined: Joined) -> float:
    """Where the moving scan does not reach, both fields are only guesses."""
    grid = joined.lattice.grid
    nodes = np.unravel_index(joined.sliding, grid.shape)
    ends = grid.to_world(np.transpose(nodes)) + joined.lattice.array[nodes]
    seen = problem.moving.sees(as_tensor(ends, problem.device)).cpu().numpy()
    return float(joined.slip_mm.max(initial=0, where=seen))


def _voxel_mm(problem: Problem) -> float:
    return float(problem.fixed.source.grid.spacing.min())
