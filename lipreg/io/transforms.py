"""The saved transform: one safetensors file. docs/transforms.md describes it."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from lipreg.errors import InputError
from lipreg.geometry import Grid, Volume
from lipreg.io.atomic import staged_file
from lipreg.io.paths import PathLike, existing_path
from lipreg.io.stored import MAX_VOXELS

FORMAT = "lipreg-transform"
VERSION = 1
_VOLUMES = ("lattice", "fixed_mask", "moving_mask")


@dataclass(frozen=True, eq=False)
class SavedTransform:
    """The masks lie on the grids of the fixed and the moving image."""

    lattice: Volume
    fixed_mask: Volume
    moving_mask: Volume
    summary: Any  # as JSON holds it
    losses: list[list[float]]


def write_transform(path: PathLike, saved: SavedTransform) -> None:
    arrays = {"lattice": np.ascontiguousarray(saved.lattice.array)}
    for name in _VOLUMES:
        volume = getattr(saved, name)
        arrays[f"{name}.affine"] = np.ascontiguousarray(volume.grid.affine, np.float64)
        arrays[f"{name}.shape"] = np.array(volume.grid.shape, np.int64)
        if name != "lattice":
            # Where the flattened mask switches on or off: far smaller than one bit a voxel.
            arrays[name] = np.flatnonzero(np.diff(volume.array.ravel(), prepend=False)).astype("i4")
    header = {"summary": json.dumps(saved.summary), "losses": json.dumps(saved.losses)}
    with staged_file(path) as stage:
        save_file(arrays, stage, {"format": FORMAT, "version": str(VERSION), **header})


def read_transform(path: PathLike) -> SavedTransform:
    path = existing_path(path, "transform")
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise InputError(f"{path} is not a lipreg transform")
            if header["version"] != str(VERSION):
                raise InputError(
                    f"{path} has format version {header['version']}, and this release reads up to "
                    f"{VERSION}: upgrade lipreg"
                )
            lattice, fixed, moving = (_volume(file, name) for name in _VOLUMES)
        summary, losses = json.loads(header["summary"]), json.loads(header["losses"])
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a lipreg transform, or is damaged: {error}") from None
    return SavedTransform(lattice, fixed, moving, summary, losses)


def _volume(file: Any, name: str) -> Volume:
    array, affine, shape = (file.get_tensor(name + part) for part in ("", ".affine", ".shape"))
    voxels = np.prod(shape.reshape(3), dtype=float)
    usable = np.isfinite(affine).all() and np.linalg.det(affine.reshape(4, 4))
    if not (usable and shape.min() > 1 and voxels <= MAX_VOXELS and np.isfinite(array).all()):
        raise ValueError(f"its {name} is not valid")
    grid = Grid(tuple(shape.tolist()), affine)
    if name == "lattice":
        return Volume(array.reshape(*grid.shape, 3), grid)
    runs = np.diff(array, prepend=0, append=int(voxels))
    return Volume(np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(grid.shape), grid)
