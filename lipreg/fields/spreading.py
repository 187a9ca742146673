"""Linear interpolation from a lattice onto a grid with the same axes, one axis at a time."""

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.sampling import as_tensor, empty, rows_of
from lipreg.geometry import Grid, Volume

LONGEST_PERIOD = 16  # of the voxels after which their places among the nodes repeat
# More slices and several times more voxels are taken in pieces, whose memory is used again.
FEWEST_SLICES, PIECE = 8, 2**19


def spread(lattice: Volume, grid: Grid, device: torch.device, dtype: torch.dtype) -> Tensor:
    """New (channels, *grid.shape) values. Past the lattice, its border continues."""
    positions = lattice.grid.positions_of(grid)
    # Only the nodes in reach are touched, as another tool's lattice has one for every voxel.
    box = tuple(slice(int(p[0]), int(np.ceil(p[-1])) + 1) for p in positions)
    reached = np.moveaxis(lattice.array[box], -1, 0)
    size = max(reached[0].size, int(np.prod(grid.shape)))
    if device.type == "cpu" and size > 4 * PIECE and grid.shape[0] > FEWEST_SLICES:
        result = _empty((len(reached), *grid.shape), device, dtype)
        step = min(max(grid.shape[0] * PIECE // size, 1), FEWEST_SLICES)

        def fill(start: int) -> None:
            rows = slice(start, start + step)
            result[:, rows] = spread(lattice, rows_of(grid, rows), device, dtype)

        in_parallel(fill, range(0, grid.shape[0], step))
        return result
    is_plain = reached.dtype == np.float32 and reached.flags.writeable
    if is_plain and min(reached.strides) > 0 and reached.strides[-1] == reached.itemsize:
        nodes = torch.from_numpy(reached)
    else:
        nodes = as_tensor(reached.copy())
    values = nodes.to(device).to(dtype)
    # The last axis is the slowest to interpolate, so it goes when the values are fewest.
    steps = grid.spacing / lattice.grid.spacing
    fewer = [axis for axis in (0, 1) if steps[axis] > 1.01]
    for axis in (*fewer, *(axis for axis in (2, 1, 0) if axis not in fewer)):
        places = positions[axis] - box[axis].start
        if not np.array_equal(places, np.arange(values.shape[axis + 1])):
            values = _along(values, axis + 1, places, steps[axis])
    return values.clone(memory_format=torch.contiguous_format) if values is nodes else values


def _along(values: Tensor, axis: int, places: np.ndarray, step: float) -> Tensor:
    """`places` lie a `step` apart, but for those that are held to either end."""
    shape = (*values.shape[:axis], len(places), *values.shape[axis + 1 :])
    result = _empty(shape, values.device, values.dtype)
    source, target = values.movedim(axis, 0), result.movedim(axis, 0)
    start, stop = np.searchsorted(places, 0, "right"), np.searchsorted(places, len(source) - 1)
    period = _period(places[start:stop], step) if values.is_cpu else None
    if period is None:
        below, above = (_picked(values, axis, end(places)) for end in (np.floor, np.ceil))
        weights = as_tensor(places % 1, dtype=np.float64).to(values)
        return torch.lerp(below, above, weights.view(-1, *[1] * (3 - axis)), out=result)
    # Voxels that share their weights are a strided view, and so are their nodes.
    voxels, nodes = period
    target[:start], target[stop:] = source[0], source[-1]
    for first in range(start, min(start + voxels, stop)):
        (node, weight), out = divmod(float(places[first]), 1), target[first:stop:voxels]
        below = source[int(node) :: nodes][: len(out)]
        if weight:
            torch.lerp(below, source[int(node) + 1 :: nodes][: len(out)], weight, out=out)
        else:
            out.copy_(below)
    return result


def _period(places: np.ndarray, step: float) -> tuple[int, int] | None:
    """After how many voxels, and how many nodes, the weights repeat."""
    for voxels in range(1, LONGEST_PERIOD + 1):
        if (nodes := round(voxels * step)) and abs(voxels * step - nodes) < 1e-6:
            drift = np.abs(places[voxels:] - places[:-voxels] - nodes)
            return None if (drift > 1e-11).any() else (voxels, nodes)
    return None


def _empty(shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return empty(shape, device)
    return torch.empty(shape, dtype=dtype, device=device)


def _picked(values: Tensor, axis: int, nodes: np.ndarray) -> Tensor:
    index = as_tensor(nodes, values.device, np.int64)
    if axis < 3:
        return values.index_select(axis, index)
    return values.gather(axis, index.expand(*values.shape[:axis], -1))  # several times faster
