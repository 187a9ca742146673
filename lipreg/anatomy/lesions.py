"""Solid lesions in a CT of lungs, as balls. A thick fork of vessels can pass for one.

A lesion is where the blurred image curves down in every direction, which it does not along a
vessel or the chest wall. Rays from such a place then find the lesion's edge.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.filters import blur, coarsened
from lipreg.fields.jacobians import squeeze
from lipreg.fields.sampling import Sampler, as_tensor, points_at
from lipreg.geometry import Grid

BLURS_MM, RADIUS_PER_BLUR = (1.5, 2.3, 3.5, 5.2, 7.8, 11.7), 2.0
# The image runs from 0 in air to 1 in blood. These hold for a seed, and for a lesion's core.
LEAST_SEED, LEAST_CURVATURE, SOLID = 0.45, 0.06, 0.7
NEAR_LUNG = 0.08  # of the blurred mask
RAYS, RAY_STEPS, RAY_REACH = 48, 10, 2.0  # the reach is in radii
RECENTRINGS, REWEIGHTINGS, ON_EDGE = 2, 3, 0.2  # the last is a share of the radius
LEAST_RADIUS_MM, LEAST_VOXELS = 1.5, 1.3  # in a radius; one bright voxel is round too
SHELLS = 4
MOST_THROUGH = 0.13  # of the lines through its centre; more stay solid in a vessel
# The least product of curvature and roundness at this radius. Few forks are larger, so it falls.
LEAST_SCORE, FORK_MM, NO_FORK_MM = 0.03, 4.0, 10.0
SAME_BALL = 1.3  # a ball that lies within this many radii of a better one's centre repeats it


class Balls(NamedTuple):
    """A score is the product of curvature and roundness, raised for balls larger than a fork."""

    centres: Tensor  # (N, 3)
    radii: Tensor
    scores: Tensor

    def only(self, chosen: Tensor | list[int]) -> "Balls":
        return Balls(*(values[chosen] for values in self))


def find_lesions(image: Sampler, coarse: tuple[Tensor, Tensor, Grid], voxel_mm: float) -> Balls:
    """`coarse` has the `image` at the first blur, the lungs' soft mask, and their grid."""
    balls = Balls(*map(torch.cat, zip(*_seeds(*coarse), strict=True)))
    if not len(balls.radii):
        return balls
    directions = as_tensor(_DIRECTIONS, balls.radii.device)
    for _ in range(RECENTRINGS):
        lengths, ends, _ = _cast(image, balls, directions)
        balls = _fitted(balls, directions, lengths, ends)
    lengths, ends, core = _cast(image, balls, directions)
    on_edge = ends & ((lengths / balls.radii[:, None] - 1).abs() < ON_EDGE)
    # 1 if the edge is the ball's all round, and 0 if it is not met along some axis.
    spread = (directions.T * on_edge[:, None]) @ directions * (3 / RAYS)
    roundness = -squeeze(spread.movedim(0, -1))
    scores = balls.scores * roundness * (balls.radii.clamp(max=NO_FORK_MM) / FORK_MM).sqrt()
    through = (~(ends[:, : RAYS // 2] | ends[:, RAYS // 2 :])).float().mean(1)
    passed = (core > SOLID) & (through < MOST_THROUGH) & (scores > LEAST_SCORE)
    balls = balls._replace(scores=scores).only(passed & (balls.radii > LEAST_VOXELS * voxel_mm))
    return _distinct(balls.only(balls.scores.argsort(descending=True, stable=True)))


def solid_shares(image: Sampler, balls: Balls) -> Tensor:
    """How much of each ball is solid."""
    # Shells of equal volume.
    depths = ((np.arange(SHELLS) + 0.5) / SHELLS) ** (1 / 3)
    offsets = as_tensor(np.outer(depths, _DIRECTIONS).reshape(-1, 3), balls.radii.device)
    values = image((balls.centres[:, None] + balls.radii[:, None, None] * offsets).view(-1, 3))
    solid = ((values - LEAST_SEED) / (SOLID - LEAST_SEED)).clamp_(0, 1)
    return solid.view(-1, len(offsets)).mean(1)


def _seeds(image: Tensor, mask: Tensor, grid: Grid) -> Iterator[Balls]:
    """For each blur, the places that curve down in every direction. That curvature is the score."""
    for before, sigma in zip((BLURS_MM[0], *BLURS_MM), BLURS_MM, strict=False):
        if more := math.sqrt(sigma**2 - before**2):
            source, grid = grid, coarsened(grid, sigma)
            image, mask = (blur(values, source, more, grid) for values in (image, mask))
        voxels = ((image > LEAST_SEED) & (mask > NEAR_LUNG))[1:-1, 1:-1, 1:-1].nonzero() + 1
        # Differences over a voxel blur the image a little more.
        scale = sigma**2 + grid.voxel_volume ** (2 / 3) / 3
        voxels, hessian = _bulges(image, grid, voxels, LEAST_CURVATURE / scale)
        curvatures = -scale * squeeze(hessian)
        kept = curvatures > LEAST_CURVATURE
        radii = torch.full_like(curvatures[kept], RADIUS_PER_BLUR * sigma)
        yield Balls(points_at(grid, voxels[kept]), radii, curvatures[kept])


def _bulges(image: Tensor, grid: Grid, voxels: Tensor, least: float) -> tuple[Tensor, Tensor]:
    """Those of (N, 3) inner voxels that curve down by `least` along each of the grid's axes.

    With each comes minus its Hessian, as (3, 3, N).
    """
    values, strides, mm = image.flatten(), image.stride(), grid.spacing.tolist()

    def bulge(at: Tensor, step: int) -> Tensor:
        before, here, after = (values.index_select(0, at + n * step) for n in (-1, 0, 1))
        return 2 * here - before - after

    at = (voxels * voxels.new_tensor(strides)).sum(1)
    for stride, length in zip(strides, mm, strict=True):
        (kept,) = (bulge(at, stride) > least * length**2).nonzero(as_tuple=True)
        at, voxels = at[kept], voxels[kept]
    hessian = values.new_empty(3, 3, len(at))
    for i in range(3):
        hessian[i, i] = bulge(at, strides[i]) / mm[i] ** 2
        for j in range(i):
            mixed = bulge(at, strides[i] + strides[j]) - bulge(at, strides[i] - strides[j])
            hessian[i, j] = hessian[j, i] = mixed / (4 * mm[i] * mm[j])
    return voxels, hessian


def _cast(image: Sampler, balls: Balls, directions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(N, rays) mm to the edge, whether each ray found it, and the (N,) value of the core."""
    steps = torch.linspace(0, RAY_REACH, RAY_STEPS + 1, device=directions.device)
    offsets = balls.radii[:, None, None] * (directions[:, None] * steps[:, None]).view(-1, 3)
    values = image((balls.centres[:, None] + offsets).view(-1, 3)).view(-1, RAYS, len(steps))
    lowest, core = values.cummin(2).values, values[..., 1].mean(1)
    level = ((core + lowest[..., -1].quantile(0.2, 1)) / 2)[:, None, None]
    passed = ((lowest[..., :-1] - level) / lowest.diff().neg_().clamp(min=1e-6)).clamp_(0, 1)
    lengths = passed.sum(2) * balls.radii[:, None] * (RAY_REACH / RAY_STEPS)
    return lengths, lowest[..., -1] < level[..., 0], core


def _fitted(balls: Balls, directions: Tensor, lengths: Tensor, ends: Tensor) -> Balls:
    """By least squares that pass over the rays which follow a vessel."""
    terms = torch.cat([directions, torch.ones_like(directions[:, :1])], 1)
    excess, weights = lengths - balls.radii[:, None], ends.float()
    damping = torch.eye(4, device=terms.device) / 2
    for _ in range(REWEIGHTINGS):
        weighted = terms.T * weights[:, None]
        change = torch.linalg.solve(weighted @ terms + damping, weighted @ excess[..., None])[
            ..., 0
        ]
        radii = (balls.radii + change[:, 3]).clamp(min=LEAST_RADIUS_MM)
        weights = ends / (
            1 + ((excess - change @ terms.T) / (0.75 * ON_EDGE * radii[:, None])) ** 2
        )
    return Balls(balls.centres + change[:, :3], radii, balls.scores)


def _distinct(balls: Balls) -> Balls:
    """Of balls in order from the best."""
    centres, radii = (part.cpu().numpy() for part in balls[:2])
    kept: list[int] = []
    for row, (centre, radius) in enumerate(zip(centres, radii, strict=True)):
        reach = np.linalg.norm(centres[kept] - centre, axis=1) + radius
        if not (reach < SAME_BALL * radii[kept]).any():
            kept.append(row)
    return balls.only(kept)


def _even_directions() -> np.ndarray:
    """A spiral over half a sphere, and then the opposite of each."""
    turns = np.arange(RAYS // 2) + 0.5
    height, angle = turns / len(turns), turns * np.pi * (3 - math.sqrt(5))
    half = np.c_[np.sqrt(1 - height**2) * [np.cos(angle), np.sin(angle)]].T
    return np.r_[np.c_[half, height], -np.c_[half, height]]


_DIRECTIONS = _even_directions()
