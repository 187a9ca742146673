"""Displacement fields: (k, j, i, 3) LPS mm on the fixed grid, with moving point = x + u(x)."""

from typing import Literal

import numpy as np

from lipreg.errors import InputError
from lipreg.geometry import Volume
from lipreg.io.images import ImageLike, read_stored, write_volume
from lipreg.io.paths import PathLike
from lipreg.io.stored import RAS_SIGNS, check_finite
from lipreg.io.streams import Stream


def read_field(source: ImageLike, *, name: str = "displacement field") -> Volume:
    """Float32 LPS vectors from a file or image that says what its vectors mean."""
    stored, label = read_stored(source, name)
    if stored.array.shape[3:] != (3,):
        raise InputError(f"{label} does not hold three components a voxel")
    if stored.holds not in ("lps", "ras"):
        raise InputError(
            f"{label} does not say that it holds displacements in LPS or RAS mm; save it as a "
            "float vector image in LPS mm with SimpleITK (NIfTI shape X,Y,Z,1,3, intent 1007), "
            "converting a MONAI ddf, which is in voxels, with lipreg.monai first"
        )
    vectors = stored.array.astype(np.float32, copy=False)
    check_finite(vectors, label)
    return Volume(vectors * RAS_SIGNS if stored.holds == "ras" else vectors, stored.grid)


def write_field(
    path: PathLike, volume: Volume | Stream, *, convention: Literal["itk", "slicer"] = "itk"
) -> None:
    """Write LPS vectors for ITK and ANTs, or for 3D Slicer, which wants RAS ones in NIfTI."""
    if convention not in ("itk", "slicer"):
        raise InputError(f"convention must be 'itk' or 'slicer', not {convention!r}")
    if isinstance(volume, Volume):
        if volume.array.shape != (*volume.grid.shape, 3):
            raise InputError(f"cannot write {path}: the array {volume.array.shape} is no field")
        volume = Volume(volume.array.astype(np.float32, copy=False), volume.grid)
    write_volume(path, volume, ras_vectors=convention == "slicer")
