"""The SIREN baseline (IDIR, Wolterink et al. 2022): an unbounded network and a penalty."""

import math
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from lipreg.cores import torch_threads
from lipreg.fields.jacobians import cross, determinant, dot, jacobian_columns
from lipreg.nn import Sine, jacobian, lipschitz_bound, train
from lipreg.registration.paper.setup import STEPS, Mapping, NormalisedPair
from lipreg.registration.problem import Fit, Problem

Penalty = Literal["jacobian", "bending", "hyperelastic"]
OMEGA = 32.0
# Derivatives cost several times the image term, so a penalty is estimated on every n-th point.
PENALTY_STRIDE = 8


def jacobian_penalty(network: Mapping, points: Tensor) -> Tensor:
    """0.05 mean |det J - 1|."""
    return 0.05 * (determinant(jacobian(network, points).permute(2, 1, 0)) - 1).abs().mean()


def bending_penalty(network: Mapping, points: Tensor) -> Tensor:
    """0.001 times the mean square of the second derivatives, summed over pairs of axes."""
    return 1e-3 * jacobian(partial(jacobian, network), points).square().sum((1, 2)).mean() / 3


def hyperelastic_penalty(network: Mapping, points: Tensor) -> Tensor:
    """0.25 times the length, area and volume terms of Burger et al. (2013)."""
    gradients = jacobian(network, points).permute(1, 2, 0)
    rows, det = jacobian_columns(gradients), determinant(gradients)
    cofactors = [cross(rows[i - 2], rows[i - 1]) for i in range(3)]
    length = gradients.square().sum((0, 1)) / 2
    area = torch.stack([dot(row, row) - 1 for row in cofactors]).relu().square().sum(0)
    volume = (det - 1) ** 4 / det.square().clamp(min=1e-4)
    return 0.25 * (length + area + volume).mean()


# Each with the learning rate that it was published with.
PENALTIES = {
    "jacobian": (jacobian_penalty, 1e-5),
    "bending": (bending_penalty, 1e-4),
    "hyperelastic": (hyperelastic_penalty, 1e-5),
}


@torch_threads()
def fit_siren(problem: Problem, *, penalty: Penalty = "jacobian", steps: int = STEPS) -> Fit:
    measure, rate = PENALTIES[penalty]
    pair = NormalisedPair(problem)
    network = _network(problem.generator).to(problem.device)

    def loss(_: int) -> Tensor:
        dissimilarity, coordinates = pair.dissimilarity(network)
        return dissimilarity + measure(network, coordinates[::PENALTY_STRIDE])

    label = problem.label("siren")
    losses = train(network, loss, steps=steps, learning_rate=rate, decay=False, progress=label)
    return Fit(pair.tabulate(network), [losses], [lipschitz_bound(network)])


@torch.no_grad()
def _network(generator: torch.Generator) -> nn.Sequential:
    parts: list[nn.Module] = []
    for inputs, outputs in pairwise((3, 256, 256, 256, 3)):
        layer = nn.utils.skip_init(nn.Linear, inputs, outputs)
        limit = math.sqrt(6 / inputs) / OMEGA if parts else 1 / inputs
        layer.weight.uniform_(-limit, limit, generator=generator)
        layer.bias.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        parts += [layer, Sine(OMEGA)]
    return nn.Sequential(*parts[:-1])
