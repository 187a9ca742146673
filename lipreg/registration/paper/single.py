"""The paper's method: one Lipschitz network that holds the whole budget."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lipreg.budget import Allocation
from lipreg.cores import in_parallel, torch_threads
from lipreg.fields.sampling import Sampler
from lipreg.nn import Layer, LipschitzNetwork, lipschitz_bound, train
from lipreg.nn.training import SHORT_RUN_BETAS
from lipreg.registration.designs import Network, displacement_network
from lipreg.registration.paper import setup
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import UNIT_MM, Fit, Problem
from lipreg.registration.similarity import draw_batches, mismatch

# The paper's shapes, of 7 and 6 components, with the layers that it found stable.
DESIGNS: dict[str, dict[str, Any]] = {
    "siren": {"depth": 4, "activation": "sine", "layer": "bjorck"},
    "ffn": {"depth": 3, "activation": "relu", "layer": "spectral"},
}
STEPS, WIDTH = 640, 64
# The lowest and the highest, in radians per UNIT_MM, and how many there are.
FREQUENCIES = {"siren": (1.5, 22.0, WIDTH), "ffn": (0.8, 28.0, 96)}
HIDDEN_FREQUENCY = 0.85
# Each for an equal share of the steps: the blur in mm, and the points in a step.
LEVELS = ((8, 384), (5, 384), (3, 512), (2, 768), (1.5, 768), (1, 1024), (1, 1024), (1, 1024))
POOL = 150_000  # points that the batches are drawn from: a few for each vessel
# The pool stays just inside the mask, since the pleura seems to move as the lung gets denser.
INSIDE = 0.7
# Points are drawn by their contrast plus this, as flat tissue gives no gradient.
LEAST_DRAW = 0.01
# Residuals are magnified, so that the cost is linear in all but the smallest.
SHARPNESS = 6.0
# A bias shifts the whole field by UNIT_MM, so it learns more slowly than the weights.
RATE, BIAS_RATE = 0.01, 0.6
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
    design["layer"] = layer or (design["layer"] if literal else "projected")
    if literal:
        return _fit_literally(kind, problem, design, setup.STEPS if steps is None else steps)
    return _fit_in_mm(kind, problem, design, STEPS if steps is None else steps)


def _fit_in_mm(kind: Network, problem: Problem, design: dict[str, Any], steps: int) -> Fit:
    fixed, moving, generator = problem.fixed, problem.moving, problem.generator
    design = design | {"width": WIDTH, "hidden_frequency": HIDDEN_FREQUENCY}
    network = displacement_network(kind, *FREQUENCIES[kind], generator, **design)
    if design["layer"] in ("projected", "spectral"):  # the others' output layer is orthogonal
        torch.nn.init.zeros_(network[-1].get_parameter("weight"))
    network.to(problem.device)
    pool = fixed.sample(POOL, generator, level=INSIDE)
    centre = pool.mean(0)
    # Only a shift goes before the network, so that its bound is the whole field's.
    scale, shift = prealign(fixed, moving, generator)
    shift = shift + (scale - 1) * centre
    seen = moving.sees(pool + shift)
    in_parallel(lambda scan: [scan.features(blur) for blur, _ in LEVELS], (fixed, moving))

    def displacement(points: Tensor) -> Tensor:
        return torch.add(shift, network((points - centre) / UNIT_MM), alpha=UNIT_MM)

    def draw() -> Iterator[tuple[Tensor, Tensor, Sampler]]:
        """Each step's points, their features, and the moving features at the same blur."""
        for (blur, size), run in groupby(LEVELS[n * len(LEVELS) // steps] for n in range(steps)):
            wanted = fixed.features(blur)(pool)
            weights = (wanted[:, 0].abs() + LEAST_DRAW) * seen
            for batch in draw_batches(weights, len(list(run)), size, generator):
                yield pool.index_select(0, batch), wanted[batch], moving.features(blur)

    batches = draw()

    def loss(_: int) -> Tensor:
        points, wanted, lookup = next(batches)
        return mismatch(SHARPNESS * (lookup(points + displacement(points)) - wanted))

    label = problem.label(f"lipschitz-{kind}")
    losses = train(
        network,
        loss,
        steps=steps,
        learning_rate=RATE,
        bias_rate=BIAS_RATE,
        betas=SHORT_RUN_BETAS,
        precondition=True,
        progress=label,
    )
    return Fit(problem.tabulate(displacement), [losses], [lipschitz_bound(network)])


@torch_threads()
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
