"""The paper's method: one Lipschitz network that holds the whole budget."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lipreg.budget import Allocation
from lipreg.nn import Layer, LipschitzNetwork, lipschitz_bound, train
from lipreg.registration.methods import paper
from lipreg.registration.prealign import prealign
from lipreg.registration.problem import UNIT_MM, Fit, Problem
from lipreg.registration.similarity import draw_batches, mismatch

BLURS_MM = (8.0, 5.0, 3.0, 2.0, 1.3, 1.0, 1.0, 1.0)
Q = dict(
    top=30.0,
    low=1.5,
    lr=3e-3,
    points=2048,
    width=128,
    hf=1.0,
    br=0.1,
    depth=4,
    steps=1600,
    count=128,
)


def fit_single(
    kind: str,
    problem: Problem,
    *,
    layer: Layer | None = None,
    allocation: Allocation = "uniform",
    k_min: float | None = None,
    steps: int | None = None,
    literal: bool = False,
) -> Fit:
    """A SIREN of 7 components, or a ReLU network of 5 after which come Fourier features.

    `literal` follows the paper to the letter, where the budget is not a strain.
    """
    generator = problem.generator
    if kind == "siren":
        rates = Q["top"] * (Q["low"] / Q["top"]) ** torch.linspace(0, 1, Q["width"])
        design = {
            "depth": Q["depth"],
            "frequency": None if literal else rates,
            "hidden_frequency": Q["hf"],
        }
    else:
        directions = torch.randn(Q["count"], 3, generator=generator)
        rates = Q["top"] * (Q["low"] / Q["top"]) ** torch.linspace(0, 1, Q["count"])
        cycles = directions if literal else normalize(directions) * rates[:, None] / math.tau
        design = {"depth": 3, "activation": "relu", "fourier": cycles}
    network = LipschitzNetwork(
        3,
        3,
        budget=problem.budget,
        width=256 if literal else Q["width"],
        layer=layer or ("bjorck" if kind == "siren" else "spectral"),
        allocation=allocation,
        k_min=k_min,
        generator=generator,
        **design,
    ).to(problem.device)
    label = problem.label(f"lipschitz-{kind}")
    if literal:
        pair = paper.NormalisedPair(problem)
        losses = train(
            network,
            lambda _: pair.dissimilarity(network)[0],
            steps=paper.STEPS if steps is None else steps,
            learning_rate=1e-4,
            decay=False,
            progress=label,
        )
        return Fit(pair.tabulate(network), [losses], [lipschitz_bound(network)])

    steps = Q["steps"] if steps is None else steps
    fixed, moving = problem.fixed, problem.moving
    pool = fixed.sample(200_000, generator, level=0.2)
    centre = pool.mean(0)
    # Only a shift goes before the network, so that its bound is the whole field's.
    scale, shift = prealign(fixed, moving, generator)
    shift = shift + (scale - 1) * centre
    batches = draw_batches(moving.sees(pool + shift).float(), max(steps, 1), Q["points"], generator)

    def displacement(points: Tensor) -> Tensor:
        return shift + UNIT_MM * network((points - centre) / UNIT_MM)

    def loss(step: int) -> Tensor:
        blur, points = BLURS_MM[step * len(BLURS_MM) // steps], pool[batches[step]]
        return mismatch(
            moving.features(blur)(points + displacement(points)) - fixed.features(blur)(points)
        )

    losses = train(
        network,
        loss,
        steps=steps,
        learning_rate=Q["lr"],
        bias_rate=Q["br"],
        betas=(0.9, 0.99),
        progress=label,
    )
    return Fit(
        problem.tabulate(displacement, paper.LATTICE_MM), [losses], [lipschitz_bound(network)]
    )
