"""How well two scans agree: the loss that the fits minimise, and the score that judges them."""

from collections.abc import Callable

import torch
from torch import Tensor

from lipreg.registration.scan import Scan

# Fine enough that no smooth field can match the vessels of two different lungs.
JUDGE_BLUR_MM = 2.0


def point_costs(residuals: Tensor) -> Tensor:
    """√(r² + 1): quadratic for noise, and linear for what has no counterpart."""
    return torch.hypot(residuals, residuals.new_ones(()))


def mismatch(residuals: Tensor) -> Tensor:
    return point_costs(residuals).mean()


def correlation(a: Tensor, b: Tensor) -> Tensor:
    a, b = a - a.mean(), b - b.mean()
    return (a * b).sum() / (a.norm() * b.norm()).clamp(min=1e-12)


def draw_batches(weights: Tensor, steps: int, size: int, generator: torch.Generator) -> Tensor:
    """(steps, size) sorted indices, stratified, each index as likely as its weight."""
    edges = weights.double().cpu().cumsum(0).to(weights.device)  # a GPU's order of adding varies
    offsets = torch.rand(steps, size, generator=generator).to(edges)
    quantiles = (offsets + torch.arange(size, device=edges.device)) * (edges[-1] / size)
    return torch.searchsorted(edges, quantiles).clamp(max=len(weights) - 1)


def similarity(fixed: Scan, moving: Scan, mapping: Callable[[Tensor], Tensor]) -> float:
    """The correlation of vessel-scale features, away from the mask's edge, which always fits."""
    points = fixed.sample(30_000, torch.Generator().manual_seed(0), level=0.99)
    # So does the pleura, inside a mask that holds more than the lungs.
    if fixed.is_ct and (in_lung := fixed.is_deep_in_air(points)).sum() > 0.03 * len(points):
        points = points[in_lung]
    mapped = mapping(points)
    seen = moving.sees(mapped)
    if seen.sum() < 100:
        return 0.0
    return float(
        correlation(
            fixed.features(JUDGE_BLUR_MM)(points[seen]),
            moving.features(JUDGE_BLUR_MM)(mapped[seen]),
        )
    )
