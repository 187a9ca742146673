"""How well two scans agree: the loss that the fits minimise, and the score that judges them."""

import torch
from torch import Tensor

from lipreg.fields.deformation import Deformation
from lipreg.registration.scan import CORE, Scan

# Fine enough that no smooth field can match the vessels of two different lungs.
JUDGE_BLUR_MM = 2.0
# So many points give a correlation to about 0.005. With fewer than the least it means nothing.
JUDGE_POINTS, LEAST_POINTS = 30_000, 100
# A mask with a smaller share of air, such as an abdomen's, holds no lung to judge by.
LEAST_AIR = 0.03
NO_OVERLAP_HU = 1000.0  # tissue against air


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


def similarity(fixed: Scan, moving: Scan, deformation: Deformation | None) -> float:
    """The correlation of vessel-scale features, away from the mask's edge, which always fits."""
    points = fixed.sample(JUDGE_POINTS, torch.Generator().manual_seed(0), level=CORE)
    # So does the pleura, inside a mask that holds more than the lungs.
    if fixed.is_ct and (in_lung := fixed.is_deep_in_air(points)).sum() > LEAST_AIR * len(points):
        points = points[in_lung]
    mapped = points + deformation.displacement(points) if deformation else points
    seen = moving.sees(mapped)
    if seen.sum() < LEAST_POINTS:
        return 0.0
    return float(
        correlation(
            fixed.features(JUDGE_BLUR_MM)(points[seen]),
            moving.features(JUDGE_BLUR_MM)(mapped[seen]),
        )
    )


def body_residual(fixed: Scan, moving: Scan, deformation: Deformation | None) -> float:
    """The mean difference in HU, at the bodies' blur, in what both show outside the lungs."""
    assert fixed.body and moving.body
    body = fixed.body
    points = body.points((body.inside > 0.5) & (body.lungs < 0.1), JUDGE_POINTS)
    mapped = points + deformation.displacement(points) if deformation else points
    seen = fixed.sees(points) & moving.sees(mapped)
    differences = body.hu_at(points[seen]) - moving.body.hu_at(mapped[seen])
    return float(differences.abs().mean()) if seen.sum() >= LEAST_POINTS else NO_OVERLAP_HU
