"""Conjugate gradients, on tensors of any shape and without waiting for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

# A residual this small is rounding, and a step along it would only magnify that.
SOLVED = 1e-15


def conjugate_gradients(
    apply: Callable[[Tensor], Tensor],
    residual: Tensor,
    precondition: Callable[[Tensor], Tensor],
    steps: int,
) -> Tensor:
    """x with `apply(x)` near `residual`, which is used up. `precondition` gives a new tensor."""
    solution, direction = torch.zeros_like(residual), torch.zeros_like(residual)
    previous = residual.new_ones(())
    for _ in range(steps):
        descent = precondition(residual)
        size = _dot(residual, descent)
        direction = descent.addcmul_(direction, size / previous)
        response = apply(direction)
        length = size / _dot(direction, response) * (size > SOLVED)
        solution.addcmul_(direction, length)
        residual.addcmul_(response, length, value=-1)
        previous = size
    return solution


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Never zero, so that a system that is already solved divides safely."""
    return a.ravel().dot(b.ravel()).clamp(min=1e-30)
