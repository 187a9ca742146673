"""The two layers of a body: the organs inside the rib cage, and the wall that they slide along."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.filters import blur, coarsened, resize
from lipreg.fields.sampling import Sampler, as_tensor, world_points
from lipreg.geometry import Grid, Volume
from lipreg.registration.body import SPACING_MM, Body
from lipreg.registration.default.comparisons import Layer
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.default.wall import anatomical_wall, corrected_wall, without_seam
from lipreg.registration.problem import Problem, Wall

# Contrast well below these parts of the range from air to blood is noise. Vessels are faint.
CAGE_FLOOR, TISSUE_FLOOR = 0.03, 0.07
# The lungs keep the field that their vessels gave them, and hand over to the organs in this blur.
HANDOVER_MM, HANDOVER_GAIN = 4.0, 3.0
# The organs' last levels stay this far inside the wall, which is known no better.
CLEARANCE_MM = 2.0
# The ribs are sought along the body's axis, in these steps and this far from the lungs' shift.
SEARCH_STEP_MM, SEARCH_MM, SEARCH_BONE_HU = 3.0, 60.0, 100.0
NODES_MM = 6.0  # of the field by which the wall is corrected
POINTS = 4000  # enough to fit an affine map, or to score a shift


class LayerLevels(NamedTuple):
    networks: int  # how many of the stages run
    cage: list[Level]  # lungs and organs together
    wall_start: list[Level]  # run from each start
    wall: list[Level]
    organs: list[Level]  # heart and belly, once the lungs and the wall are known


def fit_layers(
    refiner: Refiner, start: Field, levels: LayerLevels, lung_levels: list[Level], *, sliding: bool
) -> tuple[Volume, Wall | None]:
    """The field inside the rib cage, and the wall. With no wall, the field is the whole body's."""
    problem = refiner.problem
    body, lattice = problem.bodies[0], problem.body_lattices()[0]
    anatomy = anatomical_wall(body)
    cage = anatomy.cage if anatomy else body.with_skin
    organs = refiner.layer(Layer(problem, cage, CAGE_FLOOR), start, levels.cage)
    lungs = refiner.lungs(organs, lung_levels)
    sparse = coarsened(body.grid, NODES_MM)
    near_lungs = (HANDOVER_GAIN * blur(body.lungs, body.grid, HANDOVER_MM, body.grid)).clamp_(max=1)
    organs = _mixed(organs, lungs, near_lungs, body.grid, sparse)

    def finished(inside: Tensor) -> Field:
        rest = Layer(problem, inside * (1 - near_lungs), TISSUE_FLOOR)
        field = refiner.layer(rest, organs, levels.organs, held=body.lungs)
        return _mixed(field, lungs, near_lungs, body.grid, lattice)

    if not anatomy:
        return finished(cage).volume(), None
    wall = _fit_wall(refiner, body.with_skin * (1 - cage), lungs, levels)
    depth = corrected_wall(problem, anatomy, organs, wall)
    mm = resize(as_tensor(depth.array, problem.device)[None], depth.grid, body.grid)[0]
    inner = finished(((mm - CLEARANCE_MM) / SPACING_MM + 0.5).clamp_(0, 1))
    inner, outer = without_seam(inner, wall.on(lattice), depth)
    return inner.volume(), Wall(outer.volume(), depth, sliding)


def _fit_wall(refiner: Refiner, wall: Tensor, lungs: Field, levels: LayerLevels) -> Field:
    """From the better of two starts: with the lungs, or where the bones match along the axis."""
    problem = refiner.problem
    layer = Layer(problem, wall, TISSUE_FLOOR)
    along = _affine_part(problem.bodies[0], lungs, levels.wall_start[0].spacing_mm)
    tried = []
    for start in (_held_back(problem, wall, along), along):
        trial = Refiner(problem)
        tried.append((trial.layer(layer, start, levels.wall_start), trial.losses))
    field, losses = min(tried, key=lambda attempt: attempt[1][-1][-1])
    refiner.losses += losses
    return refiner.layer(layer, field, levels.wall)


def _mixed(field: Field, other: Field, share: Tensor, grid: Grid, onto: Grid) -> Field:
    weight = resize(share[None], grid, onto).clamp_(0, 1)
    return Field(field.on(onto).vectors.lerp_(other.on(onto).vectors, weight), onto)


def _affine_part(body: Body, field: Field, spacing_mm: float) -> Field:
    """The affine field nearest to `field` in the lungs. Far from them, the field itself is wild."""
    device, grid = field.vectors.device, coarsened(body.grid, spacing_mm)
    points = body.points(body.lungs > 0.5 * body.lungs.max(), POINTS)
    vectors, centre = Sampler(*field)(points), points.mean(0)
    offsets = points - centre
    slopes = torch.linalg.solve(
        offsets.T @ offsets + torch.eye(3, device=device), offsets.T @ vectors
    )
    affine = (world_points(grid, device) - centre) @ slopes + vectors.mean(0)
    return Field(affine.movedim(-1, 0).contiguous(), grid)


def _held_back(problem: Problem, wall: Tensor, organs: Field) -> Field:
    """The organs' motion across the body's axis, with one shift along it."""
    fixed, moving = problem.bodies
    points = fixed.points((wall > 0.5) & (fixed.hu > SEARCH_BONE_HU), POINTS)
    if not len(points):
        return organs
    axis = as_tensor(fixed.grid.direction[:, 0], problem.device)
    vectors = Sampler(*organs)(points)
    along = vectors @ axis
    shifts = along.median() + as_tensor(
        np.arange(-SEARCH_MM, SEARCH_MM + 1, SEARCH_STEP_MM), problem.device
    )
    mapped = (points + vectors + (shifts[:, None] - along)[..., None] * axis).view(-1, 3)
    found = moving.hu_at(mapped).view(len(shifts), -1)
    seen = problem.moving.sees(mapped).view_as(found)
    misses = ((found - fixed.hu_at(points)).abs() * seen).sum(1) / seen.sum(1)
    shift = shifts[misses.nan_to_num(torch.inf).argmin()]
    change = shift - torch.tensordot(axis, organs.vectors, 1)
    return Field(organs.vectors + axis[:, None, None, None] * change, organs.grid)
