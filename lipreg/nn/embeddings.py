"""Fixed sinusoidal embeddings of coordinates, with exact Lipschitz constants."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear

from lipreg.nn.component import ROUNDING_MARGIN, Component, spectral_norm


class FourierFeatures(Component):
    """v -> (a cos 2πBv, a sin 2πBv), for (m, inputs) `frequencies` B and (m,) `amplitudes` a.

    The constant is 2π ‖diag(a) B‖₂, and it is attained at every v. Given a `share`, the
    amplitudes are scaled to meet it, and the frequencies stay as they are.
    """

    frequencies: Tensor
    amplitudes: Tensor
    leads: Tensor

    def __init__(
        self, frequencies: Tensor, share: float | None = None, *, amplitudes: Tensor | None = None
    ) -> None:
        amplitudes = torch.ones(len(frequencies)) if amplitudes is None else amplitudes
        natural = _constant(frequencies, amplitudes)
        super().__init__(natural if share is None else share)
        scale = 1.0 if share is None else share / natural * ROUNDING_MARGIN
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("amplitudes", amplitudes * scale)
        leads = torch.tensor([math.pi / 2, 0]).repeat_interleave(len(frequencies)).to(frequencies)
        self.register_buffer("leads", leads, persistent=False)
        self.outputs = 2 * len(frequencies)

    def forward(self, v: Tensor) -> Tensor:
        # Cosines are sines a quarter turn ahead, so one pass makes both.
        rates = torch.cat([math.tau * self.frequencies] * 2)
        with torch.autocast(v.device.type, enabled=False):  # phases need every bit
            phase = linear(v, rates, self.leads)
        return phase.sin_().mul_(torch.cat([self.amplitudes] * 2))

    def bound(self) -> float:
        return _constant(self.frequencies, self.amplitudes)


class RandomFourierFeatures(FourierFeatures):
    """`count` frequencies from a normal distribution of `sigma` cycles per unit."""

    def __init__(
        self,
        inputs: int,
        count: int,
        share: float | None = None,
        *,
        sigma: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(sigma * torch.randn(count, inputs, generator=generator), share)


class PositionalEncoding(FourierFeatures):
    """Cosines and sines of 2ᵏπp, k < `octaves`, for each input p. Constant: π √((4^L - 1) / 3)."""

    def __init__(self, inputs: int, octaves: int, share: float | None = None) -> None:
        cycles = 2.0 ** torch.arange(octaves) / 2
        super().__init__(torch.kron(cycles[:, None], torch.eye(inputs)), share)


def _constant(frequencies: Tensor, amplitudes: Tensor) -> float:
    return 2 * math.pi * spectral_norm(amplitudes.double()[:, None] * frequencies)
