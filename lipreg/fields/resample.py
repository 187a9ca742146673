"""Images pulled through a deformation."""

import numpy as np
import torch
from torch import Tensor

from lipreg.errors import InputError
from lipreg.fields.deformation import Motion
from lipreg.fields.sampling import CPU, as_tensor, rows_of, world_points
from lipreg.geometry import Grid, Volume
from lipreg.io.stored import check_frame
from lipreg.io.streams import Stream, thin_slabs
from lipreg.nn import full_precision

PERCENT = 100


def resample(
    image: Volume,
    grid: Grid,
    deformation: Motion | None = None,
    *,
    labels: bool = False,
    fill: float | None = 0.0,
) -> Volume:
    """`image` at x + u(x) for every voxel x of `grid`, and `fill` outside the image.

    Labels come from the nearest voxel and keep their type. Other images become float32.
    Without a `fill`, the image's border continues.
    """
    return resampling(image, grid, deformation, labels=labels, fill=fill).volume()


def resampling(
    image: Volume, grid: Grid, deformation: Motion | None, *, labels: bool, fill: float | None
) -> Stream:
    """`resample`, slab by slab. The image is read in its own type, and never copied as floats."""
    to_index = np.linalg.inv(image.grid.affine)
    # Positions are array indices of `image` from here on, which float32 holds precisely.
    indices = Grid(grid.shape, to_index @ grid.affine)
    mm_to_index = as_tensor(to_index[:3, :3])
    voxels, shape = np.ascontiguousarray(image.array), image.grid.shape

    @full_precision(CPU)
    def slab(rows: slice) -> np.ndarray:
        own = rows_of(indices, rows)
        vectors = None if deformation is None else deformation.on(rows_of(grid, rows))
        parts = [
            fetched(rows_of(own, part), None if vectors is None else vectors[:, part])
            for part in thin_slabs(own.shape)
        ]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def fetched(starts: Grid, vectors: Tensor | None) -> np.ndarray:
        points = world_points(starts).movedim(-1, 0).flatten(1)
        if vectors is not None:
            points.addmm_(mm_to_index, vectors.flatten(1))
        outside = np.zeros(points.shape[1], bool)
        for places, size in zip(points, shape, strict=True):
            outside |= places.numpy() < -0.5
            outside |= places.numpy() >= size - 0.5
            places.clamp_(0, size - 1)
        values = (_nearest if labels else _trilinear)(voxels, points)
        if fill is not None:
            values[outside] = fill
        return values.reshape(-1, *grid.shape[1:])

    dtype = voxels.dtype if labels else np.float32
    return Stream(grid, [slab], dtype, (deformation or Motion).slab_voxels)


def trilinear_at(volume: Volume, points: Tensor) -> np.ndarray:
    """(N,) values at (N, 3) points, without a copy of the volume. Its border continues."""
    to_index = as_tensor(np.linalg.inv(volume.grid.affine)[:3])
    indices = torch.addmm(to_index[:, 3:], to_index[:, :3], points.T)
    for places, size in zip(indices, volume.grid.shape, strict=True):
        places.clamp_(0, size - 1)
    return _trilinear(np.ascontiguousarray(volume.array), indices)


def _nearest(voxels: np.ndarray, points: Tensor) -> np.ndarray:
    return voxels.take(_flat(points.add_(0.5), voxels.shape), mode="clip")


def _trilinear(voxels: np.ndarray, points: Tensor) -> np.ndarray:
    """At (3, N) indices inside the array. On a CPU, this is four times as fast as grid_sample."""
    index, flat = _flat(points, voxels.shape), voxels.ravel()
    a, b, c = points.frac_()

    def corner(offset: int) -> Tensor:
        # A corner past the array's end has no weight, so any voxel can stand for it.
        values = flat[min(offset, len(flat) - 1) :].take(index, mode="clip")
        return torch.from_numpy(values.astype(np.float32, copy=False))

    def edge(offset: int) -> Tensor:
        return corner(offset).lerp_(corner(offset + 1), c)

    def face(offset: int) -> Tensor:
        return edge(offset).lerp_(edge(offset + voxels.shape[2]), b)

    return face(0).lerp_(face(voxels[0].size), a).numpy()


def _flat(points: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    """The flat index of the voxel below each of (3, N) indices."""
    a, b, c = points.int()
    return c.add_(b.add_(a, alpha=shape[1]), alpha=shape[2]).numpy().astype(np.intp)


def mask_on(mask: Volume, grid: Grid) -> Volume:
    """The marked voxels of `mask` as booleans on `grid`, matched in world space."""
    nonzero = Volume(_marked(mask.array), mask.grid).oriented(grid.direction)
    if nonzero.grid.matches(grid):
        return Volume(nonzero.array, grid)
    return resample(nonzero, grid, labels=True)


def nearest_at(volume: Volume, points: np.ndarray) -> np.ndarray:
    """The value of the voxel in which each of (..., 3) points lies, or else 0."""
    voxels = volume.grid.to_index(points).round().clip(0, np.array(volume.grid.shape) - 1)
    return (
        volume.grid.contains(points) * volume.array[tuple(np.moveaxis(voxels, -1, 0).astype(int))]
    )


def _marked(values: np.ndarray) -> np.ndarray:
    """Labels where they are not 0. Probabilities, in any scale, where they are above a half."""
    if values.dtype == bool:
        return values
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f" and any((plane != plane.round()).any() for plane in values):
        return values > min(0.5, high / 2) if high < PERCENT / 2 else values > high / 2
    in_steps = low > 0 and high in (PERCENT, 255) and low < high / 10
    return values > high / 2 if in_steps else values != 0


def check_overlap(grid: Grid, space: Grid, name: str, side: str) -> None:
    """Refuse a grid that has nothing in common with the `side` image's, which is `space`."""
    check_frame(grid.provenance, space, name, side)
    for a, b in ((grid, space), (space, grid)):
        probes = a.subgrid((0, 0, 0), (np.array(a.shape) - 1) / 31, (32, 32, 32))
        if b.contains(world_points(probes).numpy()).any():
            return
    raise InputError(
        f"{name} does not overlap the {side} image of this transform; it may belong to the other "
        "image or to another case, or have lost its origin"
    )
