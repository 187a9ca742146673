"""Trilinear interpolation of a tensor on a grid, at points in LPS mm."""

import math
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from lipreg.cores import in_parallel
from lipreg.geometry import Grid, Volume
from lipreg.io.streams import thin_slabs
from lipreg.nn import full_precision

CPU = torch.device("cpu")
CORNERS = np.array(list(product((0, 1), repeat=3)))  # of a cell, in steps along the axes
# From so many points on, gathering the corners of cells is quicker than one call of grid_sample.
MANY_POINTS = {"cpu": 6000, "cuda": math.inf}


def as_tensor(
    array: np.ndarray, device: torch.device | str = "cpu", dtype: type = np.float32
) -> Tensor:
    """A tensor of an array with any type and strides. It may share the array's memory."""
    return torch.from_numpy(np.require(array, dtype, ["C", "W"])).to(device)


def empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Float32 memory. NumPy's comes in huge pages, which are several times faster to fill."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, np.float32))
    return torch.empty(shape, dtype=torch.float32, device=device)


def floats(array: np.ndarray, device: torch.device) -> Tensor:
    """A float32 copy. It travels in its own type, which is smaller."""
    return empty(array.shape, device).copy_(as_tensor(array, device, array.dtype.type))


def chunk_size(device: torch.device) -> int:
    """How many points to take at once: enough to fill a GPU, or to stay in a CPU's cache."""
    return 2**20 if device.type == "cuda" else 2**12


def slab_size(device: torch.device) -> int:
    """The same for voxels, each of which needs less memory."""
    return 2**24 if device.type == "cuda" else 2**20


def slabs(grid: Grid, device: torch.device = CPU) -> list[slice]:
    """Runs of whole slices, so that work on a large grid needs little memory."""
    return thin_slabs(grid.shape, slab_size(device))


def rows_of(grid: Grid, rows: slice) -> Grid:
    return grid.crop((rows, slice(None), slice(None)))


def world_points(
    grid: Grid, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32
) -> Tensor:
    """(*grid.shape, 3) centres of all voxels. In memory they lie by component."""
    affine = as_tensor(grid.affine[:3], device, np.float64).to(dtype)
    a, b, c = (affine[:, [i]] * torch.arange(n, device=device) for i, n in enumerate(grid.shape))
    planes = b[:, None, :, None] + c[:, None, None]
    return ((a + affine[:, [3]])[:, :, None, None] + planes).movedim(0, -1)


def points_at(grid: Grid, indices: Tensor) -> Tensor:
    """`Grid.to_world` for an (N, 3) tensor of indices, in float32 and on its device."""
    matrix = as_tensor(grid.affine[:3].T, indices.device)
    return torch.addmm(matrix[3], indices.float(), matrix[:3])


