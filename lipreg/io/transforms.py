"""The saved transform: one safetensors file. docs/transforms.md describes it."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lipreg.errors import InputError
from lipreg.geometry import HALVED_BELOW_MM, Grid, Provenance, Volume, halved_cells
from lipreg.io.atomic import staged_file
from lipreg.io.paths import PathLike, existing_path
from lipreg.io.stored import MAX_VOXELS

FORMAT = "lipreg-transform"
VERSION = 5
_SLICES = 8  # of the lattice, compared at a time
_MASKS = ("fixed_mask", "moving_mask", "body", "slip_layer")


@dataclass(frozen=True, eq=False)
class SavedTransform:
    """The first two masks lie on the images' grids. The next three belong to a whole body."""

    lattice: Volume
    fixed_mask: Volume
    moving_mask: Volume
    summary: Any  # as JSON holds it
    losses: list[list[float]]
    body: Volume | None = None
    turn: np.ndarray | None = None
    slip_layer: Volume | None = None
    pose: np.ndarray | None = None
    uncertainty: Volume | None = None
    tissues: Volume | None = None
    fingerprints: dict[str, str] | None = None


def write_transform(path: PathLike, saved: SavedTransform) -> None:
    arrays = _placed("lattice", saved.lattice.grid) | _lattice_arrays(saved.lattice)
    for name in _MASKS:
        if (mask := getattr(saved, name)) is not None:
            # Where the flattened mask switches on or off: far smaller than one bit a voxel.
            switches = np.flatnonzero(np.diff(mask.array.ravel(), prepend=False))
            arrays |= {name: switches.astype("i4"), **_placed(name, mask.grid)}
    if saved.turn is not None:
        arrays["turn"] = np.ascontiguousarray(saved.turn)
    if saved.pose is not None:
        arrays["pose"] = np.ascontiguousarray(saved.pose)
    if errors := saved.uncertainty:
        arrays |= {
            "uncertainty": np.ascontiguousarray(errors.array, np.float16),
            **_placed("uncertainty", errors.grid),
        }
    if tissues := saved.tissues:
        flat = tissues.array.ravel()
        starts = np.flatnonzero(flat[1:] != flat[:-1]) + 1
        arrays |= {"tissues": starts.astype("i4"), "tissues.values": flat[np.r_[0, starts]]}
        arrays |= _placed("tissues", tissues.grid)
    header = {"summary": json.dumps(saved.summary), "losses": json.dumps(saved.losses)}
    scans = (saved.fixed_mask.grid.provenance, saved.moving_mask.grid.provenance)
    header["fingerprints"] = json.dumps(saved.fingerprints)
    header["scans"] = json.dumps([asdict(scan) for scan in scans])
    with staged_file(path) as stage:
        stage.write_bytes(save(arrays, {"format": FORMAT, "version": str(VERSION), **header}))


