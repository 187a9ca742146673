"""The two ways in which the refinement compares the images."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lipreg.fields.filters import blur, coarsened, local_contrast
from lipreg.fields.jacobians import damped_inverse, gradients_on
from lipreg.fields.sampling import Sampler
from lipreg.registration.body import Body
from lipreg.registration.default.refinement import Comparison, Field, Level
from lipreg.registration.problem import Problem
from lipreg.registration.tones import REACH

# Where the mask's coverage lies between these, a point belongs to its rim.
RIM_FROM, RIM_TO = 0.4, 0.995
# A layer's points gain their weight between these shares of it.
FADE_FROM, FADE_TO = 0.4, 0.9
# From this many times the body's own blur on, a layer is compared on voxels of twice the size.
HALVED_FROM = 2.6
UNWARP_DAMPING = 0.02  # keeps the inverse Jacobian finite where a young field folds
# Round a layer: for its images, and for its field, as the wall may yet move outwards.
MARGIN_MM, LATTICE_MARGIN_MM = 6.0, 18.0


def in_lungs(problem: Problem, level: Level, changed: Sampler | None = None) -> Comparison:
    """Each scan's own features, inside the fixed scan's mask and outside what has `changed`."""
    fixed, moving = problem.fixed, problem.moving

    def counted(points: Tensor, mapped: Tensor) -> Tensor:
        coverage, seen = fixed.coverage(points), problem.compared(points, mapped)
        if changed:
            seen &= changed(points)[:, 0] < 0.5
        return seen * (coverage > RIM_FROM) * torch.where(coverage > RIM_TO, 1.0, level.rim)

    wanted, found = (scan.features(level.blur_mm) for scan in (fixed, moving))
    return Comparison(wanted, found, fixed.coverage, counted)


class Layer:
    """A part of the fixed body that moves as one. `floor` is the contrast that counts as noise.

    The moving image is pulled onto it before any blur. So one mask serves both images, and what
    slides past the layer is never mixed into it.
    """

    def __init__(self, problem: Problem, mask: Tensor, floor: float) -> None:
        self.problem, self._floor = problem, floor
        fixed = problem.bodies[0]
        self.grid = fixed.grid.crop(fixed.box_round(mask, LATTICE_MARGIN_MM))
        matched = mask * (1 - problem.unmatched_on(fixed.grid)) if problem.unmatched else mask
        self._fixed = replace(fixed, inside=matched).crop(fixed.box_round(mask, MARGIN_MM))
        self._scales: dict[float, _Scale] = {}

    def compare(self, field: Field, level: Level) -> Comparison:
        if level.blur_mm not in self._scales:
            self._scales[level.blur_mm] = _Scale(self._fixed, level.blur_mm, self._floor)
        scale, moving = self._scales[level.blur_mm], self.problem.bodies[1]
        grid = scale.body.grid
        pulled = (moving.halved if scale.is_halved else moving).pulled(field.on(grid).vectors, grid)

        def counted(points: Tensor, mapped: Tensor) -> Tensor:
            seen = self.problem.compared(points, mapped)
            return seen * ((scale.coverage(points) - FADE_FROM) / (FADE_TO - FADE_FROM)).clamp(0, 1)

        unwarp = damped_inverse(gradients_on(*field), UNWARP_DAMPING)
        return Comparison(scale.wanted, scale.features(pulled), scale.coverage, counted, unwarp)


class _Scale:
    """A layer at one blur. Only what lies in the layer is blurred into it."""

    def __init__(self, layer: Body, blur_mm: float, floor: float) -> None:
        self.is_halved = blur_mm >= HALVED_FROM * layer.blur_mm
        self.body = body = layer.halved if self.is_halved else layer
        self._sigma = math.sqrt(max(blur_mm**2 - body.blur_mm**2, 0))
        self._grid, self._reach_mm, self._floor = (
            coarsened(body.grid, blur_mm),
            REACH * blur_mm,
            floor,
        )
        self._share = self._blurred(body.inside)
        self._shares = Sampler(self._share[None], self._grid)
        self.wanted = self.features(body.hu)

    def coverage(self, points: Tensor) -> Tensor:
        return self._shares(points)[:, 0]

    def features(self, hu: Tensor) -> Sampler:
        tone = self.body.tones.tone(hu)
        if self._sigma:
            tone = self._blurred(tone.mul_(self.body.inside)).div_(self._share.clamp(min=1e-3))
        contrast = local_contrast(tone, self._share, self._grid, self._reach_mm, self._floor)
        return Sampler(contrast[None], self._grid)

    def _blurred(self, values: Tensor) -> Tensor:
        return blur(values, self.body.grid, self._sigma, self._grid) if self._sigma else values
