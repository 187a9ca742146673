"""What every layer, activation and embedding has in common."""

import math

import torch
from torch import Tensor, nn

from lipreg.errors import InputError

# Weights are scaled to just under their share, so that float32 rounding cannot lift them over it.
ROUNDING_MARGIN = 1 - 1e-5


class Component(nn.Module):
    """A module whose Lipschitz constant, in the Euclidean norm, is at most its `share`."""

    def __init__(self, share: float) -> None:
        super().__init__()
        if not 0 < share < math.inf:
            raise InputError(f"a share of the budget must be positive and finite, not {share}")
        self.share = share

    def bound(self) -> float:
        """An upper bound on the Lipschitz constant, from the present weights."""
        return self.share

    def scaled(self, values: Tensor) -> Tensor:
        """`values` times the share, which is often 1."""
        return values if self.share == 1 else values * self.share

    def extra_repr(self) -> str:
        return f"share={self.share:.4g}"


def spectral_norm(matrix: Tensor) -> float:
    """The largest singular value of a matrix or a stack, by a full decomposition in float64."""
    return float(torch.linalg.matrix_norm(matrix.detach().cpu().double(), 2).max())
