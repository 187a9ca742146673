"""The rigid and the affine method: the start, refined inside the masks."""

import numpy as np
import torch

from lipreg.fields.filters import blur
from lipreg.fields.rigid import rigid_part
from lipreg.fields.sampling import as_tensor, world_points
from lipreg.geometry import Volume, mapped
from lipreg.registration.problem import Fit, Problem
from lipreg.registration.scan import COARSE_BLUR_MM, Scan
from lipreg.registration.start.search import linear_fit
from lipreg.registration.start.sketch import Sketch

LEVELS = ((8.0, 3000, 8), (4.0, 10_000, 8), (2.0, 40_000, 8))  # blur in mm, points and steps
EDGE_MM, EDGE_GAIN = 3.0, 4.0  # the mask is widened, to take in the edge that it follows
MARGIN_MM = 500.0  # round the fixed image; so far the lattice holds an affine map's stretch


def fit_linear(affine: bool, problem: Problem) -> Fit:
    fixed, moving = _sketch(problem.fixed, masked=True), _sketch(problem.moving, masked=False)
    centre = fixed.centre
    start = problem.start.matrix if affine else rigid_part(problem.start.matrix, centre)
    maps, losses = as_tensor(start, problem.device)[None], []
    for blur_mm, count, steps in LEVELS:
        fit, scores = linear_fit(fixed, moving, blur_mm, count), []
        for _ in range(steps):
            scores.append(fit.scores(maps))
            maps = fit.refined(maps, 1, affine=affine, shape_kept=0.0)
        losses.append((1 - torch.cat(scores)).tolist())
    matrix = maps[0].double().cpu().numpy()
    pose, voxels = rigid_part(matrix, centre), problem.fixed.voxels
    margin = np.ceil(MARGIN_MM / voxels.spacing)
    cell = voxels.subgrid(-margin, np.array(voxels.shape) - 1 + 2 * margin, (2, 2, 2))
    stretch = (np.linalg.inv(pose) @ matrix - np.eye(4)) * affine
    vectors = mapped(stretch, cell.corners()).reshape(2, 2, 2, 3).astype(np.float32)
    return Fit(Volume(vectors, cell), losses, [], pose=pose)


def _sketch(scan: Scan, *, masked: bool) -> Sketch:
    image, mask, grid = scan.coarse
    seen = scan.sees(world_points(grid, image.device).view(-1, 3)).view(grid.shape).float()
    wider = (EDGE_GAIN * blur(mask, grid, EDGE_MM, grid)).clamp_(max=1) if masked else None
    return Sketch(image, seen, grid, COARSE_BLUR_MM, wider)
