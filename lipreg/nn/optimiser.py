"""Adam on one flat vector, optionally in the eigenbases of each matrix's gradients (SOAP)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

# Eigenvectors cost more than a step, and they change slowly.
REFRESH_STEPS = 20
GRAM_MEMORY = 0.95
LARGEST_SIDE = 512  # beyond it, turning a gradient costs more than computing it


class Adam:
    """Steps for `parameters`, each at its own rate. It is made of few tensor operations."""

    def __init__(
        self,
        parameters: list[Tensor],
        rates: list[float],
        *,
        betas: tuple[float, float],
        amsgrad: bool,
        precondition: bool,
    ) -> None:
        self.parameters, self.betas = parameters, betas
        pairs = zip(parameters, rates, strict=True)
        self.rates = torch.cat([p.new_full((p.numel(),), rate) for p, rate in pairs])
        state = self.rates.new_zeros(5, len(self.rates))
        self.gradient, self.change, self.mean, self.square, ceiling = state
        self.ceilings = [ceiling] if amsgrad else []
        self.count = self.rates.new_zeros((), dtype=torch.float32)
        self.gradients, self.changes = self._parts(self.gradient), self._parts(self.change)
        self.bases = [
            _Bases(mean)
            if precondition and mean.ndim == 2 and max(mean.shape) <= LARGEST_SIDE
            else None
            for mean in self._parts(self.mean)
        ]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], factor: Tensor) -> None:
        """Move the parameters at `factor` times their rates."""
        for part, gradient, bases in zip(self.gradients, gradients, self.bases, strict=True):
            part.copy_(bases.into(gradient) if bases else gradient)
        # The functional form is used, since the class imports torch's compiler, which takes a
        # third as long as a registration. From zero and at a rate of 1, it gives the step itself.
        adam(
            [self.change.zero_()], [self.gradient], [self.mean], [self.square], self.ceilings,
            [self.count], fused=True, lr=1.0, beta1=self.betas[0], beta2=self.betas[1], eps=1e-8,
            amsgrad=bool(self.ceilings), weight_decay=0.0, maximize=False,
        )  # fmt: skip
        self.change.mul_(self.rates)
        for parameter, change, bases in zip(self.parameters, self.changes, self.bases, strict=True):
            parameter.addcmul_(bases.out_of(change) if bases else change, factor)

    def _parts(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([parameter.numel() for parameter in self.parameters])
        return [part.view_as(p) for part, p in zip(parts, self.parameters, strict=True)]


class _Bases:
    """The eigenvectors of the running means of GGᵀ and GᵀG, for one matrix's gradients G.

    Along them the entries of a gradient are nearly independent, which is what Adam assumes
    (Vyas et al. 2024). `momentum` is Adam's, and is turned whenever they change.
    """

    def __init__(self, momentum: Tensor) -> None:
        self.momentum, self.steps = momentum, 0
        self.grams = [momentum.new_zeros(size, size) for size in momentum.shape]
        self.left, self.right = (torch.eye(size).to(momentum) for size in momentum.shape)

    def into(self, gradient: Tensor) -> Tensor:
        for gram, side in zip(self.grams, (gradient, gradient.T), strict=True):
            gram.addmm_(side, side.T, beta=GRAM_MEMORY)
        if self.steps % REFRESH_STEPS == 0:
            momentum = self.out_of(self.momentum)
            self.left, self.right = map(_eigenvectors, self.grams)
            self.momentum.copy_(self.left.T @ momentum @ self.right)
        self.steps += 1
        return self.left.T @ gradient @ self.right

    def out_of(self, change: Tensor) -> Tensor:
        return self.left @ change @ self.right.T


def _eigenvectors(gram: Tensor) -> Tensor:
    """In float64, since dead units give repeated eigenvalues, on which float32 may not converge."""
    return torch.linalg.eigh(gram.double()).eigenvectors.to(gram)
