"""A first alignment of two masks: a shift, and a scale along each LPS axis."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from lipreg.registration.scan import Scan

POINTS = 8192  # they place a centroid to about a millimetre
# The first network finds a shift of this size by itself. Long searches take longer steps.
SEARCH_STEP_MM, MAX_SEARCH_STEPS = 15.0, 15
MAX_SCALE = 2.0  # no breath doubles a lung's length
# A shift is worth trying if the scans then share a quarter of one mask, and some of the other.
MOSTLY_SHARED, BARELY_SHARED = POINTS / 4, 100
# A mask is cut along an axis if this share of it lies this near the edge of the view.
CUT_SHARE, CUT_REACH_MM = 0.003, 6.0


def prealign(fixed: Scan, moving: Scan, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """(3,) `scale` and `shift`, such that a fixed point x lies near scale * x + shift.

    It matches centroids and spreads. These mislead along an axis on which the field of view cuts
    a mask, so there it keeps the scale at 1 and searches for the shift.
    """
    source, target = fixed.sample(POINTS, generator), moving.sample(POINTS, generator)
    cut = _cut_axes(fixed, source) | _cut_axes(moving, target)

    def match(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        scale = (b.std(0) / a.std(0)).clamp(1 / MAX_SCALE, MAX_SCALE).where(~cut, 1.0)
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
            if max(len(a), len(b)) < MOSTLY_SHARED or min(len(a), len(b)) < BARELY_SHARED:
                return -1.0, scale, shift
            scale, shift = match(a, b)
        overlap = (
            moving.coverage(a * scale + shift).mean() + fixed.coverage((b - shift) / scale).mean()
        )
        return float(overlap), scale, shift

    centred = target.mean(0) - source.mean(0)
    ends = torch.stack([target.amin(0) - source.amin(0), target.amax(0) - source.amax(0)])
    choices = [
        np.linspace(low, high, 2 + min(int(abs(high - low) / SEARCH_STEP_MM), MAX_SEARCH_STEPS))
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
    step = torch.eye(3, device=points.device) * CUT_REACH_MM
    lost = [~(scan.sees(points + axis) & scan.sees(points - axis)) for axis in step]
    return torch.stack(lost).float().mean(1) > CUT_SHARE
