"""A chain of small Lipschitz networks, which finds the lungs' motion from a rough start."""

from typing import NamedTuple

import torch
from torch import Tensor

from lipreg.fields.sampling import Sampler, world_points
from lipreg.geometry import Grid
from lipreg.nn import LipschitzNetwork, lipschitz_bound, train
from lipreg.registration.default.refinement import Field
from lipreg.registration.designs import SHORT_RUN_BETAS, Network, displacement_network
from lipreg.registration.problem import UNIT_MM, Problem, in_chunks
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


class Stage(NamedTuple):
    blur_mm: float
    frequency: float  # the highest, in radians per UNIT_MM
    steps: int
    points: int


def fit_networks(
    problem: Problem, start: Field, stages: list[Stage], kind: Network
) -> tuple[Field, list[list[float]], list[float]]:
    """The field after all `stages`, the losses of each, and its network's exact bound."""
    grid = start.grid
    nodes = world_points(grid, problem.device).view(-1, 3)
    mapped, losses, bounds = nodes + start.vectors.flatten(1).T, [], []
    for number, stage in enumerate(stages, 1):
        label = problem.label(f"stage {number}/{len(stages)}")
        mapped, stage_losses, bound = _add_stage(problem, mapped, grid, stage, kind, label)
        losses.append(stage_losses)
        bounds.append(bound)
    return Field((mapped - nodes).T.reshape(3, *grid.shape), grid), losses, bounds


def _add_stage(
    problem: Problem, mapped: Tensor, grid: Grid, stage: Stage, kind: Network, label: str | None
) -> tuple[Tensor, list[float], float]:
    """Fit one stage after those that took the lattice's nodes to `mapped`, and move them on."""
    fixed, moving, generator = problem.fixed, problem.moving, problem.generator
    frequency = min(stage.frequency, FREQUENCY_LIMIT_MM / problem.voxel_mm)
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