def read_transform(path: PathLike) -> SavedTransform:
    path = existing_path(path, "transform")
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            if header.get("format") != FORMAT:
                raise InputError(f"{path} is not a lipreg transform")
            if not 1 <= int(header["version"]) <= VERSION:
                raise InputError(
                    f"{path} has format version {header['version']}, and this release reads up to "
                    f"{VERSION}: upgrade lipreg"
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise ValueError("it holds values that are not finite")
        lattice = _lattice(arrays)
        body, layer = (_mask(arrays, name) if name in arrays else None for name in _MASKS[2:])
        if layer and not layer.oriented(lattice.grid.direction).grid.matches(
            lattice.grid.cell_centres()
        ):
            raise ValueError("its slip layer does not lie on its lattice")
        fixed, moving = (
            Volume(mask.array, replace(mask.grid, provenance=Provenance(**scan)))
            for name, scan in zip(
                _MASKS[:2], json.loads(header.get("scans", "[{}, {}]")), strict=True
            )
            for mask in [_mask(arrays, name)]
        )
        return SavedTransform(
            lattice,
            fixed,
            moving,
            json.loads(header["summary"]),
            json.loads(header["losses"]),
            body,
            arrays["turn"].reshape(3, 3) if "turn" in arrays else None,
            layer,
            _pose(arrays["pose"]) if "pose" in arrays else None,
            _uncertainty(arrays) if "uncertainty" in arrays else None,
            _runs(arrays, "tissues", arrays["tissues.values"]) if "tissues" in arrays else None,
            json.loads(header.get("fingerprints", "null")),
        )
    except InputError:
        raise
    except (SafetensorError, OSError, LookupError, ValueError, TypeError) as error:
        raise InputError(f"{path} is not a lipreg transform, or is damaged: {error}") from None


def _placed(name: str, grid: Grid) -> dict[str, np.ndarray]:
    return {
        f"{name}.affine": np.ascontiguousarray(grid.affine, np.float64),
        f"{name}.shape": np.array(grid.shape, np.int64),
    }


def _lattice_arrays(lattice: Volume) -> dict[str, np.ndarray]:
    """Every node, or, if that is briefer, every second and those that are not midway between."""
    grid, vectors = lattice.grid, np.moveaxis(lattice.array, -1, 0)
    halvable = (np.array(grid.shape) % 2 == 1) & (grid.spacing < HALVED_BELOW_MM)
    coarse = vectors[(slice(None), *(slice(None, None, 1 + half) for half in halvable))]
    others, step = np.empty(grid.shape, bool), 1 + halvable[0]
    for start in range(0, grid.shape[0], _SLICES):
        own = vectors[:, start : start + _SLICES + 1]
        halved = halved_cells(
            coarse[:, start // step : (start + _SLICES) // step + 1], own.shape[1:]
        )
        others[start : start + _SLICES + 1] = (halved != own).any(0)
    if not halvable.any() or 2 * np.count_nonzero(others) > others.size:
        return {"lattice": np.ascontiguousarray(lattice.array)}
    return {
        "lattice": np.ascontiguousarray(np.moveaxis(coarse, 0, -1)),
        "lattice.nodes": np.flatnonzero(others).astype("i4"),
        "lattice.values": np.ascontiguousarray(lattice.array[others]),
    }


def _lattice(arrays: dict[str, np.ndarray]) -> Volume:
    grid = _grid(arrays, "lattice")
    if "lattice.nodes" not in arrays:
        return Volume(arrays["lattice"].reshape(*grid.shape, 3), grid)
    vectors = halved_cells(np.moveaxis(arrays["lattice"], -1, 0), grid.shape).reshape(3, -1)
    vectors[:, arrays["lattice.nodes"]] = arrays["lattice.values"].T
    return Volume(np.moveaxis(vectors.reshape(3, *grid.shape), 0, -1), grid)


def _pose(values: np.ndarray) -> np.ndarray:
    pose = values.reshape(4, 4).astype(np.float64)
    turn = pose[:3, :3]
    if not (np.allclose(turn.T @ turn, np.eye(3), atol=1e-6) and np.linalg.det(turn) > 0):
        raise ValueError("its pose is not a rigid motion")
    return pose


def _uncertainty(arrays: dict[str, np.ndarray]) -> Volume:
    grid = _grid(arrays, "uncertainty")
    return Volume(arrays["uncertainty"].reshape(grid.shape).astype(np.float32), grid)


def _mask(arrays: dict[str, np.ndarray], name: str) -> Volume:
    return _runs(arrays, name, np.arange(len(arrays[name]) + 1) % 2 == 1)


def _runs(arrays: dict[str, np.ndarray], name: str, values: np.ndarray) -> Volume:
    """A volume that takes the next of `values` at each flat index in `arrays[name]`."""
    grid = _grid(arrays, name)
    runs = np.diff(arrays[name], prepend=0, append=np.prod(grid.shape))
    return Volume(np.repeat(values, runs).reshape(grid.shape), grid)


def _grid(arrays: dict[str, np.ndarray], name: str) -> Grid:
    affine, shape = arrays[f"{name}.affine"].reshape(4, 4), arrays[f"{name}.shape"].reshape(3)
    if not (np.linalg.det(affine) and shape.min() > 1 and shape.prod(dtype=float) <= MAX_VOXELS):
        raise ValueError(f"its {name} is not valid")
    return Grid(tuple(shape.tolist()), affine)
