"""Chains of small Lipschitz networks, which find the motion from a rough start."""

from typing import NamedTuple

import torch
from torch import Tensor

from lipreg.fields.sampling import Sampler, world_points
from lipreg.geometry import Grid
from lipreg.nn import LipschitzNetwork, lipschitz_bound, train
from lipreg.nn.networks import stacked
from lipreg.nn.training import SHORT_RUN_BETAS
from lipreg.registration.default.refinement import Field
from lipreg.registration.designs import Network, displacement_network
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


class Chains(NamedTuple):
    fields: list[Field]
    losses: list[list[float]]  # of each stage, averaged over the chains
    bounds: list[float]  # of each stage, exact and for every chain


def fit_networks(
    problem: Problem, start: Field, stages: list[Stage], kind: Network, count: int = 1
) -> Chains:
    """`count` chains of all `stages`. They differ by chance, and train as one batch."""
    grid = start.grid
    nodes = world_points(grid, problem.device).view(-1, 3)
    mapped, losses, bounds = (nodes + start.vectors.flatten(1).T).expand(count, -1, -1), [], []
    for number, stage in enumerate(stages, 1):
        label = problem.label(f"stage {number}/{len(stages)}")
        mapped, stage_losses, bound = _add_stage(problem, mapped, grid, stage, kind, label)
        losses.append(stage_losses)
        bounds.append(bound)
    fields = [Field((ends - nodes).T.reshape(3, *grid.shape), grid) for ends in mapped]
    return Chains(fields, losses, bounds)


def _add_stage(
    problem: Problem, mapped: Tensor, grid: Grid, stage: Stage, kind: Network, label: str | None
) -> tuple[Tensor, list[float], float]:
    """Fit a stage after those that took the nodes to (chains, N, 3) `mapped`, and move them on."""
    fixed, moving, generator, count = problem.fixed, problem.moving, problem.generator, len(mapped)
    frequency = min(stage.frequency, FREQUENCY_LIMIT_MM / problem.voxel_mm)
    pool = fixed.sample(stage.steps * stage.points // 2, generator, level=WITH_PLEURA)
    # Earlier stages are frozen, so the lattice stands in for them all.
    start = torch.cat([Sampler(ends.T.reshape(3, *grid.shape), grid)(pool) for ends in mapped])
    centre = start.mean(0)
    wanted = fixed.features(stage.blur_mm)(pool).repeat(count, 1)
    lookup = moving.features(stage.blur_mm)
    # Points are drawn where either image has structure, as flat tissue gives no gradient.
    structure = (wanted.abs() + lookup(start).abs())[:, 0]
    weights = (structure + LEAST_DRAW).clamp(max=MOST_DRAW) * moving.sees(start)
    table = torch.cat([(start - centre) / UNIT_MM, start, wanted], 1)
    network = stacked([_identity_network(kind, frequency, generator) for _ in range(count)])
    network.to(problem.device)
    batches = [
        draw_batches(part, stage.steps, stage.points, generator) + chain * len(pool)
        for chain, part in enumerate(weights.view(count, -1))
    ]

    def loss(batch: Tensor) -> Tensor:
        inputs, points, values = table.index_select(0, batch).split_with_sizes((3, 3, 1), 1)
        shifts = network(inputs.view(count, -1, 3)).view(-1, 3)
        return mismatch(lookup(torch.add(points, shifts, alpha=UNIT_MM)) - values)

    losses = train(
        network,
        loss,
        steps=stage.steps,
        learning_rate=LEARNING_RATE,
        bias_rate=BIAS_RATE / frequency,
        betas=SHORT_RUN_BETAS,
        batches=torch.cat(batches, 1),
        progress=label,
    )
    return (
        mapped + UNIT_MM * in_chunks(network, (mapped - centre) / UNIT_MM),
        losses,
        lipschitz_bound(network),
    )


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
