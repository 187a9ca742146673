"""Figures that describe a field: its volume change and its landmark error."""

import numpy as np
import torch
from deepali.core.flow import jacobian_det
from torch import Tensor

from lipreg.geometry import Box, Grid, Volume
from lipreg.nn import full_precision
from lipreg.registration.deformation import Deformation, rows_of, slabs
from lipreg.registration.sampling import CPU, as_tensor, empty


def boxed_determinant(
    deformation: Deformation, grid: Grid, device: torch.device = CPU
) -> tuple[Tensor, Box]:
    """det J in the box of `grid` that holds the lattice. Beyond, it repeats the nearest voxel."""
    corners = grid.to_index(deformation.lattice.grid.corners()).round().astype(int)
    box = tuple(
        slice(max(low - 1, 0), min(high + 2, size))
        for low, high, size in zip(corners.min(0), corners.max(0), grid.shape, strict=True)
    )
    inner = grid.crop(box)
    # deepali is right for every direction matrix only with vectors in voxels, fastest axis first.
    to_voxels = as_tensor(np.linalg.inv(grid.affine[:3, :3])[::-1], device)
    result = empty(inner.shape, device)
    for rows in slabs(inner, device):
        start = max(rows.start - 1, 0)
        vectors = deformation.on(rows_of(inner, slice(start, rows.stop + 1)), device)
        with full_precision(device):
            flow = to_voxels @ vectors.sub_(vectors[:, :1, :1, :1].clone()).flatten(1)
            det = jacobian_det(flow.view(1, *vectors.shape), spacing=1)
        result[rows] = det[0, 0, rows.start - start : rows.stop - start]
    return result, box


def dense_determinant(deformation: Deformation, grid: Grid) -> Volume:
    inner, box = boxed_determinant(deformation, grid)
    margins = [(part.start, size - part.stop) for part, size in zip(box, grid.shape, strict=True)]
    return Volume(np.pad(inner.numpy(), margins, "edge"), grid)


def volume_change(det: Tensor, mask: np.ndarray) -> dict[str, float]:
    """The range of det J over the whole grid, and its statistics inside `mask`."""
    inside = det[as_tensor(mask, det.device, bool)]
    return {
        "det_j_min": float(det.min()),
        "det_j_max": float(det.max()),
        "folding_ratio": int((inside <= 0).count_nonzero()) / inside.numel(),
        "log_det_j_sd": float(inside.clamp(min=1e-9).log_().std(correction=0)),
    }


def landmark_errors(mapped: np.ndarray, truth: np.ndarray, moving: Grid) -> dict[str, float]:
    """TRE in mm as it is, and with both points snapped to voxels of the moving image."""
    errors = np.linalg.norm(mapped - truth, axis=1)
    voxels = moving.to_index(mapped).round() - moving.to_index(truth).round()
    snapped = np.linalg.norm(voxels * moving.spacing, axis=1)
    return {
        "tre": float(errors.mean()),
        "tre_sd": float(errors.std()),
        "tre_max": float(errors.max()),
        "tre_snapped": float(snapped.mean()),
        "tre_snapped_sd": float(snapped.std()),
    }
