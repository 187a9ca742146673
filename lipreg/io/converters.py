"""A displacement field in LPS mm, to and from the forms that other libraries compute with."""

from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk
import torch

from lipreg.cores import in_parallel
from lipreg.geometry import Grid, Volume
from lipreg.io.itk import to_sitk
from lipreg.io.streams import thin_slabs

if TYPE_CHECKING:
    from deepali.data import FlowField

TILE = 16  # planes that one core turns at a time
SEAL_BITS = 6  # they change a value by under a hundred-thousandth


def as_sitk_transform(field: Volume) -> sitk.DisplacementFieldTransform:
    vectors = field.array.astype(np.float64, order="C")
    return sitk.DisplacementFieldTransform(to_sitk(Volume(vectors, field.grid)))


def as_flow_field(field: Volume) -> "FlowField":
    from deepali.data import FlowField

    return FlowField.from_sitk(to_sitk(field))


def ddf_of(field: Volume, moving: Grid) -> np.ndarray:
    """MONAI's (3, i, j, k) field: the index on `moving` that a voxel leads to, less its own."""
    to_moving = np.linalg.inv(moving.affine)
    offsets = to_moving @ field.grid.affine - np.eye(4)
    vectors = _combine(field.array, to_moving[2::-1, :3], offsets[2::-1])
    return vectors.transpose(3, 2, 1, 0)


def field_of(ddf: np.ndarray, fixed: Grid, moving: Grid) -> Volume:
    """The reverse of `ddf_of`."""
    offsets = (moving.affine - fixed.affine)[:3]
    return Volume(_combine(ddf.transpose(3, 2, 1, 0), moving.affine[:3, 2::-1], offsets), fixed)


def sealed(ddf: np.ndarray) -> np.ndarray:
    """A ddf whose last bits say that it is shifted. Unlike metadata, they survive a save."""
    bits = np.ascontiguousarray(ddf, np.float32).view(np.uint32) >> SEAL_BITS
    return ((bits << SEAL_BITS) | (bits % (2**SEAL_BITS - 3) + 1)).view(np.float32)


def is_sealed(ddf: np.ndarray) -> bool:
    """Whether most values have the seal. Padding has none."""
    sample = ddf.ravel()[:: ddf.size // 1000 + 1].astype(np.float32)
    sample = sample[sample != 0]
    return bool(2 * np.count_nonzero(sealed(sample) == sample) > max(len(sample), 1))


def _combine(vectors: np.ndarray, matrix: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """matrix @ vector + offsets @ (k, j, i, 1) for (k, j, i, 3) vectors, in their memory order."""
    given = torch.from_numpy(np.require(vectors, np.float32, "W"))
    result = torch.from_numpy(np.empty_like(vectors, np.float32))
    if abs(vectors.strides[0]) < abs(vectors.strides[2]):  # so that the slowest axis is cut
        ordered, offsets = (
            [part.transpose(0, 2) for part in (given, result)],
            offsets[:, [2, 1, 0, 3]],
        )
    else:
        ordered = [given, result]
    k, j, i = np.ix_(*map(np.arange, ordered[0].shape[:3]))
    planes = [torch.from_numpy(row[1] * j + row[2] * i + row[3]).float() for row in offsets]

    def fill(rows: slice) -> None:
        components, outs = (part[rows].unbind(-1) for part in ordered)
        for out, weights, row, plane in zip(outs, matrix, offsets, planes, strict=True):
            torch.add(plane, torch.from_numpy(row[0] * k[rows]).float(), out=out)
            for component, weight in zip(components, weights, strict=True):
                if weight:
                    out.add_(component, alpha=weight)

    in_parallel(fill, thin_slabs(ordered[0].shape))
    return result.numpy()


def in_order(array: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """`np.ascontiguousarray` of a transposed volume, in tiles that stay in the cache."""
    if out is None and array.flags.c_contiguous:
        return array
    target = np.empty(array.shape, array.dtype) if out is None else out

    def fill(start: int) -> None:
        for row in range(start, min(start + TILE, array.shape[1])):
            target[:, row] = np.ascontiguousarray(array[:, row].T).T

    in_parallel(fill, range(0, array.shape[1], TILE))
    return target
