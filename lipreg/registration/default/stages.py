"""The default method: Lipschitz networks find the motion, and Gauss-Newton steps sharpen it."""

from typing import Literal, NamedTuple

from lipreg.fields.filters import coarsened
from lipreg.fields.sampling import world_points
from lipreg.geometry import Grid
from lipreg.registration.default.layers import LayerLevels, fit_layers
from lipreg.registration.default.networks import Stage, fit_networks
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.refiner import Refiner
from lipreg.registration.designs import Network
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import Fit, Problem

# The pleura seems to move as the lung gets denser, so in the end the vessels alone decide.
RIM = 0.01
NODES_MM = 8.0  # between the points that the networks move

Quality = Literal["fast", "default", "best"]


class Schedule(NamedTuple):
    stages: list[Stage]
    levels: list[Level]


def _levels(*rows: tuple[float, float, int, float, float]) -> list[Level]:
    """From each one's blur, spacing, steps, mm³ a point, and rigidity."""
    return [Level(*row[:4], rigidity=row[4]) for row in rows]


# For a fit inside the masks.
SCHEDULES: dict[Quality, Schedule] = {
    "fast": Schedule(
        [Stage(8, 4, 70, 512), Stage(5, 8, 80, 512), Stage(3, 14, 80, 512)],
        [Level(2, 12, 4, 60), Level(1, 9, 2, 40)],
    ),
    "default": Schedule(
        [Stage(8, 4, 80, 512), Stage(5, 8, 120, 1024), Stage(3, 14, 150, 1024)],
        [Level(2, 12, 5, 40), Level(1, 8, 3, 20), Level(1, 5, 2, 8, RIM)],
    ),
    "best": Schedule(
        [
            Stage(8, 4, 80, 1024),
            Stage(5, 8, 150, 1024),
            Stage(3, 14, 150, 2048),
            Stage(2, 22, 200, 2048),
        ],
        [Level(2, 12, 5, 40), Level(1, 8, 6, 10), Level(1, 4, 2, 4, RIM)],
    ),
}
# In a whole body, the levels of the cage take the place of the later networks.
# The wall holds the bones, so it is stiffer.
LAYER_LEVELS: dict[Quality, LayerLevels] = {
    "fast": LayerLevels(
        networks=1,
        cage=_levels((6, 28, 3, 900, 4), *[(4, 20, 3, 400, 4)] * 2, (3, 14, 3, 150, 2)),
        wall_start=_levels((12, 50, 3, 7000, 20), (6, 30, 3, 1500, 8)),
        wall=_levels((3, 18, 4, 250, 4)),
        organs=_levels((3, 14, 3, 100, 1)),
    ),
    "default": LayerLevels(
        networks=1,
        cage=_levels(
            (6, 28, 3, 900, 4),
            *[(4, 20, 3, 300, 4)] * 4,
            *[(3, 16, 3, 150, 3)] * 2,
            (2, 12, 3, 80, 1.5),
        ),
        wall_start=_levels((12, 50, 3, 7000, 20), (6, 30, 3, 1500, 8)),
        wall=_levels((3, 20, 3, 250, 6), (1.5, 14, 3, 80, 5)),
        organs=_levels((3, 14, 3, 100, 1), (1.5, 10, 3, 50, 1)),
    ),
    "best": LayerLevels(
        networks=3,
        cage=_levels(
            (6, 28, 3, 900, 4),
            *[(4, 20, 3, 250, 4)] * 3,
            *[(3, 16, 3, 100, 3)] * 3,
            *[(2, 12, 3, 40, 1.5)] * 2,
        ),
        wall_start=_levels((12, 50, 4, 7000, 20), (8, 36, 4, 2000, 10), (5, 26, 4, 500, 6)),
        wall=_levels((3, 18, 3, 100, 4), (2, 12, 3, 40, 3), (1.5, 12, 3, 40, 3)),
        organs=_levels((3, 14, 3, 100, 1), (2, 12, 3, 40, 1), (1.5, 10, 3, 30, 1)),
    ),
}


def fit_stages(
    problem: Problem,
    *,
    quality: Quality = "default",
    network: Network = "ffn",
    sliding: bool = True,
) -> Fit:
    (stages, levels), refiner = SCHEDULES[quality], Refiner(problem)
    if problem.is_whole:
        layers = LAYER_LEVELS[quality]
        stages, lattice = stages[: layers.networks], problem.body_lattices()[0]
    else:
        lattice = problem.lattice()
    # A neighbouring phase gives the coarse motion, so the last network is enough.
    stages = stages[-1:] if problem.start else stages
    field, losses, bounds = fit_networks(
        problem, _start(problem, coarsened(lattice, NODES_MM)), stages, network
    )
    if not problem.is_whole:
        fitted = refiner.lungs(field, levels).on(lattice).volume()
        return Fit(fitted, losses + refiner.losses, bounds)
    organs, wall = fit_layers(refiner, field, layers, levels, sliding=sliding)
    return Fit(organs, losses + refiner.losses, bounds, wall)


def _start(problem: Problem, grid: Grid) -> Field:
    if problem.start:
        return Field(problem.start.on(grid, problem.device), grid)
    scale, shift = prealign(problem.fixed, problem.moving, problem.generator)
    nodes = world_points(grid, problem.device)
    return Field((nodes * scale + shift - nodes).movedim(-1, 0), grid)
