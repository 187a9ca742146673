"""How well two scans agree: the loss that the fits minimise, and the score that judges them."""

from typing import NamedTuple

import torch
from torch import Tensor

from lipreg.fields.deformation import Deformation
from lipreg.fields.filters import blur, coarsened
from lipreg.geometry import Grid
from lipreg.registration.problem import Problem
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
    return torch.addcmul(residuals.new_ones(()), residuals, residuals).sqrt()


def mismatch(residuals: Tensor) -> Tensor:
    return point_costs(residuals).mean()


def correlation(a: Tensor, b: Tensor) -> Tensor:
    a, b = a - a.mean(), b - b.mean()
    return (a * b).sum() / (a.norm() * b.norm()).clamp(min=1e-12)


def local_correlation(a: Tensor, b: Tensor, weight: Tensor, grid: Grid, sigma_mm: float) -> Tensor:
    """Of two images of contrast on `grid`, in a weighted Gaussian window round each voxel."""
    sparse = coarsened(grid, sigma_mm)
    ab, aa, bb = (blur(x * y * weight, grid, sigma_mm, sparse) for x, y in ((a, b), (a, a), (b, b)))
    return blur(ab / (aa * bb).sqrt().clamp(min=1e-6), sparse, 0.0, grid)


def draw_batches(weights: Tensor, steps: int, size: int, generator: torch.Generator) -> Tensor:
    """(steps, size) sorted indices, stratified, each index as likely as its weight."""
    edges = weights.double().cpu().cumsum(0).to(weights.device)  # a GPU's order of adding varies
    offsets = torch.rand(steps, size, generator=generator).to(edges)
    quantiles = (offsets + torch.arange(size, device=edges.device)) * (edges[-1] / size)
    return torch.searchsorted(edges, quantiles).clamp(max=len(weights) - 1)


class Match(NamedTuple):
    """The features of both scans at (N, 3) points of the fixed one."""

    points: Tensor
    wanted: Tensor
    found: Tensor

    def similarity(self, chosen: Tensor | slice = slice(None)) -> float:
        wanted, found = self.wanted[chosen], self.found[chosen]
        return float(correlation(wanted, found)) if len(wanted) >= LEAST_POINTS else 0.0


def match(problem: Problem, deformation: Deformation, blur_mm: float, *, is_broad: bool) -> Match:
    """Away from the mask's edge, which always fits. Unless `is_broad`, a CT counts by its lung."""
    fixed, moving = problem.fixed, problem.moving
    points = fixed.sample(JUDGE_POINTS, torch.Generator().manual_seed(0), level=CORE)
    # So does the pleura, inside a mask that holds more than the lungs.
    if fixed.is_ct and not is_broad:
        in_lung = fixed.is_deep_in_air(points)
        points = points[in_lung] if in_lung.sum() > LEAST_AIR * len(points) else points
    mapped = points + deformation.displacement(points)
    compared = problem.compared(points, mapped) & moving.in_box(mapped)
    points, mapped = points[compared], mapped[compared]
    features = [fixed.features(blur_mm)(points)[:, 0], moving.features(blur_mm)(mapped)[:, 0]]
    # A soft field can match the few strong edges of any two bodies, so faint detail counts alike.
    if is_broad and len(points):
        features = [(values / (values.abs().median() + 1e-6)).tanh() for values in features]
    return Match(points, *features)


def body_residual(fixed: Scan, moving: Scan, deformation: Deformation) -> float:
    """The mean difference in HU, at the bodies' blur, in what both show outside the lungs."""
    assert fixed.body and moving.body
    body = fixed.body
    points = body.points((body.inside > 0.5) & (body.lungs < 0.1), JUDGE_POINTS)
    mapped = points + deformation.displacement(points)
    seen = fixed.sees(points) & moving.sees(mapped)
    differences = body.hu_at(points[seen]) - moving.body.hu_at(mapped[seen])
    return float(differences.abs().mean()) if seen.sum() >= LEAST_POINTS else NO_OVERLAP_HU
