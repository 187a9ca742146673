"""NIfTI by nibabel, through ISA-L's gzip, which is several times as fast as Python's."""

import zlib
from functools import partial
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip, isal_zlib

from lipreg.errors import InputError
from lipreg.geometry import Grid
from lipreg.io.gzipped import is_gzip, write_pieces
from lipreg.io.itk import analyze_grid
from lipreg.io.paths import suffix_of
from lipreg.io.stored import (
    MOST_COMPRESSION,
    RAS_FLIP,
    RAS_SIGNS,
    Stored,
    damaged,
    ras_affine,
    reverse_axes,
    shear_of,
    stored_grid,
)
from lipreg.io.streams import Stream

SUFFIXES = (".nii.gz", ".nii")
PAIR_SUFFIXES = (".hdr", ".img", ".img.gz")  # of NIfTI in two files, and of Analyze

_RAS_INTENT, _LPS_INTENT = 1006, 1007
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres and microns; no unit means millimetres
_PIECE_BYTES = 2**22
_READ_ERRORS = (OSError, EOFError, ValueError, KeyError, zlib.error)


def read_nifti(path: Path, label: str) -> Stored:
    from nibabel import Nifti1Header, Nifti2Header
    from nibabel.spatialimages import HeaderDataError

    head, body = pair_files(path) or (path, path)
    if not (head.is_file() and body.is_file()):
        raise InputError(f"{label} is one of two files, and its .hdr or .img partner is missing")
    try:
        with _open_for_reading(head) as file:
            block = file.read(Nifti2Header.sizeof_hdr)
        kind = Nifti2Header if block[4:7] in (b"n+2", b"ni2") else Nifti1Header
        if len(block) < kind.sizeof_hdr:
            raise EOFError
        # `nibabel.load` would mend a bad header in silence, and so invent a spacing.
        header: Any = kind(block[: kind.sizeof_hdr], check=False)
        size, dtype = header.get_data_shape(), header.get_data_dtype()
        offset = max(header.get_data_offset(), kind.single_vox_offset if head == body else 0)
        with _open_for_reading(body) as file:
            if head != body and header["magic"] != kind.pair_magic:
                grid = analyze_grid(head, label)
                header["intent_code"] = 0
            elif head == body and header["magic"] != kind.single_magic:
                raise ValueError
            else:
                grid = _grid_as_itk(header, size, label)
            if prod(size) * dtype.itemsize > MOST_COMPRESSION * body.stat().st_size:
                raise EOFError
            file.seek(offset)
            raw = _voxels(file, size, dtype)
            file.read(1)  # gzip's checksum is verified at the end of the stream
        if not np.isfinite(header["scl_inter"]):
            header["scl_inter"] = 0
        array = _scaled(raw, *header.get_slope_inter())
    except InputError:
        raise
    except (*_READ_ERRORS, isal_zlib.error, HeaderDataError):  # type: ignore[misc]  # isal's stub
        raise damaged(label, "NIfTI") from None
    return _stored(array, grid, header)


def pair_files(path: Path) -> tuple[Path, Path] | None:
    """The header and the voxels, if `path` is either of two such files."""
    if (suffix := suffix_of(path, PAIR_SUFFIXES)) is None:
        return None
    stem = str(path)[: -len(suffix)]
    head, *bodies = (
        Path(stem + (end.upper() if path.suffix.isupper() else end)) for end in PAIR_SUFFIXES
    )
    return head, path if path != head else next(filter(Path.is_file, bodies), bodies[0])


def from_nibabel(image: Any, label: str) -> Stored:
    from nibabel import Nifti1Header
    from nibabel.arrayproxy import ArrayProxy

    if image.affine is None:
        raise InputError(f"{label} has no affine")
    is_nifti = isinstance(image.header, Nifti1Header)
    if is_nifti:
        grid = _grid(image.header, image.shape, image.affine, label)
    else:
        grid = stored_grid(image.shape, RAS_FLIP @ image.affine, label)
    data = image.dataobj
    try:
        if type(data) is ArrayProxy:
            data = _scaled(data.get_unscaled(), data.slope, data.inter)
        # A memory map would change with its file.
        array = np.array(data) if isinstance(data, np.memmap) else np.asarray(data)
    except _READ_ERRORS:
        raise damaged(label, "NIfTI") from None
    return _stored(array, grid, image.header) if is_nifti else Stored(reverse_axes(array), grid)


