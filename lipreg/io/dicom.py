"""DICOM series. The grid is built from every slice's own position, so that no gap goes unseen."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lipreg.errors import InputError
from lipreg.io.itk import read_dicom_pixels
from lipreg.io.paths import PathLike
from lipreg.io.stored import Stored, check_size, damaged, make_grid

_WARNINGS_LOCK = threading.Lock()
_POSITION_TOLERANCE = 0.1  # of a voxel; scanners round positions to as little as one decimal


@dataclass(frozen=True)
class DicomSeries:
    """One of the series in a folder, named by its series number or its SeriesInstanceUID."""

    folder: PathLike
    series: int | str


@dataclass(frozen=True)
class _File:
    """All that is kept of a file's header. No patient field is among it."""

    path: Path
    uid: str
    number: str
    modality: str
    size: tuple[int, int] = (0, 0)  # columns, rows
    axes: np.ndarray | None = None  # (2, 3) mm from one column, and one row, to the next
    positions: tuple[np.ndarray, ...] = ()  # of each frame's first pixel
    fault: str | None = None  # raised only if this file's series is the one chosen


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM" or path.suffix.lower() == ".dcm"


def read_dicom(path: Path, series: int | str | None, label: str) -> Stored:
    """Read a series from a folder and its subfolders, or a dose grid from a single file."""
    paths = [path] if path.is_file() else _dicom_files(path)
    headers = [header for file in paths if (header := _read_header(file, label))]
    if path.is_file() and headers and len(headers[0].positions) == 1:
        raise InputError(f"{label} is a single DICOM slice; give the folder that holds the series")
    files = _choose(headers, series, path, label)
    for file in files:
        if file.fault:
            raise InputError(f"{label}: {file.path.name} {file.fault}")
    size = (*files[0].size, sum(len(file.positions) for file in files))
    check_size(size, label)
    order, affine = _stack(files, label)
    grid = make_grid(size, affine, label)
    return Stored(_read_voxels(files, np.argsort(order), grid.shape, label), grid)


def _dicom_files(folder: Path) -> list[Path]:
    # macOS leaves a "._" twin beside each file on foreign disks.
    files = (file for file in sorted(folder.rglob("*")) if not file.name.startswith("._"))
    return [file for file in files if file.is_file() and is_dicom(file)]


@contextmanager
def _opened(path: Path, label: str) -> Iterator[Any]:
    """A dataset that loads its pixels on demand. pydicom's messages quote fields: hide them."""
    import pydicom

    try:
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
            data = pydicom.dcmread(path, defer_size=4096, force=True)
            if not data:
                raise EOFError
            yield data
    except MemoryError:
        raise
    except Exception:  # there is no base class for what a damaged file makes pydicom raise
        raise damaged(f"{label}: {path.name}", "DICOM") from None


def _read_header(path: Path, label: str) -> _File | None:
    with _opened(path, label) as data:
        return _describe(data, path)


