"""Gaussian blur and a change of resolution in one pass, as banded matrix products."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from lipreg.geometry import Grid
from lipreg.registration.sampling import as_tensor

_BLOCK = 32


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
    sigmas = sigma_mm / grid.spacing
    return _filter(values, map(_gaussian, grid.shape, onto.shape, sigmas)).view(onto.shape)


def upsample(values: Tensor, grid: Grid, onto: Grid) -> Tensor:
    """Lanczos interpolation `onto` a finer grid between the same corner voxels."""
    distances = map(_distances, grid.shape, onto.shape)
    kernels = (np.sinc(d) * np.sinc(d / 3) * (d < 3) for d in distances)
    return _filter(values, kernels).view(onto.shape)


def _filter(values: Tensor, kernels: Iterable[np.ndarray]) -> Tensor:
    """Apply a (new, old) matrix of weights along each axis."""
    for kernel in kernels:
        new, old = kernel.shape
        matrix = as_tensor(kernel.T / kernel.sum(1), values.device)
        # Each product consumes the first axis and appends its replacement.
        lines = values.reshape(old, -1).T
        values = values.new_empty(len(lines), new)
        for start in range(0, new, _BLOCK):
            block = slice(start, start + _BLOCK)
            reached = np.flatnonzero(kernel[block].any(0))
            band = slice(reached[0], reached[-1] + 1)
            torch.mm(lines[:, band], matrix[band, block], out=values[:, block])
    return values


def _gaussian(old: int, new: int, sigma: float) -> np.ndarray:
    """Weights for a `sigma` in samples. One too narrow to sample becomes linear interpolation."""
    distance = _distances(old, new)
    if sigma < 0.5:
        return (1 + sigma**2 / 2 - distance).clip(0)
    return np.exp(-0.5 * (distance / sigma) ** 2) * (distance < 3 * sigma + 0.5)


def _distances(old: int, new: int) -> np.ndarray:
    return np.abs(np.arange(old) - np.linspace(0, old - 1, new)[:, None])
