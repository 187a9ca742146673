"""Trilinear interpolation of a tensor on a grid, at points in LPS mm."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from lipreg.geometry import Grid

CPU = torch.device("cpu")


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


def chunk_size(device: torch.device) -> int:
    """How many points to take at once: enough to fill a GPU, or to stay in a CPU's cache."""
    return 2**20 if device.type == "cuda" else 2**12


def slab_size(device: torch.device) -> int:
    """The same for voxels, each of which needs less memory."""
    return 2**24 if device.type == "cuda" else 2**19


def world_points(grid: Grid, device: torch.device | str = "cpu") -> Tensor:
    """(*grid.shape, 3) float32 centres of all voxels. In memory they lie by component."""
    affine = as_tensor(grid.affine[:3], device)
    a, b, c = (affine[:, [i]] * torch.arange(n, device=device) for i, n in enumerate(grid.shape))
    planes = b[:, None, :, None] + c[:, None, None]
    return ((a + affine[:, [3]])[:, :, None, None] + planes).movedim(0, -1)


class Sampler:
    """Differentiable lookups in (channels, *grid.shape) values, which continue past the border."""

    def __init__(self, values: Tensor, grid: Grid) -> None:
        self.values, self.grid = values, grid
        # grid_sample wants [-1, 1] along each axis, fastest axis first.
        to_unit = (
            np.linalg.inv(grid.affine)[:3] * 2 / np.maximum(np.array(grid.shape) - 1, 1)[:, None]
        )
        to_unit[:, 3] -= 1
        matrix = as_tensor(to_unit[::-1], dtype=np.float64).to(values)
        self._matrix, self._offset = matrix[:, :3], matrix[:, 3:]

    def __call__(self, points: Tensor) -> Tensor:
        """(N, 3) points to (N, channels) values."""
        unit = torch.addmm(self._offset, self._matrix, points.T).T
        # On a CPU, grid_sample threads over the batch axis only.
        batches = int(np.gcd(len(points), torch.get_num_threads()))
        values = grid_sample(
            self.values.expand(batches, -1, -1, -1, -1),
            unit.view(batches, 1, 1, len(points) // batches, 3),
            padding_mode="border",
            align_corners=True,
        )
        return values.movedim(1, -1).reshape(len(points), len(self.values))
