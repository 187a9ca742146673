"""The default method: small Lipschitz networks find the motion, and Gauss-Newton sharpens it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lipreg.fields.filters import coarsened, resize
from lipreg.fields.sampling import Sampler, world_points
from lipreg.geometry import Grid, Volume
from lipreg.nn import LipschitzNetwork, lipschitz_bound, train
from lipreg.registration.default.refinement import Level, refine
from lipreg.registration.designs import SHORT_RUN_BETAS, Network, displacement_network
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import UNIT_MM, Fit, Problem, in_chunks
from lipreg.registration.scan import WITH_PLEURA
from lipreg.registration.similarity import draw_batches, mismatch

# Below 1, so that x + u(x) is invertible whatever the weights.
STAGE_BOUND = 0.8
WIDTH = 64  # twice as many units gain nothing
# A stage's frequency times the voxel size, past which it would fit aliasing.
FREQUENCY_LIMIT_MM = 70.0
# Adam's peak rate. Biases learn BIAS_RATE / frequency times as fast, to move all sines alike.
LEARNING_RATE, BIAS_RATE = 0.02, 15.0
# A stage's lowest frequency is its highest over this. What is lower, earlier stages have fitted.
BANDWIDTH = 6
HIDDEN_FREQUENCY = 1.25  # a later sine bends its input, but adds no detail of its own
# Points are drawn by the contrast at them, kept in this range so that no part is left out.
LEAST_DRAW, MOST_DRAW = 0.05, 0.6
# A blur of less than this share of a voxel shows the voxels, and not the anatomy.
LEAST_BLUR_VOXELS = 0.4
# The pleura seems to move as the lung gets denser, so in the end the vessels alone decide.
RIM = 0.01
NODES_MM = 8.0  # between the points that the networks move

Quality = Literal["fast", "default", "best"]


class Stage(NamedTuple):
    blur_mm: float
    frequency: float  # the highest, in radians per UNIT_MM
    steps: int
    points: int


SCHEDULES: dict[Quality, tuple[list[Stage], list[Level]]] = {
    "fast": (
        [Stage(8, 4, 70, 512), Stage(5, 8, 80, 512), Stage(3, 14, 80, 512)],
        [Level(2, 12, 4, 60), Level(1, 9, 2, 40)],
    ),
    "default": (
        [Stage(8, 4, 80, 512), Stage(5, 8, 120, 1024), Stage(3, 14, 150, 1024)],
        [Level(2, 12, 5, 40), Level(1, 8, 3, 20), Level(1, 5, 2, 8, RIM)],
    ),
    "best": (
        [
            Stage(8, 4, 80, 1024),
            Stage(5, 8, 150, 1024),
            Stage(3, 14, 150, 2048),
            Stage(2, 22, 200, 2048),
        ],
        [Level(2, 12, 5, 40), Level(1, 8, 6, 10), Level(1, 4, 2, 4, RIM)],
    ),
}


def fit_stages(problem: Problem, *, quality: Quality = "default", network: Network = "ffn") -> Fit:
    (stages, levels), lattice = SCHEDULES[quality], problem.lattice()
    fixed, moving = problem.fixed, problem.moving
    grid = coarsened(lattice, NODES_MM)
    nodes = world_points(grid, problem.device).view(-1, 3)
    if problem.start is None:
        scale, shift = prealign(fixed, moving, problem.generator)
        mapped = nodes * scale + shift
    else:
        # A neighbouring phase gives the coarse motion, so the last network is enough.
        mapped, stages = nodes + problem.start.on(grid, problem.device).flatten(1).T, stages[-1:]
    losses, bounds = [], []
    for number, stage in enumerate(stages, 1):
        label = problem.label(f"stage {number}/{len(stages)}")
        mapped, stage_losses, bound = _add_stage(problem, mapped, grid, stage, network, label)
        losses.append(stage_losses)
        bounds.append(bound)
    field = (mapped - nodes).T.reshape(3, *grid.shape)
    for level in levels:
        source, grid = grid, coarsened(lattice, level.spacing_mm)
        level = _for_voxels(level, _voxel_mm(problem))
        field, level_losses = refine(fixed, moving, resize(field, source, grid), grid, level)
        losses.append(level_losses)
    vectors = resize(field, grid, lattice).movedim(0, -1).contiguous()
    return Fit(Volume(vectors.cpu().numpy(), lattice), losses, bounds)


def _for_voxels(level: Level, voxel_mm: float) -> Level:
    """Coarse voxels hold less detail, and fewer facts to set against bending."""
    blur_mm = max(level.blur_mm, round(LEAST_BLUR_VOXELS * voxel_mm, 1))
    return level._replace(blur_mm=blur_mm, rigidity=level.rigidity * (blur_mm / level.blur_mm) ** 2)


def _voxel_mm(problem: Problem) -> float:
    return max(scan.source.grid.voxel_volume for scan in (problem.fixed, problem.moving)) ** (1 / 3)


def _add_stage(
    problem: Problem, mapped: Tensor, grid: Grid, stage: Stage, kind: Network, label: str | None
) -> tuple[Tensor, list[float], float]:
    """Fit one stage after those that took the lattice's nodes to `mapped`, and move them on."""
    fixed, moving, generator = problem.fixed, problem.moving, problem.generator
    frequency = min(stage.frequency, FREQUENCY_LIMIT_MM / _voxel_mm(problem))
    pool = fixed.sample(stage.steps * stage.points // 2, generator, level=WITH_PLEURA)
    # Earlier stages are frozen, so the lattice stands in for them all.
    start = Sampler(mapped.T.reshape(3, *grid.shape), grid)(pool)
    centre = start.mean(0)
    wanted, lookup = fixed.features(stage.blur_mm)(pool), moving.features(stage.blur_mm)
    # Points are drawn where either image has structure, as flat tissue gives no gradient.
    structure = (wanted.abs() + lookup(start).abs())[:, 0]
    weights = (structure + LEAST_DRAW).clamp(max=MOST_DRAW) * moving.sees(start)
    table = torch.cat([(start - centre) / UNIT_MM, start, wanted], 1)
    network = _identity_network(kind, frequency, generator).to(problem.device)

    def loss(batch: Tensor) -> Tensor:
        inputs, points, values = table.index_select(0, batch).split_with_sizes((3, 3, 1), 1)
        return mismatch(lookup(torch.add(points, network(inputs), alpha=UNIT_MM)) - values)

    losses = train(
        network,
        loss,
        steps=stage.steps,
        learning_rate=LEARNING_RATE,
        bias_rate=BIAS_RATE / frequency,
        betas=SHORT_RUN_BETAS,
        batches=draw_batches(weights, stage.steps, stage.points, generator),
        progress=label,
    )
    moved = mapped + UNIT_MM * in_chunks(network, (mapped - centre) / UNIT_MM)
    return moved, losses, lipschitz_bound(network)


def _identity_network(
    kind: Network, frequency: float, generator: torch.Generator
) -> LipschitzNetwork:
    network = displacement_network(
        kind,
        frequency / BANDWIDTH,
        frequency,
        WIDTH,
        generator,
        budget=STAGE_BOUND,
        width=WIDTH,
        depth=2 if kind == "ffn" else 3,
        layer="projected",
        hidden_frequency=HIDDEN_FREQUENCY,
    )
    torch.nn.init.zeros_(network[-1].get_parameter("weight"))
    return network
