"""The two ways in which the refinement compares the images."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from lipreg.fields.filters import blur, coarsened, local_contrast
from lipreg.fields.jacobians import damped_inverse, gradients_on
from lipreg.fields.sampling import Sampler
from lipreg.registration.body import BLUR_MM
from lipreg.registration.default.refinement import Comparison, Field, Level
from lipreg.registration.problem import Problem
from lipreg.registration.scan import REACH

# Where the mask's coverage lies between these, a point belongs to its rim.
RIM_FROM, RIM_TO = 0.4, 0.995
# A layer's points gain their weight between these shares of it.
FADE_FROM, FADE_TO = 0.4, 0.9
# Contrast in this window counts twice, as organs differ by little. The scale spans air to blood.
SOFT_TISSUE_HU, SCALE_HU = (-150.0, 250.0), 1100.0
# From this blur on, a layer is compared on voxels of twice the size.
HALVED_FROM_MM = 4.0
UNWARP_DAMPING = 0.02
# Round a layer: for its images, and for its field, as the wall may yet move outwards.
MARGIN_MM, LATTICE_MARGIN_MM = 6.0, 18.0


def in_lungs(problem: Problem, level: Level) -> Comparison:
    """Each scan's own features, inside the fixed scan's mask."""
    fixed, moving = problem.fixed, problem.moving

    def counted(points: Tensor, mapped: Tensor) -> Tensor:
        coverage, seen = fixed.coverage(points), fixed.sees(points) & moving.sees(mapped)
        return seen * (coverage > RIM_FROM) * torch.where(coverage > RIM_TO, 1.0, level.rim)

    features = (scan.features(level.blur_mm) for scan in (fixed, moving))
    return Comparison(next(features), next(features), fixed.coverage, counted)


class Layer:
    """A part of the fixed body that moves as one. `floor` is the contrast that counts as noise.

    The moving image is pulled onto it before any blur. So one mask serves both images, and what
    slides past the layer is never mixed into it.
    """

    def __init__(self, problem: Problem, mask: Tensor, floor: float) -> None:
        self.problem, self._floor = problem, floor
        fixed, self._moving = problem.bodies
        part, box = fixed.around(mask, MARGIN_MM)
        self.grid = fixed.around(mask, LATTICE_MARGIN_MM)[0].grid
        self._fixed = replace(part, inside=mask[box].contiguous())

    def compare(self, field: Field, level: Level) -> Comparison:
        halved = level.blur_mm >= HALVED_FROM_MM
        fixed, moving = (
            (self._fixed.halved, self._moving.halved) if halved else (self._fixed, self._moving)
        )
        grid, gradients = fixed.grid, gradients_on(*field)
        pulled = moving.pulled(field.on(grid).vectors, grid)
        sigma = math.sqrt(max(level.blur_mm**2 - (BLUR_MM * (1 + halved)) ** 2, 0))
        onto = coarsened(grid, level.blur_mm)
        share = blur(fixed.inside, grid, sigma, onto) if sigma else fixed.inside

        def features(hu: Tensor) -> Sampler:
            tone = hu.clamp(*SOFT_TISSUE_HU).add_(hu).div_(SCALE_HU)
            if sigma:
                tone = blur(tone.mul_(fixed.inside), grid, sigma, onto).div_(share.clamp(min=1e-3))
            return Sampler(
                local_contrast(tone, share, onto, REACH * level.blur_mm, self._floor)[None], onto
            )

        shares = Sampler(share[None], onto)

        def coverage(points: Tensor) -> Tensor:
            return shares(points)[:, 0]

        def counted(points: Tensor, mapped: Tensor) -> Tensor:
            seen = self.problem.fixed.sees(points) & self.problem.moving.sees(mapped)
            return seen * ((coverage(points) - FADE_FROM) / (FADE_TO - FADE_FROM)).clamp(0, 1)

        unwarp = damped_inverse(gradients, UNWARP_DAMPING)
        return Comparison(features(fixed.hu), features(pulled), coverage, counted, unwarp)
