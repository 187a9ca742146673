"""Figures that describe a field: its volume change and its landmark error."""

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.deformation import Deformation
from lipreg.fields.figures import LandmarkErrors, VolumeChange
from lipreg.fields.jacobians import central_difference, determinant, differences, in_voxels
from lipreg.fields.sampling import CPU, as_tensor, empty, rows_of, slabs
from lipreg.geometry import Box, Grid, Volume
from lipreg.nn import full_precision


def boxed_determinant(
    deformation: Deformation, grid: Grid, device: torch.device = CPU
) -> tuple[Tensor, Box]:
    """det J in the box of `grid` that holds the lattice. Beyond, it repeats the nearest voxel."""
    box = grid.box_round(deformation.lattice.grid, 1)
    inner = grid.crop(box)
    result, lattice = empty(inner.shape, device), deformation.lattice
    lattice = lattice.crop(lattice.grid.box_round(inner, 0))
    with full_precision(CPU):
        steps = in_voxels(as_tensor(np.moveaxis(lattice.array, -1, 0)), grid)
    scaled = Deformation(Volume(steps.movedim(0, -1).numpy(), lattice.grid))
    for rows in slabs(inner, device):
        start = max(rows.start - 1, 0)
        vectors = scaled.on(rows_of(inner, slice(start, rows.stop + 1)), device)
        own = slice(rows.start - start, rows.stop - start)
        columns = [central_difference(vectors, 1)[:, own]]
        columns += [central_difference(vectors[:, own], axis) for axis in (2, 3)]
        result[rows] = determinant(columns)
    return result, box


def dense_determinant(deformation: Deformation, grid: Grid) -> Volume:
    inner, box = boxed_determinant(deformation, grid)
    margins = [(part.start, size - part.stop) for part, size in zip(box, grid.shape, strict=True)]
    return Volume(np.pad(inner.numpy(), margins, "edge"), grid)


def folded_voxels(deformation: Deformation, grid: Grid) -> int:
    """How often det J ≤ 0 by forward differences. Central ones step over a fold of one voxel."""
    count = 0
    for rows in slabs(grid):
        vectors = deformation.on(rows_of(grid, slice(rows.start, rows.stop + 1)))
        count += int((determinant(differences(in_voxels(vectors, grid), central=False)) <= 0).sum())
    return count


def volume_change(det: Tensor, mask: np.ndarray) -> VolumeChange:
    """The range of det J over the whole grid, and its statistics inside `mask`."""
    inside = det[as_tensor(mask, det.device, bool)]
    return {
        "det_j_min": float(det.min()),
        "det_j_max": float(det.max()),
        "folding_ratio": int((inside <= 0).count_nonzero()) / inside.numel(),
        "log_det_j_sd": float(inside.clamp(min=1e-9).log_().std(correction=0)),
    }


def landmark_errors(
    start: np.ndarray, mapped: np.ndarray, truth: np.ndarray, moving: Grid
) -> LandmarkErrors:
    """TRE in mm before and after, and with both points snapped to voxels of the moving image."""
    errors = np.linalg.norm(mapped - truth, axis=1)
    voxels = moving.to_index(mapped).round() - moving.to_index(truth).round()
    snapped = np.linalg.norm(voxels * moving.spacing, axis=1)
    return {
        "tre_before": float(np.linalg.norm(start - truth, axis=1).mean()),
        "tre": float(errors.mean()),
        "tre_sd": float(errors.std()),
        "tre_max": float(errors.max()),
        "tre_snapped": float(snapped.mean()),
        "tre_snapped_sd": float(snapped.std()),
    }
