"""Displacement networks whose frequencies are set in physical units."""

import math
from typing import Any, Literal

import torch
from torch.nn.functional import normalize

from lipreg.nn import LipschitzNetwork

Network = Literal["ffn", "siren"]


@torch.no_grad()
def displacement_network(
    kind: Network,
    lowest: float,
    highest: float,
    count: int,
    generator: torch.Generator,
    **design: Any,
) -> LipschitzNetwork:
    """A 3D network with `count` frequencies, from `lowest` to `highest` radians per unit.

    They are the first layer's for a "siren", and the Fourier features' for an "ffn".
    """
    rates = torch.logspace(math.log10(lowest), math.log10(highest), count)
    directions = normalize(torch.randn(count, 3, generator=generator))
    fourier = directions * rates[:, None] / math.tau if kind == "ffn" else None
    network = LipschitzNetwork(
        3, 3, fourier=fourier, frequency=rates, generator=generator, **design
    )
    if kind == "siren":
        # Rows of one length, so that each unit has the frequency that it was given.
        network.get_parameter("0.weight").copy_(
            directions / torch.linalg.matrix_norm(directions, 2)
        )
    return network
