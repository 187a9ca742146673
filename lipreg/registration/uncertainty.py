"""The error to expect at each point, from signs that the images and the field show there.

The weights were fitted to known errors. docs/uncertainty.md has the data and the calibration.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.deformation import Deformation
from lipreg.fields.filters import blur, coarsened, local_contrast
from lipreg.fields.jacobians import cross, determinant, dot, gradients_on
from lipreg.fields.sampling import Sampler, world_points
from lipreg.geometry import Grid, Volume
from lipreg.registration.problem import Problem

SPACING_MM = 6.0
REACH_MM, FLOOR = 3.0, 0.07  # of the local contrast that is compared
NEAR_MM, WINDOW_MM, FAR_MM = 4.0, 8.0, 15.0  # the blurs over which signs are gathered
NOISE = 0.02  # the squared contrast below which two images neither agree nor differ
LEAST_STIFFNESS = 2e-6  # what bending lends a point that the images do not hold
BEYOND_MM, MOST_MM = 4.0, 30.0


class Signs(NamedTuple):
    looseness: Tensor  # from the inverse of the images' Hessian: 1 where they do not hold a point
    unevenness: Tensor  # of the log of the volume change, which is smooth in tissue
    mismatch: Tensor  # the share of the local contrast that differs
    blind: Tensor  # the share of the surroundings that is out of view or has no counterpart
    unfitted: Tensor  # 1 outside the body or the mask, and well inside what has no counterpart


def expected_errors(problem: Problem, deformation: Deformation) -> Volume:
    """In mm, on coarse voxels of the fixed image."""
    signs, grid = read_signs(problem, deformation)
    voxel_mm = problem.voxel_mm
    mm = (
        signs.looseness**0.25 * (0.5 * voxel_mm + 21 * signs.unevenness)
        + 7.4 * (2 / voxel_mm) ** 0.5 * signs.mismatch**2
        + 3 * (signs.blind**4 + signs.unfitted)
    )
    inner = np.nan_to_num(mm.cpu().numpy(), nan=MOST_MM)
    # Beyond the voxels nothing was fitted, and the border's values continue.
    values = np.pad(inner, 1, "edge") + np.pad(np.zeros_like(inner), 1, constant_values=BEYOND_MM)
    # As it is saved, so that a loaded result gives the same values.
    values = values.clip(max=MOST_MM).astype(np.float16).astype(np.float32)
    return Volume(values, grid.subgrid((-1, -1, -1), 1, values.shape))


def read_signs(problem: Problem, deformation: Deformation) -> tuple[Signs, Grid]:
    images, mask, fine = _images(problem, deformation)
    grid = coarsened(fine, SPACING_MM)

    def near(values: Tensor, sigma_mm: float = NEAR_MM) -> Tensor:
        return blur(values, fine, sigma_mm, grid)

    def spread(values: Tensor, sigma_mm: float) -> Tensor:
        return blur(values, grid, sigma_mm, grid)

    points = world_points(grid, problem.device).view(-1, 3)
    vectors = deformation.on(grid, problem.device)
    compared = problem.compared(points, points + vectors.flatten(1).T).view(grid.shape).float()
    a, b = in_parallel(
        lambda image: local_contrast(image, torch.ones_like(image), fine, REACH_MM, FLOOR), images
    )
    apart, both = (spread(near(v) * compared, WINDOW_MM) for v in ((a - b) ** 2, a * a + b * b))

    # A slope counts only as far as both images have it, so noise holds nothing.
    first, second = (
        torch.gradient(near(v, REACH_MM), spacing=grid.spacing.tolist()) for v in (a, b)
    )
    products = {
        (i, j): spread((first[i] * second[j] + first[j] * second[i]) * compared, WINDOW_MM) / 2
        for i in range(3)
        for j in range(i + 1)
    }
    hessian = [[products[max(i, j), min(i, j)] for j in range(3)] for i in range(3)]
    cofactors = [cross(hessian[axis - 2], hessian[axis - 1]) for axis in range(3)]
    minors = sum(cofactors[axis][axis].clamp(min=0) for axis in range(3))
    stiffness = dot(hessian[0], cofactors[0]).clamp(min=0) / (minors + LEAST_STIFFNESS**2)

    swelling = determinant(gradients_on(vectors, grid)).clamp(min=0.05).log()
    unfitted = (1 - 2 * near(mask)).clamp(min=0)
    if problem.unmatched:
        unfitted = unfitted.maximum(spread(problem.unmatched_on(grid), SPACING_MM) ** 8)
    return Signs(
        looseness=LEAST_STIFFNESS / (stiffness + LEAST_STIFFNESS),
        unevenness=spread((swelling - spread(swelling, FAR_MM)).abs(), WINDOW_MM),
        mismatch=apart / (both + NOISE),
        blind=spread(1 - compared, FAR_MM) * (0.5 + 0.5 * spread(1 - compared, NEAR_MM)),
        unfitted=unfitted,
    ), grid


def _images(problem: Problem, deformation: Deformation) -> tuple[list[Tensor], Tensor, Grid]:
    """The fixed image and the warped moving one, what was fitted of them, and their grid."""
    if problem.is_whole:
        fixed, moving = problem.bodies
        pulled = moving.pulled(deformation.on(fixed.grid, problem.device), fixed.grid)
        return [fixed.tones.tone(fixed.hu), moving.tones.tone(pulled)], fixed.inside, fixed.grid
    (image, mask, grid), (other, _, other_grid) = problem.fixed.coarse, problem.moving.coarse
    points = world_points(grid, problem.device).movedim(-1, 0) + deformation.on(
        grid, problem.device
    )
    return (
        [image, Sampler(other[None], other_grid)(points.flatten(1).T).view(grid.shape)],
        mask,
        grid,
    )
