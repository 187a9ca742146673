"""The default method: small Lipschitz networks, each a diffeomorphism, composed coarse to fine."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lipreg.geometry import Volume
from lipreg.nn import LipschitzNetwork, lipschitz_bound, train
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import UNIT_MM, Fit, Problem, in_chunks
from lipreg.registration.sampling import Sampler, world_points
from lipreg.registration.similarity import draw_batches, mismatch

# Below 1, so that x + u(x) is invertible whatever the weights.
STAGE_BOUND = 0.95
LATTICE_MM = 4.0
POOL = 100_000
P = dict(level=0.2, dec=10.0, hf=1.0, br=2.5, b1=0.9, b2=0.99, imp=0.0, act="sine", depth=3)


class Stage(NamedTuple):
    blur_mm: float
    frequency: float  # the highest, in radians per UNIT_MM
    steps: int
    points: int = 1024
    width: int = 64
    learning_rate: float = 8e-3


SCHEDULES = {
    "fast": [Stage(6, 6, 60, 512), Stage(3, 14, 80, 512), Stage(1.5, 28, 80)],
    "default": [
        Stage(8, 4, 100),
        Stage(5, 8, 150),
        Stage(3, 14, 150),
        Stage(2, 22, 150),
        Stage(1.3, 32, 150),
        Stage(1, 45, 150),
    ],
}


def fit_stages(
    problem: Problem,
    *,
    quality: str = "default",
    network: str = "siren",
) -> Fit:
    fixed, moving, generator = problem.fixed, problem.moving, problem.generator
    stages = SCHEDULES[quality]
    grid = problem.lattice(LATTICE_MM)
    nodes = world_points(grid, problem.device).view(-1, 3)
    scale, shift = prealign(fixed, moving, generator)
    mapped = nodes * scale + shift
    pool = fixed.sample(POOL, generator, level=P["level"])
    losses, bounds = [], []
    for number, stage in enumerate(stages, 1):
        # Earlier stages are frozen, so the lattice stands in for them all.
        start = Sampler(mapped.T.reshape(3, *grid.shape), grid)(pool)
        centre = start.mean(0)
        net = _network(stage, network, generator).to(problem.device)
        wanted, lookup = fixed.features(stage.blur_mm)(pool), moving.features(stage.blur_mm)
        table = torch.cat([(start - centre) / UNIT_MM, start, wanted], 1)
        weights = moving.sees(start).float()
        if P["imp"]:
            weights = weights * (wanted.abs() + lookup(start).abs() + 0.3)[:, 0] ** P["imp"]
        batches = draw_batches(weights, stage.steps, stage.points, generator)

        def loss(step: int) -> Tensor:
            inputs, points, values = table.index_select(0, batches[step]).split_with_sizes(
                (3, 3, 1), 1
            )
            return mismatch(lookup(torch.add(points, net(inputs), alpha=UNIT_MM)) - values)

        losses.append(
            train(
                net,
                loss,
                steps=stage.steps,
                learning_rate=stage.learning_rate,
                bias_rate=P["br"] / stage.frequency,
                betas=(P["b1"], P["b2"]),
                progress=problem.label(f"stage {number}/{len(stages)}"),
            )
        )
        bounds.append(lipschitz_bound(net))
        mapped = mapped + UNIT_MM * in_chunks(net, (mapped - centre) / UNIT_MM)
    return Fit(Volume((mapped - nodes).view(*grid.shape, 3).cpu().numpy(), grid), losses, bounds)


def _network(stage: Stage, kind: str, generator: torch.Generator) -> LipschitzNetwork:
    rates = stage.frequency * P["dec"] ** -torch.linspace(0, 1, stage.width)
    network = LipschitzNetwork(
        3,
        3,
        budget=STAGE_BOUND,
        width=stage.width,
        depth=P["depth"],
        layer="projected",
        frequency=rates,
        hidden_frequency=P["hf"],
        generator=generator,
        activation=P["act"],
    )
    with torch.no_grad():
        first = normalize(network[0].weight, dim=1)
        network[0].weight.copy_(first / torch.linalg.matrix_norm(first, 2))
        network[-1].weight.zero_()
    return network
