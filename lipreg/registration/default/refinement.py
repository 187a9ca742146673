"""Gauss-Newton steps on a lattice: each sees the whole mask, where a network sees a batch."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.filters import resize
from lipreg.fields.jacobians import dot
from lipreg.fields.sampling import Sampler, world_points
from lipreg.geometry import Grid, Volume
from lipreg.registration.default.bending import Bending
from lipreg.registration.default.cell_points import CellPoints
from lipreg.registration.default.restraint import Restraint, Taut
from lipreg.registration.similarity import point_costs

# The weight of bending, in mm², for each unit of the residuals' variance.
RIGIDITY = 650.0
LEAST_VARIANCE = 0.005  # so that images without noise still get a smooth field


class Level(NamedTuple):
    blur_mm: float
    spacing_mm: float  # of the lattice
    steps: int
    point_mm3: float  # one point is compared in each such volume
    rim: float = 1.0  # the weight of points on the mask's rim
    rigidity: float = 1.0
    outside: float = 0.05  # its share outside the mask, so that one lung holds the other back less


class Field(NamedTuple):
    """A displacement as (3, *grid.shape) vectors."""

    vectors: Tensor
    grid: Grid

    @classmethod
    def affine(cls, matrix: np.ndarray, grid: Grid, device: torch.device) -> "Field":
        vectors = world_points(Grid(grid.shape, (matrix - np.eye(4)) @ grid.affine), device)
        return cls(vectors.movedim(-1, 0), grid)

    def on(self, grid: Grid) -> "Field":
        return Field(resize(self.vectors, self.grid, grid), grid)

    def trend(self, points: Tensor, grid: Grid, least_spread_mm: float) -> "Field":
        """The affine field nearest to this at (N, 3) points, flattened where they hardly spread."""
        vectors, centre = Sampler(*self)(points), points.mean(0)
        offsets, damping = points - centre, len(points) * least_spread_mm**2
        spread = offsets.T @ offsets + damping * torch.eye(3, device=points.device)
        slopes = torch.linalg.solve(spread, offsets.T @ vectors)
        affine = (world_points(grid, points.device) - centre) @ slopes + vectors.mean(0)
        return Field(affine.movedim(-1, 0).contiguous(), grid)

    def volume(self) -> Volume:
        return Volume(self.vectors.contiguous().movedim(0, -1).cpu().numpy(), self.grid)


class Comparison(NamedTuple):
    """The features of both images, and where they count."""

    wanted: Sampler
    found: Sampler
    coverage: Callable[[Tensor], Tensor]  # the share of the mask at (N, 3) points
    counted: Callable[[Tensor, Tensor], Tensor]  # the weight of points, and of where they go
    # If `found` was pulled through the field already: that field's inverse Jacobian at the nodes.
    unwarp: Tensor | None = None


def refine(
    images: Comparison,
    start: Field,
    level: Level,
    anchor: Tensor | None = None,
    restraint: Restraint | None = None,
) -> tuple[Field, list[float]]:
    """A better field, and the mismatch before each step.

    `anchor` is the stiffness with which each node is held where it starts.
    """
    (field, grid), unwarp = start, images.unwarp
    cells = CellPoints(images.coverage, grid, level.point_mm3, field.device)
    nodes = world_points(grid, field.device).movedim(-1, 0)
    inside = images.coverage(nodes.flatten(1).T).view(1, *grid.shape)
    bending = Bending(grid, inside, level.outside, level.rigidity)

    def target_in(mapped: Tensor, corners: Tensor) -> _Target:
        points = cells.spread(nodes, corners)
        counted = images.counted(points, cells.spread(mapped, corners))
        return _Target(corners, counted, *images.wanted.with_slopes(points))

    targets = in_parallel(partial(target_in, nodes + field), cells.chunks)
    weights = torch.cat([target.counted for target in targets])
    count = weights.sum().clamp(min=1e-6)
    # What the rim gives up goes to the core, so a mask that is all rim is fitted like any other.
    rigidity = RIGIDITY * level.rigidity * count / weights.count_nonzero().clamp(min=1)

    losses = []
    for _ in range(level.steps):
        change = field - start.vectors
        mapped = nodes + (field if unwarp is None else dot(unwarp.unbind(1), change))
        compare = partial(_compared, cells, images, mapped)
        shares, totals = zip(*in_parallel(compare, targets), strict=True)
        system, (loss, squares) = cells.collect(shares), torch.stack(totals).sum(0) / count
        gradient = system[:3] if unwarp is None else dot(unwarp, system[:3])
        hessian = _hessian(system[3:], unwarp)
        if anchor is not None:
            hessian.diagonal().add_(anchor[..., None])
            gradient.addcmul_(anchor, change)
        taut = restraint.taut(field) if restraint else []
        for springs in taut:
            gradient += springs.force()
        # The worse the images agree, the less they are trusted.
        weight = rigidity * (squares + LEAST_VARIANCE)
        field = field + bending.step(field, gradient, partial(_response, hessian, taut), weight)
        losses.append(loss)
    return Field(field, grid), torch.stack(losses).tolist()


class _Target(NamedTuple):
    """The fixed image at the points of some cells."""

    corners: Tensor
    counted: Tensor
    values: Tensor
    slopes: Tensor


def _compared(
    cells: CellPoints, images: Comparison, mapped: Tensor, target: _Target
) -> tuple[Tensor, Tensor]:
    """The corners' shares of the gradient and the Hessian, and the sums of costs and squares."""
    values, slopes = images.found.with_slopes(cells.spread(mapped, target.corners))
    # Each image's slope carries its own noise, so a mix is the better guide. Unless the moving
    # image was pulled, the motion has bent its slopes, and they count less.
    share = 0.65 if images.unwarp is None else 0.5
    residuals, slopes = values.sub_(target.values), slopes.lerp_(target.slopes, share)
    costs = point_costs(residuals)
    weighted = slopes * (target.counted / costs)
    terms = weighted * residuals, *(weighted[axis:] * slopes[axis] for axis in range(3))
    totals = torch.stack([costs, residuals.square_()]) @ target.counted
    return torch.cat([cells.shared(term) for term in terms]), totals


def _hessian(entries: Tensor, unwarp: Tensor | None) -> Tensor:
    """(3, 3, *shape), from the six entries on and above the diagonal."""
    hessian = torch.stack([entries[n] for n in (0, 1, 2, 1, 3, 4, 2, 4, 5)]).unflatten(0, (3, 3))
    if unwarp is not None:
        hessian = dot(unwarp[:, :, None], dot(hessian[:, :, None], unwarp))
    return hessian


def _response(hessian: Tensor, taut: list[Taut], change: Tensor) -> Tensor:
    """The force with which the images and the springs resist a change of the field."""
    force = dot(hessian, change)
    for springs in taut:
        force += springs.response(change)
    return force
