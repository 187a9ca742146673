"""A body in which no lungs lead: an abdomen, a pelvis or a neck, or an MR scan."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from lipreg.fields.deformation import Deformation
from lipreg.fields.filters import resize_volume
from lipreg.geometry import Volume
from lipreg.registration.body import SPACING_MM
from lipreg.registration.default.comparisons import Layer
from lipreg.registration.default.layers import TISSUE_FLOOR, fit_wall
from lipreg.registration.default.networks import Stage, fit_networks
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.default.wall import (
    BY_MOTION,
    Anatomical,
    anatomical_wall,
    corrected_wall,
    without_seam,
)
from lipreg.registration.designs import Network
from lipreg.registration.problem import Fit, Problem, Wall
from lipreg.registration.similarity import match

SHADED_FLOOR = 0.15  # in a cone beam, fainter contrast is streaks
CLEARANCE_MM = 1.0  # each layer stays so far from the wall, which is known no better


class LunglessLevels(NamedTuple):
    chains: int
    networks: list[Stage]
    whole: list[Level]  # the body as one
    alone: list[Level]  # its last levels, if it has no wall
    wall_start: list[Level]
    rounds: list[tuple[list[Level], list[Level]]]  # the organs' and the wall's, after each move


def fit_lungless(
    problem: Problem, start: Field, levels: LunglessLevels, network: Network, *, sliding: bool
) -> Fit:
    """Gas and filling differ from day to day and mislead some chains, so the images choose one."""
    chains = fit_networks(problem, start, levels.networks, network, levels.chains)
    tried = []
    for field in (start, *chains.fields):
        trial = Refiner(problem)
        tried.append((trial.lungs(field, levels.whole[:1]), trial))
    field, refiner = max(
        tried, key=lambda one: match(problem, Deformation(one[0].volume())).similarity()
    )
    organs, wall = _in_layers(refiner, refiner.lungs(field, levels.whole[1:]), levels, sliding)
    return Fit(organs, chains.losses + refiner.losses, chains.bounds, wall)


def _in_layers(
    refiner: Refiner, whole: Field, levels: LunglessLevels, sliding: bool
) -> tuple[Volume, Wall | None]:
    """The organs and the wall, which is found by its motion."""
    problem = refiner.problem
    body, lattice = problem.bodies[0], problem.body_lattices()[0]
    floor = SHADED_FLOOR if problem.is_shaded else TISSUE_FLOOR

    def fitted(mask: Tensor, field: Field, some: list[Level]) -> Field:
        return refiner.layer(Layer(problem, mask, floor), field, some) if mask.any() else field

    (first_organs, first_wall), *rounds = levels.rounds
    # The wall is found by differences in HU, which a cone beam's shading spoils.
    if problem.is_shaded or not (anatomy := anatomical_wall(body)):
        return fitted(body.with_skin, whole, levels.alone).on(lattice).volume(), None
    along = partial(Field.affine, problem.start.matrix, device=problem.device)
    wall = fit_wall(refiner, anatomy.cage, along, levels.wall_start, first_wall)
    organs = fitted(anatomy.cage, whole, first_organs)
    for organ_levels, wall_levels in rounds:
        depth = corrected_wall(problem, anatomy, organs, wall, BY_MOTION)
        mm = resize_volume(depth, body.grid, problem.device)
        anatomy = Anatomical(_beyond(mm, 0), anatomy.bone)
        organs = fitted(_beyond(mm, CLEARANCE_MM), organs, organ_levels)
        wall = fitted(body.with_skin * _beyond(-mm, CLEARANCE_MM), wall, wall_levels)
    inner, outer = without_seam(organs.on(lattice), wall.on(lattice), depth)
    return inner.volume(), Wall(outer.volume(), depth, sliding)


def _beyond(mm: Tensor, least_mm: float) -> Tensor:
    return torch.clamp((mm - least_mm) / SPACING_MM + 0.5, 0, 1)
