"""Where the wall's fit starts. Ribs repeat, so a poor start settles on the wrong one."""

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.sampling import Sampler, as_tensor
from lipreg.geometry import Grid
from lipreg.registration.body import Body
from lipreg.registration.default.refinement import Field
from lipreg.registration.problem import Problem

# The ribs are sought along the body's axis, in these steps and this far from the lungs' shift.
SEARCH_STEP_MM, SEARCH_MM = 3.0, 60.0
POINTS = 4000  # enough to fit an affine map, or to score a field
LEAST_SPREAD_MM = 0.02  # keeps the slopes of a flat lung finite
BONE_HU = 100.0
# A point counts as no further off than the first, and as the second where the moving scan ends.
MOST_MISS_HU, UNSEEN_HU = 300.0, 120.0


class WallPoints:
    """Points of the wall, half of them in bone, by which its starts are found and compared."""

    def __init__(self, problem: Problem, wall: Tensor) -> None:
        self._problem, (body, self._moving) = problem, problem.bodies
        masks = wall > 0.5, (wall > 0.5) & (body.hu > BONE_HU)
        points = torch.cat([body.points(mask, POINTS // 2) for mask in masks])
        self._points = points[problem.shows(points)]
        self._wanted = body.hu_at(self._points)

    def starts(self, along: Field) -> list[Field]:
        """`along` with the organs, with them across the body's axis alone, and as the scans lie."""
        found = [self._held_back(along), along]
        if 2 * self._problem.moving.sees(self._points).sum() > len(self._points):
            found.append(Field(torch.zeros_like(along.vectors), along.grid))
        return found

    def miss(self, field: Field) -> float:
        return float(self._misses((self._points + Sampler(*field)(self._points))[None]))

    def _held_back(self, field: Field) -> Field:
        """`field`, with one shift along the body's axis in place of its own motion."""
        device = self._points.device
        axis, vectors = as_tensor(field.grid.direction[:, 0], device), Sampler(*field)(self._points)
        along = vectors @ axis
        shifts = along.mean() + as_tensor(
            np.arange(-SEARCH_MM, SEARCH_MM + 1, SEARCH_STEP_MM), device
        )
        misses = self._misses(self._points + vectors + (shifts[:, None] - along)[..., None] * axis)
        change = shifts[misses.argmin()] - torch.tensordot(axis, field.vectors, 1)
        return Field(field.vectors + axis[:, None, None, None] * change, field.grid)

    def _misses(self, mapped: Tensor) -> Tensor:
        """The mean HU apart, for each row of (rows, N, 3) places of the points."""
        found = self._moving.hu_at(mapped.view(-1, 3)).view(len(mapped), -1)
        seen = self._problem.moving.sees(mapped.view(-1, 3)).view_as(found)
        return (found - self._wanted).abs().clamp(max=MOST_MISS_HU).where(seen, UNSEEN_HU).mean(1)


def affine_part(body: Body, field: Field, grid: Grid) -> Field:
    """The affine field nearest to `field` in the lungs. Far from them, the field itself is wild."""
    points = body.points(body.lungs > 0.5 * body.lungs.max(), POINTS)
    return field.trend(points, grid, LEAST_SPREAD_MM)
