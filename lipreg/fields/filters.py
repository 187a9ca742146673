"""Blur and changes of resolution, as matrix products along each axis."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.sampling import CPU, as_tensor, empty
from lipreg.geometry import Grid, Volume
from lipreg.io.streams import SLAB_VOXELS

# The outputs of one product: along an axis, and in the fewest slices that are made at once. A CPU
# gains by skipping a band's zeros and by staying in its cache, and a GPU by fewer launches.
_BLOCKS = {"cpu": (32, 8), "cuda": (1024, 256)}
FILLING_MM = (30.0, 10.0, 3.0)  # the blurs that continue an image, far from its edge and near it


def coarsened(grid: Grid, spacing_mm: float) -> Grid:
    """A grid between the same corner voxels, with no axis much finer than `spacing_mm`."""
    cells = np.array(grid.shape) - 1
    fewer = np.ceil(cells * grid.spacing / spacing_mm - 1e-3)
    fewer = np.where(fewer < 0.9 * cells, fewer, cells)
    return grid.subgrid((0, 0, 0), cells / fewer, fewer + 1)


def blur(values: Tensor, grid: Grid, sigma_mm: float | np.ndarray, onto: Grid) -> Tensor:
    """`values` on `grid`, blurred and resampled `onto` a grid between the same corner voxels.

    Weights are normalised at the border, so what lies outside has no influence.
    """
    return _filter(values.__getitem__, _gaussians(grid, sigma_mm, onto, values.device))


def shrunk(
    volume: Volume,
    sigma_mm: float,
    onto: Grid,
    device: torch.device,
    window: tuple[float, float] | None = None,
) -> Tensor:
    """`blur` for a large array of any type, clipped to a `window`. The whole is never copied."""

    def read(rows: slice) -> Tensor:
        values = as_tensor(volume.array[rows], device, volume.array.dtype.type)
        values = values.to(torch.float32, copy=True)
        return values.clamp_(*window) if window else values

    return _filter(read, _gaussians(volume.grid, sigma_mm, onto, device))


def upsample(values: Tensor, grid: Grid, onto: Grid) -> Tensor:
    """Lanczos interpolation `onto` a finer grid between the same corner voxels."""
    distances = map(_distances, grid.shape, onto.shape)
    return _weighed(values, [np.sinc(d) * np.sinc(d / 3) * (d < 3) for d in distances])


def resize(field: Tensor, grid: Grid, onto: Grid) -> Tensor:
    """Cubic interpolation of (channels, *grid.shape) values `onto` a grid with the same axes.

    An affine field stays so, as far as `grid` reaches. Beyond, its border continues.
    """
    matrices = map(_catmull_rom, grid.shape, grid.positions_of(onto))
    return separable(field, [as_tensor(matrix, field.device) for matrix in matrices])


def interpolated(values: Tensor, grid: Grid, onto: Grid) -> Tensor:
    """Linear interpolation of one volume `onto` a grid of any size with the same axes."""
    kernels = [
        (1 - np.abs(np.arange(size) - places[:, None])).clip(0)
        for size, places in zip(grid.shape, grid.positions_of(onto), strict=True)
    ]
    return _weighed(values, kernels)


def resize_volume(volume: Volume, onto: Grid, device: torch.device = CPU) -> Tensor:
    """`resize` for a volume of one channel."""
    return resize(as_tensor(volume.array, device)[None], volume.grid, onto)[0]


def local_contrast(
    image: Tensor, weight: Tensor, grid: Grid, reach_mm: float, floor: float
) -> Tensor:
    """`image` less its weighted local mean, and over its local spread or at least the `floor`."""
    # The local statistics are smooth, so they are computed on fewer voxels.
    sparse = coarsened(grid, 1.5 * reach_mm)
    total = blur(weight, grid, reach_mm, sparse).clamp_(min=1e-4)
    mean = blur(image * weight, grid, reach_mm, sparse) / total
    detail = blur(-mean, sparse, 0.0, grid).add_(image)
    variance = blur((detail * weight).square_(), grid, reach_mm, sparse) / total
    return detail.mul_(blur((variance + floor**2).rsqrt(), sparse, 0.0, grid))


def weighted_mean(values: Tensor, weight: Tensor, grid: Grid, sigma_mm: float) -> Tensor:
    """The local mean of `values`, which fades to 0 far from any `weight`."""
    sparse = coarsened(grid, sigma_mm)
    sums, total = (blur(part, grid, sigma_mm, sparse) for part in (values * weight, weight))
    return blur(sums / (total + 0.01), sparse, 0.0, grid)


def filled_in(image: Tensor, seen: Tensor, grid: Grid) -> Tensor:
    """`image`, continued smoothly from where the boolean `seen` holds, so that no edge is left."""
    weight = seen.float()
    filling = (image * weight).sum() / weight.sum().clamp(min=1)
    for sigma_mm in FILLING_MM:
        filling = filling + weighted_mean(image - filling, weight, grid, sigma_mm)
    return image.where(seen, filling)


def smoothers(grid: Grid, sigma: float, device: torch.device) -> list[Tensor]:
    """Matrices for `separable` that blur by `sigma` voxels."""
    kernels = (_gaussian(size, size, sigma) for size in grid.shape)
    return [as_tensor(kernel / kernel.sum(1, keepdims=True), device) for kernel in kernels]


def separable(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """A (new, old) matrix applied along each spatial axis of small (channels, a, b, c) values."""
    a, b, c = matrices
    return b @ (a @ values.flatten(2)).unflatten(2, values.shape[2:]) @ c.T


class _Block(NamedTuple):
    """Some rows of a banded matrix, without their zeros."""

    new: slice
    old: slice
    weights: Tensor


type _Bands = Sequence[Sequence[_Block]]  # for each axis


def _filter(read: Callable[[slice], Tensor], bands: _Bands) -> Tensor:
    """`separable` for one large volume, of which `read` gives some slices at a time."""
    shape = tuple(blocks[-1].new.stop for blocks in bands)
    result = empty(shape, bands[0][0].weights.device)

    def fill(slab: _Block) -> None:
        source = read(slab.old)
        planes = (slab.weights @ source.flatten(1)).unflatten(1, source.shape[1:])
        parts = [weights @ planes[:, old] for _, old, weights in bands[1]]
        lines = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).flatten(0, 1)
        filled = result[slab.new].flatten(0, 1)
        for new, old, weights in bands[2]:
            torch.mm(lines[:, old], weights.T, out=filled[:, new])

    in_parallel(fill, bands[0])
    return result


def _weighed(values: Tensor, kernels: Sequence[np.ndarray]) -> Tensor:
    return _filter(values.__getitem__, _banded(kernels, values.device))


def _banded(kernels: Sequence[np.ndarray], device: torch.device) -> _Bands:
    """Of (new, old) weights for each axis, which it normalises."""
    size, least = _BLOCKS[device.type]
    # Small slices come in thicker slabs.
    slices = max(SLAB_VOXELS // (max(kernels[1].shape) * max(kernels[2].shape)), least)

    def blocks(kernel: np.ndarray, most: int) -> list[_Block]:
        matrix, found = as_tensor(kernel / kernel.sum(1, keepdims=True), device), []
        for rows in np.array_split(np.arange(len(kernel)), -(-len(kernel) // most)):
            (reached,) = kernel[rows].any(0).nonzero()
            new, old = (slice(int(ends[0]), int(ends[-1]) + 1) for ends in (rows, reached))
            found.append(_Block(new, old, matrix[new, old].contiguous()))
        return found

    return list(map(blocks, kernels, (slices, size, size)))


def _gaussians(
    grid: Grid, sigma_mm: float | np.ndarray, onto: Grid, device: torch.device
) -> _Bands:
    return _known_gaussians(grid.shape, onto.shape, tuple(sigma_mm / grid.spacing), device)


@lru_cache(128)
@torch.inference_mode(False)
def _known_gaussians(
    old: tuple[int, ...], new: tuple[int, ...], sigmas: tuple[float, ...], device: torch.device
) -> _Bands:
    return _banded(list(map(_gaussian, old, new, sigmas)), device)


def _gaussian(old: int, new: int, sigma: float) -> np.ndarray:
    """Weights for a `sigma` in samples. One too narrow to sample becomes linear interpolation."""
    distance = _distances(old, new)
    if sigma < 0.5:
        return (1 + sigma**2 / 2 - distance).clip(0)
    return np.exp(-0.5 * (distance / sigma) ** 2) * (distance < 3 * sigma + 0.5)


def _catmull_rom(old: int, positions: np.ndarray) -> np.ndarray:
    d = np.abs(np.arange(-1, old + 1) - positions[:, None]).clip(max=2)
    weights = np.where(d < 1, (1.5 * d - 2.5) * d**2 + 1, (1 - d) * (2 - d) ** 2 / 2)
    # The samples past each end continue the line through the last two.
    inner = weights[:, 1:-1].copy()
    for end, neighbour in ((0, min(1, old - 1)), (-1, -min(2, old))):
        inner[:, end] += 2 * weights[:, end]
        inner[:, neighbour] -= weights[:, end]
    return inner


def _distances(old: int, new: int) -> np.ndarray:
    return np.abs(np.arange(old) - np.linspace(0, old - 1, new)[:, None])
