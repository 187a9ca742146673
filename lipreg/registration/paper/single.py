"""The paper's method: one Lipschitz network that holds the whole budget."""

from typing import Any

import torch
from torch import Tensor

from lipreg.budget import Allocation
from lipreg.nn import Layer, LipschitzNetwork, lipschitz_bound, train
from lipreg.registration.designs import SHORT_RUN_BETAS, Network, displacement_network
from lipreg.registration.paper import setup
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import UNIT_MM, Fit, Problem
from lipreg.registration.scan import WITH_PLEURA
from lipreg.registration.similarity import draw_batches, mismatch

# The paper's shapes, of 7 and 6 components, with the layers that it found stable.
DESIGNS: dict[str, dict[str, Any]] = {
    "siren": {"depth": 4, "activation": "sine", "layer": "bjorck"},
    "ffn": {"depth": 3, "activation": "relu", "layer": "spectral"},
}
STEPS, POINTS, WIDTH = 1200, 2048, 128
FREQUENCIES = (1.5, 30.0)  # radians per UNIT_MM
BLURS_MM = (8.0, 5.0, 3.0, 2.0, 1.3, 1.0, 1.0, 1.0)  # each for an equal share of the steps
POOL = 200_000  # points that the batches are drawn from: a few for each vessel
# A bias shifts the whole field by UNIT_MM, so it learns more slowly than the weights.
RATE, BIAS_RATE = 3e-3, 0.1
PUBLISHED_RATE = 1e-4


def fit_single(
    kind: Network,
    problem: Problem,
    *,
    layer: Layer | None = None,
    allocation: Allocation = "uniform",
    k_min: float | None = None,
    steps: int | None = None,
    literal: bool = False,
) -> Fit:
    """`literal` follows the paper's recipe to the letter, in which the budget is not a strain."""
    design = DESIGNS[kind] | {"budget": problem.budget, "allocation": allocation, "k_min": k_min}
    design["layer"] = layer or design["layer"]
    if literal:
        return _fit_literally(kind, problem, design, setup.STEPS if steps is None else steps)
    return _fit_in_mm(kind, problem, design, STEPS if steps is None else steps)


def _fit_in_mm(kind: Network, problem: Problem, design: dict[str, Any], steps: int) -> Fit:
    fixed, moving, generator = problem.fixed, problem.moving, problem.generator
    network = displacement_network(kind, *FREQUENCIES, WIDTH, generator, width=WIDTH, **design)
    network.to(problem.device)
    pool = fixed.sample(POOL, generator, level=WITH_PLEURA)
    centre = pool.mean(0)
    # Only a shift goes before the network, so that its bound is the whole field's.
    scale, shift = prealign(fixed, moving, generator)
    shift = shift + (scale - 1) * centre
    batches = draw_batches(moving.sees(pool + shift), max(steps, 0), POINTS, generator)

    def displacement(points: Tensor) -> Tensor:
        return shift + UNIT_MM * network((points - centre) / UNIT_MM)

    def loss(step: int) -> Tensor:
        blur, points = BLURS_MM[step * len(BLURS_MM) // steps], pool[batches[step]]
        found = moving.features(blur)(points + displacement(points))
        return mismatch(found - fixed.features(blur)(points))

    label = problem.label(f"lipschitz-{kind}")
    losses = train(
        network,
        loss,
        steps=steps,
        learning_rate=RATE,
        bias_rate=BIAS_RATE,
        betas=SHORT_RUN_BETAS,
        progress=label,
    )
    return Fit(problem.tabulate(displacement), [losses], [lipschitz_bound(network)])


def _fit_literally(kind: Network, problem: Problem, design: dict[str, Any], steps: int) -> Fit:
    fourier = torch.randn(128, 3, generator=problem.generator) if kind == "ffn" else None
    network = LipschitzNetwork(3, 3, fourier=fourier, generator=problem.generator, **design)
    network.to(problem.device)
    pair = setup.NormalisedPair(problem)
    _start_at_rest(network, pair.draw()[1])
    losses = train(
        network,
        lambda _: pair.dissimilarity(network)[0],
        steps=steps,
        learning_rate=PUBLISHED_RATE,
        decay=False,
        progress=problem.label(f"lipschitz-{kind}"),
    )
    return Fit(pair.tabulate(network), [losses], [lipschitz_bound(network)])


@torch.no_grad()
def _start_at_rest(network: LipschitzNetwork, coordinates: Tensor) -> None:
    """Make the first displacement small, as raw intensities guide a fit only over a few mm.

    An orthogonal output layer cannot be zero, so it is turned away from the features instead.
    """
    for name, parameter in network.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
    features = network[:-1](coordinates)
    strongest = torch.linalg.eigh(features.T @ features).eigenvectors[:, -192:]
    weight = network[-1].get_parameter("weight")
    weight.sub_(weight @ strongest @ strongest.T)
