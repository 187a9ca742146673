"""Layers whose weights cannot exceed their share of the budget."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from lipreg.nn.component import ROUNDING_MARGIN, Component, spectral_norm


class ConstrainedLinear(Component):
    """x -> `matrix()` x + bias, from (..., inputs) to (..., outputs). It starts orthogonal."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        share: float = 1.0,
        *,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__(share)
        weight = nn.init.orthogonal_(torch.empty(outputs, inputs), generator=generator)
        self.weight = nn.Parameter(weight * ROUNDING_MARGIN)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def normalised(self) -> Tensor:
        """The weight, with a spectral norm of at most 1."""
        raise NotImplementedError

    def matrix(self) -> Tensor:
        # The bound rests on this arithmetic, so autocast must not round it.
        with torch.autocast(self.weight.device.type, enabled=False):
            return self.normalised() * (self.share * ROUNDING_MARGIN)

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 3:  # of `stacked` networks
            return torch.baddbmm(self.bias[:, None], x, self.matrix().mT)
        return linear(x, self.matrix(), self.bias)

    def bound(self) -> float:
        return spectral_norm(self.matrix())


class SpectralLinear(ConstrainedLinear):
    """Divides the weight by its exact spectral norm, wherever that is above 1."""

    def normalised(self) -> Tensor:
        return self.weight / _largest_singular_value(self.weight).clamp(min=1)


class BjorckLinear(ConstrainedLinear):
    """Takes every singular value of the weight to 1, by Björck's iteration."""

    def normalised(self) -> Tensor:
        weight = _tall(self.weight)
        identity = torch.eye(weight.shape[1], device=weight.device)
        gram = weight.T @ weight
        # One step maps singular values in [0, 2] into [-1, 1], so stopping early is safe.
        ceiling = (gram.detach() @ gram.detach()).abs().sum(1).max() ** 0.25
        scale = (1.5 / ceiling).clamp(max=1)
        weight, gram = weight * scale, gram * scale**2
        for _ in range(20):
            weight = torch.addmm(weight, weight, gram, beta=1.5, alpha=-0.5)
            if (gram.detach() - identity).norm() < 0.05:
                break
            gram = weight.T @ weight
        return weight if weight.shape == self.weight.shape else weight.T


class ProjectedLinear(ConstrainedLinear):
    """The fast layer: nothing to differentiate through, but `project` must follow each step.

    `lipreg.nn.train` does so.
    """

    def matrix(self) -> Tensor:
        return self.weight * (self.share * ROUNDING_MARGIN)

    @torch.no_grad()
    def tangent(self, gradient: Tensor) -> Tensor:
        """The weight's gradient, less the part that would change singular values of 1."""
        weight, tall = _tall(self.weight), _tall(gradient)
        overlap = weight.mT @ tall
        tall = tall.sub(weight @ (overlap + overlap.mT), alpha=0.5)
        return tall if tall.shape == gradient.shape else tall.mT

    @torch.no_grad()
    def project(self) -> None:
        """Bring the spectral norm back to at most 1."""
        weight = _tall(self.weight)
        gram = weight.mT @ weight
        if gram.shape[-1] <= 8:
            # A thin layer must be free to shrink, so it is only scaled into Gershgorin's bound.
            weight.mul_(gram.abs_().sum(-2, keepdim=True).clamp_(min=1).rsqrt_())
        else:
            # One Björck step maps singular values in [0, √3] into [0, 1].
            scale = (3 / torch.linalg.matrix_norm(gram, torch.inf, keepdim=True)).clamp(max=1)
            weight.sub_(weight @ gram.mul_(scale), alpha=1 / 3).mul_(1.5 * scale.sqrt())


class SLL(ConstrainedLinear):
    """The residual layer share (x - 2 WᵀT⁻¹ relu(Wx + b)) of Araujo et al. (2023). Square."""

    def __init__(
        self, width: int, share: float = 1.0, *, generator: torch.Generator | None = None
    ) -> None:
        super().__init__(width, width, share, generator=generator)
        self.log_q = nn.Parameter(torch.zeros(width))

    def normalised(self) -> Tensor:
        """T^(-1/2) W, for the diagonal T that dominates WWᵀ."""
        q = self.log_q.exp()
        diagonal = (self.weight @ self.weight.T).abs() @ q / q
        return self.weight * (diagonal + 1e-12).rsqrt()[:, None]

    def forward(self, x: Tensor) -> Tensor:
        weight = self.matrix() / self.share
        return self.share * (x - linear(x, weight, self.bias).relu() @ (2 * weight))

    def bound(self) -> float:
        return self.share * max(1.0, 2 * (super().bound() / self.share) ** 2 - 1)


def _tall(matrix: Tensor) -> Tensor:
    """The matrix or its transpose, whichever has the smaller Gram matrix."""
    return matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix.mT


def _largest_singular_value(matrix: Tensor) -> Tensor:
    matrix = _tall(matrix)
    # With the top singular vector held fixed, the gradient is still the exact one.
    axis = torch.linalg.eigh(matrix.detach().T @ matrix.detach()).eigenvectors[:, -1]
    return (matrix @ axis).norm()
