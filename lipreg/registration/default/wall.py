"""Where the organs end and the wall begins: first by the anatomy, and then by the motion."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.anatomy.cage import find_cage, find_cavity
from lipreg.cores import in_parallel
from lipreg.fields.filters import blur, coarsened, resize_volume
from lipreg.fields.sampling import as_tensor, world_points
from lipreg.geometry import Volume
from lipreg.registration.body import SPACING_MM, Body
from lipreg.registration.default.refinement import Field
from lipreg.registration.problem import Problem

CAGE_VOXEL_MM = 4.0
# A difference is weighed against the first, and counts no more beyond the second. In HU.
NOISE_HU, MISMATCH_HU, CLIP_HU = 40.0, 160.0, 400.0
# Blurs in mm, along the body's axis and across it. The wall is straightest the way organs slide.
EVIDENCE_BLUR_MM = np.array([4.0, 2.0, 2.0])
# Further than about this from a lung, nothing shows the wall sharply, so it is straightened more.
PIN_MM, PIN_GAIN = 8.0, 5.0
# Each round moves the wall by up to a voxel, pulled by the images and, weakly, by its start.
ROUNDS, START_WEIGHT, SHARPNESS = 6, 0.05, 3.3
LUNG_GAIN = 2.0  # a voxel that is half lung lies inside the wall
MARGIN_MM = 21.0  # round the start, for the wall to move and fade in
# A jump up to the first is the two fits' error, and is closed. From the second on, all of it stays.
STICKS_TO_MM, SLIDES_FROM_MM = 1.0, 2.5
# The jump is taken in this band round the wall, and fades by this blur. The gain makes it whole.
SEAM_BAND_MM, SEAM_BLUR_MM, SEAM_GAIN = 3.0, 6.0, 2.8
ORGANS_SHARE = 0.25  # of the closing; vessels place the lungs better than muscle places the wall
VIEW_MM = 8.0  # how finely the edge of the moving scan's view is followed


class Style(NamedTuple):
    """How the wall is smoothed, everywhere and far from a lung, and how hard the images pull it."""

    blur_mm: np.ndarray
    free_blur_mm: np.ndarray
    evidence_weight: float


# The lungs place a wall well. Without them its start is only a guess, so the images decide.
BY_LUNGS = Style(np.array([8.0, 4.5, 4.5]), np.array([16.0, 1.0, 1.0]), 0.4)
BY_MOTION = Style(np.array([8.0, 2.5, 2.5]), np.array([4.0, 1.0, 1.0]), 1.0)


class Anatomical(NamedTuple):
    """Soft masks on the body's grid."""

    cage: Tensor
    bone: Tensor


def anatomical_wall(body: Body) -> Anatomical | None:
    grid = coarsened(body.grid, CAGE_VOXEL_MM)
    parts = body.hu, body.lungs, body.inside
    hu, lungs, inside = (blur(part, body.grid, 0.0, grid).cpu().numpy() for part in parts)
    if lungs.any():
        found = find_cage(hu, lungs > 0.5, inside > 0.5, grid.spacing)
    else:
        found = find_cavity(hu if body.tones.is_ct else None, inside > 0.5, grid.spacing)
    if found is None:
        return None
    cage, bone = (as_tensor(mask, body.hu.device) for mask in found)
    cage = _sharpened(blur(cage, grid, CAGE_VOXEL_MM, body.grid) - 0.5).maximum(body.lungs)
    return Anatomical(cage, blur(bone, grid, 0.0, body.grid) * (1 - body.lungs))


def corrected_wall(
    problem: Problem, start: Anatomical, organs: Field, wall: Field, style: Style
) -> Volume:
    """The mm inside the wall, as far as the blur reaches.

    Each voxel goes to the layer that explains it better. Lung stays inside and bone outside.
    """
    whole, moving = problem.bodies
    box = whole.box_round(start.cage, MARGIN_MM)
    fixed = whole.crop(box)
    start = Anatomical(start.cage[box].contiguous(), start.bone[box])
    clip = CLIP_HU if fixed.tones.is_ct else np.inf
    grid, wanted = fixed.grid, fixed.hu.clamp(-clip, clip)

    def mismatch(field: Field) -> Tensor:
        found = moving.pulled(field.on(grid).vectors, grid).clamp_(-clip, clip)
        apart = found.sub_(wanted).clamp_(-MISMATCH_HU, MISMATCH_HU)
        return apart.div_(NOISE_HU).square_().log1p_()

    def seen(field: Field) -> Tensor:
        points = world_points(sparse, problem.device)
        mapped = points + field.on(sparse).vectors.movedim(0, -1)
        return problem.compared(points.view(-1, 3), mapped.reshape(-1, 3)).view(sparse.shape)

    sparse = coarsened(grid, VIEW_MM)
    both = blur((seen(wall) & seen(organs)).float(), sparse, 0.0, grid)
    by_wall, by_organs = in_parallel(mismatch, (wall, organs))
    evidence = blur(by_wall.sub_(by_organs).mul_(both), grid, EVIDENCE_BLUR_MM, grid)
    pull = style.evidence_weight * evidence + START_WEIGHT * (start.cage - 0.5) - 0.5
    least, most = (LUNG_GAIN * fixed.lungs).clamp_(max=1), (1 - start.bone) * fixed.inside
    pinned = (PIN_GAIN * blur(fixed.lungs, grid, PIN_MM, grid)).clamp_(max=1)

    def smoothed(inside: Tensor) -> Tensor:
        near = blur(inside, grid, style.blur_mm, grid)
        return blur(near, grid, style.free_blur_mm, grid).lerp_(near, pinned)

    share = smoothed(start.cage)
    for _ in range(ROUNDS):
        share = smoothed(_sharpened(share.add_(pull)).minimum(most).maximum(least))
    depth = float(style.blur_mm[1]) * torch.special.ndtri(share.clamp_(1e-3, 1 - 1e-3))
    return Volume(depth.cpu().numpy(), grid)


def without_seam(organs: Field, wall: Field, depth: Volume) -> tuple[Field, Field]:
    """Two fields on one grid, drawn together where they differ too little to be sliding."""
    grid = organs.grid
    mm = resize_volume(depth, grid, organs.vectors.device)[None]
    band = mm.div_(SEAM_BAND_MM).square_().neg_().exp_()
    sums = torch.cat([band, band * (organs.vectors - wall.vectors)])
    total, *parts = (blur(part, grid, SEAM_BLUR_MM, grid) for part in sums)
    jump = torch.stack(parts).div_(total.clamp(min=1e-3))
    length = jump.square().sum(0).sqrt()
    closed = ((SLIDES_FROM_MM - length) / (SLIDES_FROM_MM - STICKS_TO_MM)).clamp_(0, 1)
    jump.mul_(closed.mul_(total.mul_(SEAM_GAIN).clamp_(max=1)))
    inner, outer = organs.vectors - ORGANS_SHARE * jump, wall.vectors + (1 - ORGANS_SHARE) * jump
    return Field(inner, grid), Field(outer, grid)


def deeper_than(mm: Tensor, least_mm: float) -> Tensor:
    """A soft mask of where a depth exceeds `least_mm`."""
    return ((mm - least_mm) / SPACING_MM + 0.5).clamp_(0, 1)


def _sharpened(excess: Tensor) -> Tensor:
    return excess.mul_(SHARPNESS).add_(0.5).clamp_(0, 1)
