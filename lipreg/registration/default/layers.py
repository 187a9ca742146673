"""The two layers of a body: the organs inside the rib cage, and the wall that they slide along."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.filters import blur, coarsened, resize
from lipreg.fields.sampling import Sampler, as_tensor, world_points
from lipreg.geometry import Grid
from lipreg.registration.body import Body
from lipreg.registration.default.comparisons import Layer, in_lungs
from lipreg.registration.default.refinement import Field, Level, refine
from lipreg.registration.problem import Problem

# A blur of less than this share of a voxel shows the voxels, and not the anatomy.
LEAST_BLUR_VOXELS = 0.4
# Contrast well below these parts of the range from air to blood is noise. Vessels are faint.
CAGE_FLOOR, TISSUE_FLOOR = 0.04, 0.1
# The lungs keep the field that their vessels gave them, and hand over to the organs in this blur.
HANDOVER_MM, LUNG_ANCHOR = 4.0, 0.03
# The wall is searched for along the body's axis, in these steps and this far from the organs' shift.
SEARCH_STEP_MM, SEARCH_MM = 3.0, 60.0
POINTS = 4000
SEARCH_BONE_HU = 100.0


class LayerLevels(NamedTuple):
    networks: int  # how many of the stages run
    cage: list[Level]  # lungs and organs together
    organs: list[Level]  # heart and belly, once the lungs are fitted
    wall_start: list[Level]  # run from each start
    wall: list[Level]


class Refiner:
    """Runs levels of the refinement, and keeps their losses."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.losses: list[list[float]] = []

    def lungs(self, field: Field, levels: list[Level]) -> Field:
        for level in levels:
            start = field.on(coarsened(self.problem.lattice(), level.spacing_mm))
            level = self._for_voxels(level)
            field, losses = refine(in_lungs(self.problem, level), start, level)
            self.losses.append(losses)
        return field

    def layer(
        self, layer: Layer, field: Field, levels: list[Level], *, held: Tensor | None = None
    ) -> Field:
        body = self.problem.bodies[0].grid
        for level in levels:
            start = field.on(coarsened(body, level.spacing_mm))
            level = self._for_voxels(level)
            anchor = (
                None
                if held is None
                else LUNG_ANCHOR * blur(held, body, level.spacing_mm / 3, start.grid)
            )
            field, losses = refine(layer.compare(start, level), start, level, anchor)
            self.losses.append(losses)
        return field

    def _for_voxels(self, level: Level) -> Level:
        """Coarse voxels hold less detail, and fewer facts to set against bending."""
        blur_mm = max(level.blur_mm, round(LEAST_BLUR_VOXELS * self.problem.voxel_mm, 1))
        return level._replace(
            blur_mm=blur_mm, rigidity=level.rigidity * (blur_mm / level.blur_mm) ** 2
        )


def fit_organs(
    refiner: Refiner,
    cage: Tensor,
    start: Field,
    levels: LayerLevels,
    lung_levels: list[Level],
    lattice: Grid,
) -> Field:
    """All of the `cage` from coarse to fine, then the lungs by their vessels, then the rest."""
    problem, organ_levels = refiner.problem, levels.organs
    body = problem.bodies[0]
    field = refiner.layer(Layer(problem, cage, CAGE_FLOOR), start, levels.cage)
    lungs = refiner.lungs(field, lung_levels)
    near_lungs = (3 * blur(body.lungs, body.grid, HANDOVER_MM, body.grid)).clamp_(max=1)
    field = _mixed(
        field, lungs, near_lungs, body.grid, coarsened(body.grid, organ_levels[0].spacing_mm)
    )
    rest = Layer(problem, cage * (1 - near_lungs), TISSUE_FLOOR)
    field = refiner.layer(rest, field, organ_levels, held=body.lungs)
    return _mixed(field, lungs, near_lungs, body.grid, lattice)


def fit_wall(refiner: Refiner, wall: Tensor, organs: Field, levels: LayerLevels) -> Field:
    """From the better of two starts: with the organs, or where the bones match along the axis."""
    layer, coarse = Layer(refiner.problem, wall, TISSUE_FLOOR), levels.wall_start
    organs = _affine_part(refiner.problem.bodies[0], organs, coarse[0].spacing_mm)
    tried = []
    for start in (_held_back(refiner.problem, wall, organs), organs):
        trial = Refiner(refiner.problem)
        tried.append((trial.layer(layer, start, coarse), trial.losses))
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
