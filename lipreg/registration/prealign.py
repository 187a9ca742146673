"""A first alignment of two masks: a shift, and a scale along each LPS axis."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from lipreg.registration.scan import Scan

POINTS = 8192
SEARCH_STEP_MM = 15.0


def prealign(fixed: Scan, moving: Scan, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """(3,) `scale` and `shift`, such that a fixed point x lies near scale * x + shift.

    It matches centroids and spreads. These mislead along an axis on which the field of view cuts
    a mask, so there it keeps the scale at 1 and searches for the shift.
    """
    source, target = fixed.sample(POINTS, generator), moving.sample(POINTS, generator)
    cut = _cut_axes(fixed, source) | _cut_axes(moving, target)

    def match(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        scale = (b.std(0) / a.std(0)).clamp(0.5, 2).where(~cut, 1.0)
        return scale, b.mean(0) - scale * a.mean(0)

    if not cut.any():
        return match(source, target)

    def shared(scale: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """The points of each mask that the other scan has in view."""
        a, b = moving.sees(source * scale + shift), fixed.sees((target - shift) / scale)
        return source[a], target[b]

    def refined(shift: Tensor) -> tuple[float, Tensor, Tensor]:
        scale = torch.ones_like(shift)
        for _ in range(3):
            a, b = shared(scale, shift)
            if max(len(a), len(b)) < POINTS / 4 or min(len(a), len(b)) < 100:
                return -1.0, scale, shift
            scale, shift = match(a, b)
        overlap = (
            moving.coverage(a * scale + shift).mean() + fixed.coverage((b - shift) / scale).mean()
        )
        return float(overlap), scale, shift

    centred = target.mean(0) - source.mean(0)
    ends = torch.stack([target.amin(0) - source.amin(0), target.amax(0) - source.amax(0)])
    choices = [
        np.linspace(low, high, 2 + min(int(abs(high - low) / SEARCH_STEP_MM), 15))
        if is_cut and abs(high - low) > SEARCH_STEP_MM
        else [centre]
        for (low, high), centre, is_cut in zip(ends.T.tolist(), centred.tolist(), cut, strict=True)
    ]
    starts = [centred, *map(centred.new_tensor, product(*choices))]
    _, scale, shift = max(map(refined, starts), key=lambda candidate: candidate[0])
    return scale, shift


def centroid_shift(fixed: Scan, moving: Scan, generator: torch.Generator) -> Tensor:
    """The plain start of the paper's baselines."""
    source, target = (scan.sample(100_000, generator).mean(0) for scan in (fixed, moving))
    return target - source


def _cut_axes(scan: Scan, points: Tensor) -> Tensor:
    """For each LPS axis, whether a good part of the mask ends at the edge of the view."""
    step = torch.eye(3, device=points.device) * 6
    lost = [~(scan.sees(points + axis) & scan.sees(points - axis)) for axis in step]
    return torch.stack(lost).float().mean(1) > 0.003
