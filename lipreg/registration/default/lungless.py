"""A body in which no lungs lead: an abdomen, a pelvis or a neck, or an MR scan."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import both, in_parallel
from lipreg.fields.filters import blur, coarsened, resize, resize_volume
from lipreg.fields.sampling import world_points
from lipreg.geometry import Volume
from lipreg.registration.default.comparisons import Layer
from lipreg.registration.default.layers import TISSUE_FLOOR, fit_wall
from lipreg.registration.default.networks import Chains, Stage, fit_networks
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.default.wall import (
    BY_MOTION,
    Anatomical,
    anatomical_wall,
    corrected_wall,
    deeper_than,
    without_seam,
)
from lipreg.registration.designs import Network
from lipreg.registration.problem import Fit, Problem, Wall
from lipreg.registration.similarity import point_costs

SHADED_FLOOR = 0.15  # in a cone beam, fainter contrast is streaks
BATCH = 4  # chains; so many fill the time that a step spends in Python
CLEARANCE_MM = 1.0  # the wall keeps so far from the organs, whose edges would lead it
# Chains are compared at points this far apart, at this blur, and over this window.
CHOICE_STEP_MM, CHOICE_BLUR_MM, CHOICE_WINDOW_MM = 4.0, 3.0, 12.0
# What a chain pays for leaving the start, and the difference in cost that hardly matters.
COST_PER_MM, COST_NOISE = 0.001, 0.015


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
    """Gas and filling differ from day to day and mislead some chains, so the images choose."""
    chains = _fit_chains(problem, start, levels, network)
    tried = in_parallel(
        lambda field: Refiner(problem).lungs(field, levels.whole[:1]), (start, *chains.fields)
    )
    refiner = Refiner(problem)
    whole = refiner.lungs(_fused(problem, tried), levels.whole)
    organs, wall = _in_layers(refiner, whole, levels, sliding)
    return Fit(organs, chains.losses + refiner.losses, chains.bounds, wall, tissues=refiner.tissues)


def _fit_chains(problem: Problem, start: Field, levels: LunglessLevels, network: Network) -> Chains:
    """In batches that train side by side. A GPU takes them in turn, as it records their steps."""
    size = min(levels.chains, BATCH)

    def batch(seed: int) -> Chains:
        own = replace(problem, generator=torch.Generator().manual_seed(seed))
        return fit_networks(own, start, levels.networks, network, size)

    seeds = torch.randint(2**62, (levels.chains // size,), generator=problem.generator).tolist()
    batches = in_parallel(batch, seeds) if problem.device.type == "cpu" else map(batch, seeds)
    fields, losses, bounds = zip(*batches, strict=True)
    return Chains(
        list(chain(*fields)),
        [np.mean(stage, 0).tolist() for stage in zip(*losses, strict=True)],
        np.max(bounds, 0).tolist(),
    )


def _fused(problem: Problem, fields: list[Field]) -> Field:
    """In each place, mostly the field that does best there. The first is the plainest."""
    fixed, moving = problem.fixed, problem.moving
    grid, nodes = coarsened(fixed.grid, CHOICE_STEP_MM), fields[0].grid
    points = world_points(grid, problem.device).view(-1, 3)
    wanted, coverage = fixed.features(CHOICE_BLUR_MM)(points)[:, 0], fixed.coverage(points)
    plain, costs = fields[0].on(grid).vectors.flatten(1), []
    for field in fields:
        vectors = field.on(grid).vectors.flatten(1)
        mapped = points + vectors.T
        # Leaving the view explains nothing.
        found = moving.features(CHOICE_BLUR_MM)(mapped)[:, 0] * problem.compared(points, mapped)
        cost = (
            point_costs(wanted - found) * coverage
            + COST_PER_MM * (vectors - plain).square().sum(0).sqrt()
        )
        costs.append(blur(cost.view(grid.shape), grid, CHOICE_WINDOW_MM, grid))
    shares = resize((torch.stack(costs) / -COST_NOISE).softmax(0), grid, nodes)
    return Field((shares[:, None] * torch.stack([field.vectors for field in fields])).sum(0), nodes)


def _in_layers(
    refiner: Refiner, whole: Field, levels: LunglessLevels, sliding: bool
) -> tuple[Volume, Wall | None]:
    """The organs and the wall, which is found by its motion."""
    problem = refiner.problem
    body, lattice = problem.bodies[0], problem.body_lattices()[0]
    floor = SHADED_FLOOR if problem.is_shaded else TISSUE_FLOOR
    outer = Refiner(problem)

    def fitted(by: Refiner, mask: Tensor, field: Field, some: list[Level]) -> Field:
        return by.layer(Layer(problem, mask, floor), field, some) if mask.any() else field

    (first_organs, first_wall), *rounds = levels.rounds
    # The wall is found by differences in HU, which a cone beam's shading spoils.
    if problem.is_shaded or not (anatomy := anatomical_wall(body)):
        refiner.find_bone(None)
        return fitted(refiner, body.with_skin, whole, levels.alone).on(lattice).volume(), None
    along = partial(Field.affine, problem.start.matrix, device=problem.device)
    wall, organs = both(
        partial(fit_wall, outer, anatomy.cage, along, levels.wall_start, first_wall),
        partial(fitted, refiner, anatomy.cage, whole, first_organs),
    )
    refiner.tissues = outer.tissues
    for organ_levels, wall_levels in rounds:
        depth = corrected_wall(problem, anatomy, organs, wall, BY_MOTION)
        mm = resize_volume(depth, body.grid, problem.device)
        anatomy = Anatomical(deeper_than(mm, 0), anatomy.bone)
        beyond = body.with_skin * deeper_than(-mm, CLEARANCE_MM)
        organs, wall = both(
            partial(fitted, refiner, anatomy.cage, organs, organ_levels),
            partial(fitted, outer, beyond, wall, wall_levels),
        )
    refiner.losses += outer.losses
    organs, wall = without_seam(organs.on(lattice), wall.on(lattice), depth)
    return organs.volume(), Wall(wall.volume(), depth, sliding)