class Sampler:
    """Lookups in (channels, *grid.shape) values, which continue past the border."""

    def __init__(self, values: Tensor, grid: Grid) -> None:
        self.values, self.grid = values.contiguous(), grid
        last, to_index = np.array(grid.shape) - 1, np.linalg.inv(grid.affine)[:3]
        # grid_sample wants [-1, 1] along each axis, fastest axis first.
        to_unit = (to_index * 2 / np.maximum(last, 1)[:, None] - np.eye(4)[3])[::-1]
        # One table travels to the device, and its columns are views.
        columns = np.c_[to_index, to_unit, last, np.maximum(last - 1, 0)]
        table = as_tensor(columns, dtype=np.float64).to(values)
        self._to_index, self._origin = table[:, :3], table[:, 3:4]
        self._to_unit, self._centre = table[:, 4:7], table[:, 7:8]
        self._last, self._last_cell = table[:, 8:9], table[:, 9:]
        strides = np.array([grid.shape[1] * grid.shape[2], grid.shape[2], 1])
        self._steps = (strides * (last > 0)).tolist()

    def __call__(self, points: Tensor) -> Tensor:
        """(N, 3) points to (N, channels) values, which are differentiable."""
        is_learnt = points.requires_grad or self.values.requires_grad
        if is_learnt or len(points) < MANY_POINTS[points.device.type]:
            unit = torch.addmm(self._centre, self._to_unit, points.T).T[None, None, None]
            values = grid_sample(self.values[None], unit, padding_mode="border", align_corners=True)
            return values[0, :, 0, 0].T
        result, size = self.values.new_empty(len(self.values), len(points)), 8 * chunk_size(CPU)

        def fill(some: Tensor, out: Tensor) -> None:
            indices = self._indices(some).clamp_(min=0).clamp_(max=self._last)
            corners, shares = self._corners(indices)
            for share in shares[:2]:
                corners = corners[0].lerp_(corners[1], share)
            torch.lerp(corners[0], corners[1], shares[2], out=out)

        in_parallel(fill, points.split(size), result.split(size, 1))
        return result.T

    def with_slopes(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Of one channel: (N,) values at (N, 3) points, and their (3, N) gradients in LPS."""
        indices = self._indices(points)
        held = indices.clamp(min=0).clamp_(max=self._last)
        is_inside = indices.eq_(held)
        corners, (z, y, x) = self._corners(held)
        # Along each axis in turn, the far corners become differences and the near ones move on.
        cube = corners[:, :, :, 0]
        cube[0].addcmul_(cube[1].sub_(cube[0]), z)
        cube[:, 0].addcmul_(cube[:, 1].sub_(cube[:, 0]), y)
        line, along_z, along_y = cube[0, 0], cube[1, 0], cube[0, 1]
        line[0].addcmul_(line[1].sub_(line[0]), x)
        slopes = torch.stack([*(a.lerp_(b, x) for a, b in (along_z, along_y)), line[1]])
        return line[0].clone(), self._to_index.T @ slopes.mul_(is_inside)

    def _indices(self, points: Tensor) -> Tensor:
        return (self._to_index @ points.T).add_(self._origin)

    def _corners(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """(2, 2, 2, channels, N) values round (3, N) indices, and their places in the cells."""
        firsts = indices.nan_to_num().floor_().clamp_(max=self._last_cell)
        a, b, c = firsts.long()
        starts = c.add_(b, alpha=self._steps[1]).add_(a, alpha=self._steps[0])
        count, size = len(self.values), math.prod(self.grid.shape)
        cells = self.values.as_strided(
            (2, 2, 2, count, size - sum(self._steps)), (*self._steps, size, 1)
        )
        return cells.gather(4, starts.expand(2, 2, 2, count, -1)), indices.sub_(firsts)


class Lookup:
    """A `Sampler` for a volume of any type, in the precision and on the device of the points."""

    def __init__(self, volume: Volume) -> None:
        self._volume = volume
        self._samplers: dict[tuple[torch.dtype, torch.device], Sampler] = {}

    def __call__(self, points: Tensor) -> Tensor:
        if (kind := (points.dtype, points.device)) not in self._samplers:
            array, grid = self._volume.array, self._volume.grid
            channels = array[None] if array.ndim == 3 else np.moveaxis(array, -1, 0)
            dtype = np.float64 if points.dtype == torch.float64 else np.float32
            self._samplers[kind] = Sampler(as_tensor(channels, points.device, dtype), grid)
        return self._samplers[kind](points)


def values_at(volume: Volume, points: np.ndarray) -> np.ndarray:
    """(..., channels) float32 values at (..., 3) points. Only the voxels in reach are copied."""
    if not points.size:
        return np.zeros((*points.shape[:-1], *(volume.array.shape[3:] or (1,))), np.float32)
    # By component, NumPy is many times faster at what follows.
    index = volume.grid.to_index(points).reshape(-1, 3).T.copy()
    index = index.clip(0, np.array(volume.grid.shape)[:, None] - 1, out=index)
    start, stop = index.min(1).astype(int), index.max(1).astype(int) + 2
    reached = volume.array[tuple(map(slice, start, stop))]
    lookup = Lookup(Volume(reached, Grid(reached.shape[:3], np.eye(4))))
    with full_precision(CPU):
        return lookup(as_tensor(index - start[:, None]).T).numpy().reshape(*points.shape[:-1], -1)
