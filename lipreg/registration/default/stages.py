"""The default method: Lipschitz networks find the motion, and Gauss-Newton steps sharpen it."""

from dataclasses import replace
from functools import reduce

import numpy as np
import torch

from lipreg.budget.tissues import LESION
from lipreg.cores import both
from lipreg.fields.filters import coarsened
from lipreg.fields.sampling import Sampler
from lipreg.geometry import Grid, Volume
from lipreg.registration.default.layers import fit_inside, fit_layers
from lipreg.registration.default.lesions import pair_lesions
from lipreg.registration.default.lungless import fit_lungless
from lipreg.registration.default.networks import fit_networks
from lipreg.registration.default.refinement import Field
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.default.schedules import (
    BEST_FITS,
    LAYER_LEVELS,
    LUNGLESS_LEVELS,
    SCHEDULES,
    Effort,
    Quality,
)
from lipreg.registration.default.unmatched import without_unmatched
from lipreg.registration.designs import Network
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import Fit, Problem
from lipreg.registration.scan import WITH_PLEURA
from lipreg.registration.similarity import correlation

NODES_MM = 8.0  # between the points that the networks move
START_BLUR_MM, START_POINTS = 8.0, 4000  # by which two starts are compared


def fit_stages(
    problem: Problem,
    *,
    quality: Quality = "default",
    network: Network = "ffn",
    sliding: bool = True,
) -> Fit:
    if quality != "best":
        return _fit_once(problem, quality, network, sliding)
    return _mean([_fit_once(problem, "default", network, sliding) for _ in range(BEST_FITS)])


def _fit_once(problem: Problem, quality: Effort, network: Network, sliding: bool) -> Fit:
    if problem.is_lungless:
        start = _start(problem, problem.field_lattice())
        return fit_lungless(problem, start, LUNGLESS_LEVELS[quality], network, sliding=sliding)
    (stages, coarse, levels), layers = SCHEDULES[quality], LAYER_LEVELS[quality]
    lattice = problem.field_lattice()
    if problem.is_whole:
        stages = stages[: layers.networks]
    else:
        levels = coarse + levels
    # A neighbouring phase gives the coarse motion, so the last network is enough.
    stages = stages[-1:] if problem.neighbour else stages
    refiner = Refiner(problem)
    chains, _ = both(
        lambda: fit_networks(problem, _start(problem, lattice), stages, network),
        lambda: refiner.look_ahead(levels),
    )
    inside = fit_inside(refiner, chains.fields[0], layers, levels)
    refiner, inside = without_unmatched(refiner, inside, layers, levels)
    if problem.is_whole:
        organs, wall = fit_layers(refiner, inside, layers, sliding=sliding)
    else:
        organs, wall = inside.lungs.on(lattice).volume(), None
    tissues, changed = refiner.tissues, None
    if tissues and (lesions := pair_lesions(problem, inside.lungs)):
        tissues, changed = tissues.marked(LESION, lesions.all_cells()), lesions.changed_cells()
    losses, unmatched = chains.losses + refiner.losses, refiner.problem.unmatched
    return Fit(organs, losses, chains.bounds, wall, None, unmatched, tissues, changed)


def _mean(fits: list[Fit]) -> Fit:
    """Of those that have a wall if the first has. What they found in the scans is the first's."""

    def mean(volumes: list[Volume]) -> Volume:
        grid = volumes[0].grid
        # A second fit without unmatched lung may have drawn its wall in another box.
        alike = [volume.array for volume in volumes if volume.grid.matches(grid)]
        return Volume(reduce(np.add, alike) / np.float32(len(alike)), grid)

    first = fits[0]
    fits = [fit for fit in fits if bool(fit.wall) == bool(first.wall)]
    wall, walls = first.wall, [fit.wall for fit in fits if fit.wall]
    if wall:
        field, depth = mean([w.field for w in walls]), mean([w.depth for w in walls])
        wall = replace(wall, field=field, depth=depth)
    return replace(first, lattice=mean([fit.lattice for fit in fits]), wall=wall)


def _start(problem: Problem, lattice: Grid) -> Field:
    """The search's start, or the one from the masks' shapes if the images agree better under it."""
    grid = coarsened(lattice, NODES_MM)
    if problem.neighbour:
        return Field(problem.neighbour.on(grid, problem.device), grid)
    fixed, moving, start = problem.fixed, problem.moving, problem.start
    searched = Field.affine(start.matrix, grid, problem.device)
    if not start.score or problem.is_lungless:
        return searched
    scale, shift = prealign(fixed, moving, problem.generator)
    matrix = np.diag([*scale.tolist(), 1])
    matrix[:3, 3] = shift.tolist()
    points = fixed.sample(START_POINTS, torch.Generator().manual_seed(0), level=WITH_PLEURA)

    def agreement(field: Field) -> float:
        mapped = points + Sampler(*field)(points)
        found = moving.features(START_BLUR_MM)(mapped) * moving.sees(mapped)[:, None]
        return float(correlation(fixed.features(START_BLUR_MM)(points), found))

    return max(Field.affine(matrix, grid, problem.device), searched, key=agreement)
