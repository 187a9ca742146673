"""Figures that describe a field: its volume change and its landmark error."""

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.deformation import Deformation
from lipreg.fields.figures import LandmarkErrors, VolumeChange
from lipreg.fields.jacobians import central_difference, determinant, differences, in_voxels
from lipreg.fields.sampling import CPU, as_tensor, empty, rows_of, slab_size, slabs
from lipreg.geometry import Box, Grid, Volume
from lipreg.io.streams import Stream, thin_slabs
from lipreg.nn import full_precision

FEWEST_NODES = 20_000  # that stand for a mask's voxels


def determinant_stream(deformation: Deformation, grid: Grid) -> Stream:
    """det J by central differences."""
    box = _box_of_change(deformation, grid)
    inner = grid.crop(box)
    margins = [(part.start, size - part.stop) for part, size in zip(box, grid.shape, strict=True)]

    def slab(rows: slice) -> np.ndarray:
        nearest = (np.arange(rows.start, rows.stop) - box[0].start).clip(0, inner.shape[0] - 1)
        own = slice(nearest[0], nearest[-1] + 1)
        det = _determinant_of(deformation, inner, own, CPU).numpy()
        det = det if len(det) == len(nearest) else det[nearest - own.start]
        return np.pad(det, [(0, 0), *margins[1:]], "edge") if np.any(margins[1:]) else det

    return Stream(grid, [slab], slab_voxels=slab_size(CPU))


def dense_determinant(deformation: Deformation, grid: Grid) -> Volume:
    return determinant_stream(deformation, grid).volume()


def folded_voxels(deformation: Deformation, grid: Grid) -> int:
    """How often det J ≤ 0 by forward differences. Central ones step over a fold of one voxel."""

    def count(rows: slice) -> int:
        vectors = deformation.on(rows_of(grid, slice(rows.start, rows.stop + 1)))
        det = determinant(differences(in_voxels(vectors, grid), central=False))
        return int(np.count_nonzero(det.numpy() <= 0))

    return sum(in_parallel(count, slabs(grid)))


def volume_change(
    deformation: Deformation, mask: Volume, device: torch.device = CPU
) -> VolumeChange:
    """The range of det J over the whole grid of `mask`, and its statistics inside the mask."""
    grid = mask.grid

    def figures(rows: slice) -> list[float]:
        det, inside = _determinant_of(deformation, grid, rows, device), mask.array[rows]
        ends = det.aminmax()
        if det.is_cpu:  # NumPy selects many times faster
            own = det.view(-1) if inside.all() else torch.from_numpy(det.numpy()[inside])
        else:
            own = det[as_tensor(inside, device, bool)]
        folded = (own <= 0).count_nonzero() if ends.min <= 0 else 0
        mean = own.clamp_(min=1e-9).log_().sum() / max(len(own), 1)
        return list(map(float, (*ends, len(own), folded, mean, own.sub_(mean).square_().sum())))

    lows, highs, counts, folds, means, squares = np.transpose(
        in_parallel(figures, slabs(grid, device))
    )
    between = counts @ (means - counts @ means / counts.sum()) ** 2
    return {
        "det_j_min": float(lows.min()),
        "det_j_max": float(highs.max()),
        "folding_ratio": float(folds.sum() / counts.sum()),
        "log_det_j_sd": float(np.sqrt((squares.sum() + between) / counts.sum())),
    }


def at_nodes(mask: Volume, deformation: Deformation) -> Volume:
    """A view of the voxels that are nodes of the lattice, or of all if too few of them are."""
    lattice = deformation.lattice.grid.oriented(mask.grid.direction)
    steps = np.maximum(lattice.spacing / mask.grid.spacing, 1).round().astype(int)
    starts = mask.grid.to_index(lattice.affine[:3, 3]).round().astype(int) % steps
    nodes = mask.crop(tuple(slice(a, None, n) for a, n in zip(starts, steps, strict=True)))
    nodes = (
        nodes.crop(_box_of_change(deformation, nodes.grid)) if min(nodes.grid.shape) > 1 else mask
    )
    return nodes if np.count_nonzero(nodes.array) >= FEWEST_NODES else mask


def _box_of_change(deformation: Deformation, grid: Grid) -> Box:
    """The box of `grid` that holds the lattice. Beyond, det J repeats the nearest voxel."""
    return grid.box_round(deformation.lattice.grid, 1)


def _determinant_of(
    deformation: Deformation, grid: Grid, rows: slice, device: torch.device
) -> Tensor:
    """On a run of the grid's slices."""
    slab = rows_of(grid, slice(max(rows.start - 1, 0), rows.stop + 1))
    lattice = deformation.lattice.crop(deformation.lattice.grid.box_round(slab, 0))
    with full_precision(CPU):
        steps = in_voxels(as_tensor(np.moveaxis(lattice.array, -1, 0)), grid)
    vectors = Deformation(Volume(steps.movedim(0, -1).numpy(), lattice.grid)).on(slab, device)
    # With a slice that continues the line at either end, central differences are one-sided there.
    if rows.start == 0:
        vectors = torch.cat([vectors[:, 1:2].lerp(vectors[:, :1], 2), vectors], 1)
    if rows.stop == grid.shape[0]:
        vectors = torch.cat([vectors, vectors[:, -2:-1].lerp(vectors[:, -1:], 2)], 1)
    before, own, after = vectors[:, :-2], vectors[:, 1:-1], vectors[:, 2:]
    result = empty(own.shape[1:], device)
    for part in thin_slabs(result.shape) if result.is_cpu else [slice(None)]:
        across = (after[:, part] - before[:, part]).mul_(0.5)
        result[part] = determinant([across, *(central_difference(own[:, part], a) for a in (2, 3))])
    return result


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