def write_nifti(path: Path, volume: Stream, *, ras_vectors: bool = False) -> None:
    """Slab by slab, since `nibabel.save` needs the whole array and compresses on one core."""
    from nibabel import Nifti1Header

    is_field = len(volume.components) == 3
    header = Nifti1Header()
    header.set_data_shape(volume.grid.shape[::-1] + ((1, 3) if is_field else ()))
    header.set_data_dtype(volume.dtype)
    header.set_xyzt_units("mm")
    # With this code ITK prefers the sform, as nibabel does; the qform is less precise.
    header.set_qform(ras_affine(volume.grid), "scanner")
    header.set_sform(ras_affine(volume.grid), "scanner")
    if is_field:
        header.set_intent(_RAS_INTENT if ras_vectors else _LPS_INTENT)
    header.write_to(head := BytesIO())

    def voxels(axis: int, rows: slice) -> np.ndarray:
        values = volume.components[axis](rows)
        return -values if ras_vectors and RAS_SIGNS[axis] < 0 else values

    slabs = [partial(voxels, *piece) for piece in volume.pieces]
    write_pieces(path, [lambda: np.frombuffer(head.getvalue(), np.uint8), *slabs])


def _open_for_reading(path: Path) -> Any:
    return igzip.open(path) if is_gzip(path) else path.open("rb")


def _voxels(file: Any, size: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """In pieces, straight into an array. nibabel would fill two buffers of its size."""
    data = np.empty(prod(size) * dtype.itemsize, np.uint8)
    for start in range(0, len(data), _PIECE_BYTES):
        if file.readinto(piece := data[start : start + _PIECE_BYTES]) != len(piece):
            raise EOFError
    return data.view(dtype).reshape(size, order="F")


def _mm_per_unit(header: Any) -> float:
    return _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)


def _grid_as_itk(header: Any, size: tuple[int, ...], label: str) -> Grid:
    """ITK takes a negative pixdim for a flipped axis, and shortens a quaternion to length 1."""
    flips = np.append(np.where(header["pixdim"][1:4] < 0, -1, 1), 1)
    header["pixdim"][1:4] *= flips[:3]
    if header["pixdim"][0] != -1:  # the standard reads any other handedness as 1
        header["pixdim"][0] = 1
    parts = [f"quatern_{part}" for part in "bcd"]
    if 1 < (length := np.linalg.norm([header[part] for part in parts])) < 1.01:
        for part in parts:
            header[part] /= length
    grid = _grid(header, size, header.get_best_affine(), label)
    return Grid(grid.shape, grid.affine * flips[[2, 1, 0, 3]])


def _grid(header: Any, size: tuple[int, ...], affine: np.ndarray, label: str) -> Grid:
    to_mm = np.diag([_mm_per_unit(header)] * 3 + [1])
    if not header["sform_code"] and not header["qform_code"]:
        # The file has no orientation. ITK's reading keeps our outputs on top of it in viewers.
        return stored_grid(size, to_mm @ np.diag([*header["pixdim"][1:4], 1]), label)
    grid = stored_grid(size, to_mm @ RAS_FLIP @ affine, label)
    if not header["sform_code"]:
        return grid
    # Neither a pixdim nor a qform can hold a shear, so they may be off by as much.
    shear, pixdim = shear_of(grid), header["pixdim"][3:0:-1] * to_mm[0, 0]
    if (np.abs(pixdim / grid.spacing - 1) > 0.01 + shear**2).any(where=pixdim > 0):
        raise InputError(
            f"{label} has a pixdim of {_sizes(pixdim)} mm and an sform of {_sizes(grid.spacing)} "
            "mm, so tools size it differently; correct the wrong one"
        )
    if header["sform_code"] > 1 and header["qform_code"]:
        # Here ITK takes the qform and nibabel the sform.
        other = stored_grid(size, to_mm @ RAS_FLIP @ header.get_qform(), label)
        drift = np.linalg.norm(grid.corners() - other.corners(), axis=1).max()
        if drift > 0.5 * grid.spacing.max() + shear * np.linalg.norm(grid.shape * grid.spacing):
            raise InputError(
                f"{label} has a qform and an sform that disagree by {drift:.1f} mm, so tools place "
                "it differently; set the code of the wrong one to 0"
            )
    return grid


def _sizes(spacing: np.ndarray) -> str:
    return "×".join(f"{mm:.3g}" for mm in spacing[::-1])


def _scaled(array: np.ndarray, slope: float | None, intercept: float | None) -> np.ndarray:
    if slope is None or (slope, intercept) == (1, 0) or array.dtype.kind not in "uif":
        return array
    scaled = np.array(array, np.promote_types(array.dtype, np.float32))
    scaled *= slope
    scaled += intercept
    return scaled


def _stored(array: np.ndarray, grid: Grid, header: Any) -> Stored:
    voxels, intent = reverse_axes(array), int(header["intent_code"])
    # NiftyReg's files have ITK's intent, but hold RAS positions or spline coefficients.
    standard = header["intent_name"] != b"NREG_TRANS" and _mm_per_unit(header) == 1
    if array.shape[3:] == (1, 3) and standard and intent in (_RAS_INTENT, _LPS_INTENT):
        return Stored(voxels, grid, "ras" if intent == _RAS_INTENT else "lps")
    is_series = prod(array.shape[4:]) == 1 and intent not in (_RAS_INTENT, _LPS_INTENT)
    return Stored(voxels, grid, "phases" if is_series else "vectors")
