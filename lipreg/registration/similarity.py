"""How well two scans agree: the loss that the fits minimise, and the score that judges them."""

from collections.abc import Callable

import torch
from torch import Tensor

from lipreg.registration.scan import Scan

IMPORTANCE = 0.5
JUDGE = 2.0


def mismatch(residuals: Tensor) -> Tensor:
    """The mean of √(r² + 1): quadratic for noise, and linear for what has no counterpart."""
    return torch.hypot(residuals, residuals.new_ones(())).mean()


def correlation(a: Tensor, b: Tensor) -> Tensor:
    a, b = a - a.mean(), b - b.mean()
    return (a * b).sum() / (a.norm() * b.norm()).clamp(min=1e-12)


def draw_batches(weights: Tensor, steps: int, size: int, generator: torch.Generator) -> Tensor:
    """(steps, size) sorted indices, stratified, each as likely as its weight."""
    edges = weights.double().cumsum(0).cpu()
    stratum = max(2 * len(weights) // size, 1)
    quantiles = (torch.arange(stratum * size).double() + 0.5) * (edges[-1] / (stratum * size))
    table = torch.searchsorted(edges, quantiles).clamp(max=len(weights) - 1)
    picks = torch.randint(stratum, (steps, size), generator=generator) + stratum * torch.arange(
        size
    )
    return table[picks].to(weights.device)


def similarity(fixed: Scan, moving: Scan, mapping: Callable[[Tensor], Tensor]) -> float:
    """The correlation of vessel-scale features, away from the mask's edge, which always fits."""
    points = fixed.sample(30_000, torch.Generator().manual_seed(0), level=0.99)
    mapped = mapping(points)
    seen = moving.sees(mapped)
    if seen.sum() < 100:
        return 0.0
    return float(
        correlation(fixed.features(JUDGE)(points[seen]), moving.features(JUDGE)(mapped[seen]))
    )
