"""A displacement field in LPS mm, to and from the forms that other libraries compute with."""

from typing import TYPE_CHECKING

import numpy as np
import SimpleITK as sitk

from lipreg.geometry import Grid, Volume
from lipreg.io.itk import to_sitk

if TYPE_CHECKING:
    from deepali.data import FlowField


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


def _combine(vectors: np.ndarray, matrix: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """matrix @ vector + offsets @ (k, j, i, 1) for (k, j, i, 3) vectors, a slice at a time."""
    result = np.empty(vectors.shape, np.float32)
    in_plane = np.moveaxis(np.indices(vectors.shape[1:3]), 0, -1) @ offsets[:, 1:3].T
    for k, plane in enumerate(vectors):
        result[k] = plane @ matrix.T + in_plane + (k * offsets[:, 0] + offsets[:, 3])
    return result
