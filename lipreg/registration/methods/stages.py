"""The default method: small Lipschitz networks, each a diffeomorphism, composed coarse to fine."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from lipreg.geometry import Grid, Volume
from lipreg.nn import LipschitzNetwork, lipschitz_bound, train
from lipreg.registration.filters import blur
from lipreg.registration.methods.designs import Network, displacement_network
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import UNIT_MM, Fit, Problem, in_chunks
from lipreg.registration.sampling import Sampler, world_points
from lipreg.registration.scan import FINE_BLUR_MM
from lipreg.registration.similarity import draw_batches, mismatch

# Below 1, so that x + u(x) is invertible whatever the weights. Nearer 1 fits more noise.
STAGE_BOUND = 0.8
WIDTH = 64
# A stage's frequency times the voxel size, past which it would fit aliasing.
FREQUENCY_LIMIT_MM = 70.0
NEIGHBOUR_BLUR_MM = 8.0

Quality = Literal["fast", "default"]


class Stage(NamedTuple):
    blur_mm: float
    frequency: float  # the highest, in radians per UNIT_MM; the lowest is a sixth of it
    steps: int
    points: int


SCHEDULES: dict[Quality, list[Stage]] = {
    "fast": [Stage(6, 6, 60, 512), Stage(3, 14, 80, 512), Stage(1.5, 28, 80, 1024)],
    "default": [
        Stage(8, 4, 80, 512),
        Stage(5, 8, 120, 1024),
        Stage(3, 14, 150, 1024),
        Stage(1.9, 20, 150, 1024),
        Stage(1.2, 26, 150, 2048),
        Stage(1.2, 36, 150, 2048),
    ],
}


def fit_stages(problem: Problem, *, quality: Quality = "default", network: Network = "ffn") -> Fit:
    stages, grid = SCHEDULES[quality], problem.lattice()
    nodes = world_points(grid, problem.device).view(-1, 3)
    if problem.start is None:
        scale, shift = prealign(problem.fixed, problem.moving, problem.generator)
        mapped = nodes * scale + shift
    else:
        # A neighbouring phase gives the coarse motion. Its detail would be partly its own noise.
        parts = problem.start.on(grid).to(problem.device).unbind(-1)
        smooth = [blur(part, grid, NEIGHBOUR_BLUR_MM, grid) for part in parts]
        mapped = nodes + torch.stack(smooth, -1).view(-1, 3)
        stages = _after_a_neighbour(stages)
    losses, bounds = [], []
    for number, stage in enumerate(stages, 1):
        label = problem.label(f"stage {number}/{len(stages)}")
        mapped, stage_losses, bound = _add_stage(problem, mapped, grid, stage, network, label)
        losses.append(stage_losses)
        bounds.append(bound)
    return Fit(Volume((mapped - nodes).view(*grid.shape, 3).cpu().numpy(), grid), losses, bounds)


def _after_a_neighbour(stages: list[Stage]) -> list[Stage]:
    """A middle stage and the two finest, cut short."""
    kept = sorted({len(stages) // 3, len(stages) - 2, len(stages) - 1})
    return [stages[index]._replace(steps=stages[index].steps * 3 // 5) for index in kept]


def _add_stage(
    problem: Problem, mapped: Tensor, grid: Grid, stage: Stage, kind: Network, label: str | None
) -> tuple[Tensor, list[float], float]:
    """Fit one stage after those that took the lattice's nodes to `mapped`, and move them on."""
    fixed, moving, generator = problem.fixed, problem.moving, problem.generator
    voxel_mm = max(scan.source.grid.voxel_volume for scan in (fixed, moving)) ** (1 / 3)
    frequency = min(stage.frequency, FREQUENCY_LIMIT_MM / voxel_mm)
    blur_mm = max(stage.blur_mm, round(0.4 * voxel_mm, 1))
    # Coarse stages follow the lung's outline too. Fine ones keep to the vessels inside it.
    is_fine = blur_mm < FINE_BLUR_MM
    pool = fixed.sample(stage.steps * stage.points // 2, generator, level=0.4 if is_fine else 0.2)
    # Earlier stages are frozen, so the lattice stands in for them all.
    start = Sampler(mapped.T.reshape(3, *grid.shape), grid)(pool)
    centre = start.mean(0)
    wanted, lookup = fixed.features(blur_mm)(pool), moving.features(blur_mm)
    # Points are drawn where either image has structure, as flat tissue gives no gradient.
    structure = (wanted.abs() + lookup(start).abs())[:, 0]
    weights = structure + 0.3 if is_fine else (structure + 0.05).clamp(max=0.6)
    batches = draw_batches(weights * moving.sees(start), stage.points, generator)
    table = torch.cat([(start - centre) / UNIT_MM, start, wanted], 1)
    network = _identity_network(kind, frequency, generator).to(problem.device)

    def loss(_: int) -> Tensor:
        inputs, points, values = table.index_select(0, next(batches)).split_with_sizes((3, 3, 1), 1)
        return mismatch(lookup(torch.add(points, network(inputs), alpha=UNIT_MM)) - values)

    losses = train(
        network,
        loss,
        steps=stage.steps,
        learning_rate=1.5e-2 if blur_mm >= 3 else 8e-3,
        bias_rate=15 / frequency,
        betas=(0.9, 0.99),
        progress=label,
    )
    moved = mapped + UNIT_MM * in_chunks(network, (mapped - centre) / UNIT_MM)
    return moved, losses, lipschitz_bound(network)


def _identity_network(
    kind: Network, frequency: float, generator: torch.Generator
) -> LipschitzNetwork:
    network = displacement_network(
        kind,
        frequency / 6,
        frequency,
        WIDTH,
        generator,
        budget=STAGE_BOUND,
        width=WIDTH,
        depth=2 if kind == "ffn" else 3,
        layer="projected",
        hidden_frequency=1.25,
    )
    torch.nn.init.zeros_(network[-1].get_parameter("weight"))
    return network
