"""Gaussian blur and a change of resolution in one pass, as banded matrix products."""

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
    for old, new, sigma in zip(grid.shape, onto.shape, sigma_mm / grid.spacing, strict=True):
        kernel = _kernel(old, new, sigma)
        matrix = as_tensor(kernel.T, values.device)
        # Each product consumes the first axis and appends its replacement.
        lines = values.reshape(old, -1).T
        values = values.new_empty(len(lines), new)
        for start in range(0, new, _BLOCK):
            block = slice(start, start + _BLOCK)
            reached = np.flatnonzero(kernel[block].any(0))
            band = slice(reached[0], reached[-1] + 1)
            torch.mm(lines[:, band], matrix[band, block], out=values[:, block])
    return values.view(onto.shape)


def _kernel(old: int, new: int, sigma: float) -> np.ndarray:
    """(new, old) weights of linear interpolation, widened to a Gaussian of `sigma` samples."""
    distance = np.abs(np.arange(old) - np.linspace(0, old - 1, new)[:, None])
    if sigma < 0.5:
        weights = (1 + sigma**2 / 2 - distance).clip(0)
    else:
        weights = np.exp(-0.5 * (distance / sigma) ** 2) * (distance < 3 * sigma + 0.5)
    return weights / weights.sum(1, keepdims=True)