def _describe(data: Any, path: Path) -> _File | None:
    """None for what is no part of a volume: scouts, screenshots, structures, plans, DICOMDIR."""
    kind = (data.file_meta.get("MediaStorageSOPClassUID") or data.SOPClassUID).name
    is_scan = kind.startswith(("CT Image", "MR Image", "Positron"))
    is_enhanced = "PerFrameFunctionalGroupsSequence" in data
    has_pixels = "ImagePositionPatient" in data and "Rows" in data
    if "LOCALIZER" in data.get("ImageType", ()) or not (is_scan or is_enhanced or has_pixels):
        return None
    number = data.get("SeriesNumber")
    names = (path, str(data.SeriesInstanceUID), "" if number is None else str(int(number)))
    identity = (*names, data.get("Modality", ""))
    frames, offsets = int(data.get("NumberOfFrames") or 1), data.get("GridFrameOffsetVector")
    if is_enhanced or (frames > 1 and offsets is None):
        return _File(*identity, fault="is multi-frame DICOM but no dose grid; convert it to NIfTI")
    if "PixelData" not in data:
        return _File(*identity, fault="is truncated")
    if data.get("PhotometricInterpretation", "MONOCHROME2") != "MONOCHROME2":
        return _File(*identity, fault="has colour or inverted pixels")
    if not all(map(data.get, ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"))):
        return _File(*identity, fault="lacks its position, orientation or pixel spacing")
    cosines = np.array(data.ImageOrientationPatient, float).reshape(2, 3)
    axes = cosines * np.array(data.PixelSpacing, float)[::-1, None]
    # A dose grid's offsets start at 0, or at the first frame's z.
    heights = np.array(offsets, float).reshape(frames) if frames > 1 else np.zeros(1)
    origin = np.array(data.ImagePositionPatient, float)
    positions = origin + np.outer(heights - heights[0], np.cross(*cosines))
    if not np.isfinite([*axes, *positions]).all() or not np.cross(*axes).any():
        return _File(*identity, fault="has no usable position, orientation or pixel spacing")
    return _File(*identity, (data.Columns, data.Rows), axes, tuple(positions))


def _choose(headers: list[_File], series: int | str | None, path: Path, label: str) -> list[_File]:
    groups = defaultdict(list)
    for header in headers:
        groups[header.uid].append(header)
    volumes = [files for files in groups.values() if len(files) > 1 or len(files[0].positions) != 1]
    if not volumes:
        raise InputError(f"{label} holds no DICOM series with two or more slices")
    wanted = None if series is None else str(series).strip()
    chosen = [files for files in volumes if wanted in (None, files[0].uid, files[0].number)]
    if len(chosen) == 1:
        return chosen[0]
    volumes.sort(key=lambda files: int(files[0].number or 0))
    numbers = [files[0].number for files in volumes]
    keys = [
        n if n and numbers.count(n) == 1 else volumes[at][0].uid for at, n in enumerate(numbers)
    ]
    listing = ", ".join(f"#{k} ({_summary(f, path)})" for k, f in zip(keys, volumes, strict=True))
    problem = f"holds {len(chosen)} series" if chosen else f"has no series {wanted}"
    raise InputError(f"{label} {problem}; pick one as in '{path}#{keys[0]}': {listing}")


def _summary(files: list[_File], root: Path) -> str:
    slices, folder = sum(len(file.positions) or 1 for file in files), files[0].path.parent
    where = f", in {folder.relative_to(root)}" if root in folder.parents else ""
    return f"{files[0].modality}, {slices} slices{where}"


def _stack(files: list[_File], label: str) -> tuple[np.ndarray, np.ndarray]:
    """The order of the frames along their normal, and the affine from (i, j, k) to LPS mm."""
    first = files[0]
    axes = np.array([file.axes for file in files])
    pixel = np.linalg.norm(axes[0], axis=1).min()
    drift = np.abs(axes - axes[0]).max((1, 2)) * max(first.size)
    for file, mm in zip(files, drift, strict=True):
        if file.size != first.size or mm > _POSITION_TOLERANCE * pixel:
            raise InputError(
                f"{label}: {first.path.name} and {file.path.name} are of one series but differ "
                "in size, pixel spacing or orientation"
            )
    normal = np.cross(*axes[0])
    normal /= np.linalg.norm(normal)
    positions = np.concatenate([file.positions for file in files])
    order = np.argsort(positions @ normal, kind="stable")
    positions = positions[order]
    names = np.array([file.path.name for file in files for _ in file.positions])[order]
    step = _slice_step(positions @ normal, names, label)
    offsets = positions - positions[0]
    sideways = np.linalg.norm(np.cross(offsets, normal), axis=1)
    if sideways.max() > 2 * _POSITION_TOLERANCE * pixel:
        raise InputError(
            f"{label} has a gantry tilt or shifted slices, up to {sideways.max():.1f} mm sideways; "
            "resample it onto a grid with perpendicular axes"
        )
    affine = np.eye(4)
    affine[:3] = np.column_stack([*axes[0], normal * step, positions[0]])
    return order, affine


def _slice_step(heights: np.ndarray, names: np.ndarray, label: str) -> float:
    gaps = np.diff(heights)
    if gaps.min() < 1e-2:
        at = gaps.argmin()
        raise InputError(
            f"{label} has doubled slices: {names[at]} and {names[at + 1]} lie at one position; "
            "put each phase or copy in a folder of its own"
        )
    even, step = np.linspace(heights[0], heights[-1], len(heights), retstep=True)
    if np.abs(heights - even).max() > _POSITION_TOLERANCE * step:
        usual = np.quantile(gaps, 0.5, method="lower")
        at = np.abs(gaps - usual).argmax()
        cause = "missing slices" if gaps[at] > 1.9 * usual else "unevenly spaced slices"
        raise InputError(
            f"{label} has {cause}: {names[at]} and {names[at + 1]} are {gaps[at]:.3g} mm apart, "
            f"most others {usual:.3g} mm"
        )
    return float(step)


def _read_voxels(
    files: list[_File], slots: np.ndarray, shape: tuple[int, ...], label: str
) -> np.ndarray:
    voxels, done = None, 0
    for file in files:
        frames = _read_frames(file, label)
        if voxels is None:
            voxels = np.zeros(shape, frames.dtype)
        # Each slice has its own rescaling, and so may need a wider type than those before it.
        voxels = voxels.astype(np.promote_types(voxels.dtype, frames.dtype), copy=False)
        voxels[slots[done : done + len(frames)]] = frames
        done += len(frames)
    assert voxels is not None
    return voxels


def _read_frames(file: _File, label: str) -> np.ndarray:
    """Rescaled values: int16 where that holds them exactly, as in CT, and otherwise float32."""
    from pydicom.pixels import apply_modality_lut
    from pydicom.uid import ImplicitVRLittleEndian

    with _opened(file.path, label) as data:
        shape = (len(file.positions), *file.size[::-1])
        # Files without a preamble use the default syntax.
        syntax = data.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian).value
        if "DoseGridScaling" in data:
            return (data.pixel_array.reshape(shape) * float(data.DoseGridScaling)).astype(
                np.float32
            )
        # Only GDCM comes with JPEG decoders, and only pydicom notices pixels that are cut short.
        if syntax.is_compressed:
            values = read_dicom_pixels(file.path, label).reshape(shape)
        else:
            values = apply_modality_lut(data.pixel_array, data).reshape(shape)
        whole = values.astype(np.int16)
        return whole if np.array_equal(whole, values) else values.astype(np.float32)
