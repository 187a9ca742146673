"""Activations, each with a Lipschitz constant of exactly its share. All act on the last axis."""

import math

import torch
from torch import Tensor, nn

from lipreg.errors import InputError
from lipreg.nn.component import Component


class Sine(Component):
    """share sin(ωz) / ω, at any frequency ω: a number, or one for each unit.

    Without a `frequency`, ω is the share, which gives the paper's sin(ωz).
    """

    frequency: Tensor

    def __init__(self, share: float = 1.0, *, frequency: float | Tensor | None = None) -> None:
        super().__init__(share)
        self.register_buffer("frequency", _frequency(share if frequency is None else frequency))

    def forward(self, z: Tensor) -> Tensor:
        return (z * self.frequency).sin() * (self.share / self.frequency)


class Gaussian(Component):
    """share √e exp(-(ωz)² / 2) / ω, a bump of width 1 / ω.

    Without a `frequency`, ω is share √e, which gives the paper's bump of height 1.
    """

    frequency: Tensor

    def __init__(self, share: float = 1.0, *, frequency: float | Tensor | None = None) -> None:
        super().__init__(share)
        natural = share * math.sqrt(math.e)
        self.register_buffer("frequency", _frequency(natural if frequency is None else frequency))

    def forward(self, z: Tensor) -> Tensor:
        # The floor keeps the tail clear of subnormal numbers, which are very slow on a CPU.
        exponent = (z.square() * (-0.5 * self.frequency**2)).clamp(min=-30)
        return exponent.exp() * (self.share * math.sqrt(math.e) / self.frequency)


class ReLU(Component):
    """share max(z, 0)."""

    def __init__(self, share: float = 1.0) -> None:
        super().__init__(share)

    def forward(self, z: Tensor) -> Tensor:
        return self.scaled(z.relu())


class GroupSort(Component):
    """Sorts each run of `group` units. It preserves the gradient's norm."""

    def __init__(self, share: float = 1.0, *, group: int = 4) -> None:
        super().__init__(share)
        self.group = group

    def forward(self, z: Tensor) -> Tensor:
        _check_divisible(z.shape[-1], self.group)
        return self.scaled(z.unflatten(-1, (-1, self.group)).sort().values.flatten(-2))


class FullSort(Component):
    """Sorts all units."""

    def __init__(self, share: float = 1.0) -> None:
        super().__init__(share)

    def forward(self, z: Tensor) -> Tensor:
        return self.scaled(z.sort().values)


class MaxMin(Component):
    """Pairs the two halves of the units, and returns the maxima and then the minima."""

    def __init__(self, share: float = 1.0) -> None:
        super().__init__(share)

    def forward(self, z: Tensor) -> Tensor:
        _check_divisible(z.shape[-1], 2)
        a, b = z.chunk(2, -1)
        excess = (b - a).relu()
        return self.scaled(torch.cat([a + excess, b - excess], -1))


class Householder(Component):
    """Reflects each pair of units onto one side of a learnt line. It starts as MaxMin."""

    def __init__(self, width: int, share: float = 1.0) -> None:
        super().__init__(share)
        _check_divisible(width, 2)
        self.angle = nn.Parameter(torch.full((width // 2,), math.pi / 4))

    def forward(self, z: Tensor) -> Tensor:
        pairs, normals = (
            z.unflatten(-1, (2, -1)),
            torch.stack([-self.angle.sin(), self.angle.cos()]),
        )
        excess = (pairs * normals).sum(-2, keepdim=True).relu_()
        return self.scaled(pairs.addcmul(excess, -2 * normals).flatten(-2))


def _frequency(value: float | Tensor) -> Tensor:
    frequency = torch.as_tensor(value, dtype=torch.float32)
    if not (frequency.isfinite() & (frequency > 0)).all():
        raise InputError("an activation's frequency must be positive and finite")
    return frequency


def _check_divisible(width: int, group: int) -> None:
    if group < 1 or width % group:
        raise InputError(f"{width} units cannot be split into groups of {group}")
