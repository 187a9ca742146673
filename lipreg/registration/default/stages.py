"""The default method: Lipschitz networks find the motion, and Gauss-Newton steps sharpen it."""

from typing import Literal, NamedTuple

from lipreg.fields.filters import coarsened
from lipreg.fields.sampling import world_points
from lipreg.geometry import Grid
from lipreg.registration.default.layers import LayerLevels, Refiner, fit_organs, fit_wall
from lipreg.registration.default.networks import Stage, fit_networks
from lipreg.registration.default.refinement import Field, Level
from lipreg.registration.default.wall import anatomical_wall, corrected_wall
from lipreg.registration.designs import Network
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import Fit, Problem, Wall

# The pleura seems to move as the lung gets denser, so in the end the vessels alone decide.
RIM = 0.01
NODES_MM = 8.0  # between the points that the networks move

Quality = Literal["fast", "default", "best"]


class Schedule(NamedTuple):
    stages: list[Stage]
    levels: list[Level]


def _levels(*rows: tuple[float, float, int, float]) -> list[Level]:
    """From blur, spacing, steps and rigidity. A point is compared in about each blur's volume."""
    return [
        Level(blur, mm, steps, max(4 * blur**3, 40), 1, rigidity)
        for blur, mm, steps, rigidity in rows
    ]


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
# In a whole body, the levels of the cage take the place of the later networks and the first level.
LAYER_LEVELS: dict[Quality, LayerLevels] = {
    "fast": LayerLevels(
        networks=1,
        cage=_levels((6, 28, 3, 4), (4, 20, 3, 4), (3, 16, 3, 3), (2, 12, 3, 1)),
        organs=_levels((2, 12, 3, 1)),
        wall_start=_levels((12, 50, 3, 20), (6, 30, 3, 8)),
        wall=_levels((3, 18, 3, 4), (2, 14, 2, 3)),
    ),
    "default": LayerLevels(
        networks=1,
        cage=_levels(
            (6, 28, 3, 4),
            (4, 20, 3, 4),
            (4, 20, 3, 4),
            (3, 16, 3, 3),
            (3, 16, 3, 3),
            (2, 12, 3, 2),
            (2, 12, 3, 1),
        ),
        organs=_levels((2, 12, 3, 1), (1.5, 10, 3, 1)),
        wall_start=_levels((12, 50, 3, 20), (8, 36, 3, 10), (5, 26, 3, 6)),
        wall=_levels((3, 18, 3, 4), (2, 12, 3, 3), (1.5, 12, 2, 3)),
    ),
    "best": LayerLevels(
        networks=3,
        cage=_levels(
            (6, 28, 3, 4), *[(4, 20, 3, 4)] * 3, *[(3, 16, 3, 3)] * 3, (2, 12, 3, 2), (2, 12, 3, 1)
        ),
        organs=_levels((2, 12, 3, 1), (1.5, 10, 3, 1), (1.5, 8, 3, 1)),
        wall_start=_levels((12, 50, 4, 20), (8, 36, 4, 10), (5, 26, 4, 6)),
        wall=_levels((3, 18, 3, 4), (2, 12, 3, 3), (1.5, 12, 3, 3), (1.5, 10, 3, 3)),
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
        stages, levels, lattice = stages[: layers.networks], levels[1:], problem.body_lattices()[0]
    else:
        lattice = problem.lattice()
    # A neighbouring phase gives the coarse motion, so the last network is enough.
    stages = stages[-1:] if problem.start else stages
    field, losses, bounds = fit_networks(
        problem, _start(problem, coarsened(lattice, NODES_MM)), stages, network
    )
    if not problem.is_whole:
        return Fit(
            refiner.lungs(field, levels).on(lattice).volume(), losses + refiner.losses, bounds
        )

    body = problem.bodies[0]
    anatomy = anatomical_wall(body) if sliding else None
    organs = fit_organs(
        refiner, anatomy.cage if anatomy else body.with_skin, field, layers, levels, lattice
    )
    wall = None
    if anatomy:
        outer = fit_wall(refiner, body.with_skin * (1 - anatomy.cage), organs, layers)
        depth = corrected_wall(problem, anatomy, organs, outer)
        wall = Wall(outer.on(lattice).volume(), depth)
    return Fit(organs.volume(), losses + refiner.losses, bounds, wall)


def _start(problem: Problem, grid: Grid) -> Field:
    if problem.start:
        return Field(problem.start.on(grid, problem.device), grid)
    scale, shift = prealign(problem.fixed, problem.moving, problem.generator)
    nodes = world_points(grid, problem.device)
    return Field((nodes * scale + shift - nodes).movedim(-1, 0), grid)
