"""SimpleITK images, and the formats that ITK decodes for us: NRRD and MetaImage."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from types import SimpleNamespace

import numpy as np
import SimpleITK as sitk

from lipreg.errors import InputError
from lipreg.geometry import Grid, Volume
from lipreg.io.stored import Stored, damaged, make_grid, plain_numbers

FORMATS = {".nrrd": "NRRD", ".nhdr": "NRRD", ".mha": "MetaImage", ".mhd": "MetaImage"}

_IMAGE_IO = {"NRRD": "NrrdImageIO", "MetaImage": "MetaImageIO", "DICOM": "GDCMImageIO"}
_STDERR_LOCK = threading.Lock()


def from_sitk(image: sitk.Image, label: str) -> Stored:
    grid = _grid(image, image.GetNumberOfComponentsPerPixel(), label)
    # A copy, since the caller may change the image, or hand it to a transform that empties it.
    return _stored(sitk.GetArrayFromImage(image), grid, image)


def to_sitk(volume: Volume) -> sitk.Image:
    """A copy as a SimpleITK image; a trailing axis of 3 gives a vector image."""
    array, grid = plain_numbers(volume.array, "image"), volume.grid
    # SimpleITK is many times slower than NumPy at putting an array in order.
    if array.ndim == 4 and not array.flags.c_contiguous:
        array = np.stack(list(np.moveaxis(array, 3, 0)), 3, out=np.empty(array.shape, array.dtype))
    image = sitk.GetImageFromArray(np.ascontiguousarray(array), isVector=array.ndim == 4)
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetSpacing(grid.spacing[::-1].tolist())
    image.SetDirection(grid.direction[:, ::-1].ravel().tolist())
    return image


def read_itk(path: Path, label: str) -> Stored:
    kind = FORMATS[path.suffix.lower()]
    for file in data_files(path):
        if not os.path.isfile(file):
            raise InputError(f"{label} keeps its voxels in {file}, which does not exist")
    header = _text_header(path)
    if set(re.findall(r"\w+", header.get("space units", ""))) - {"mm"}:
        raise InputError(f"{label} has space units {header['space units']}; save it in mm")
    reader = _reader(path, kind)
    with _decoding(label, kind):
        reader.ReadImageInformation()
    grid = _grid(reader, reader.GetNumberOfComponents(), label)
    with _decoding(label, kind):
        image = reader.Execute()
    stored = _stored(_adopt(image), grid, image)
    if "list" in header.get("kinds", ""):  # how 3D Slicer saves a sequence
        return replace(stored, holds="phases")
    if stored.holds == "lps" and not _has_lps_vectors(header):
        return replace(stored, holds="vectors")
    return stored


def read_dicom_pixels(path: Path, label: str) -> np.ndarray:
    """The (frames, rows, columns) values of one DICOM file, decompressed and rescaled."""
    with _decoding(label, "DICOM"):
        return _adopt(_reader(path, "DICOM").Execute())


def write_itk(path: Path, volume: Volume) -> None:
    # ITK picks another layout for suffixes in capitals.
    lower = path.with_suffix(path.suffix.lower())
    # Floats gain little from ITK's slow zlib, and a compressed .mhd has another sidecar.
    compress = volume.array.dtype.kind != "f" and lower.suffix != ".mhd"
    try:
        with quiet():
            sitk.WriteImage(to_sitk(volume), str(lower), compress, 1)
    except RuntimeError:
        raise OSError(f"could not write {path.name}; is the disk full?") from None
    lower.rename(path)


def data_files(path: Path) -> list[Path]:
    """The files in which a detached NRRD or MetaImage header keeps its voxels."""
    header = _text_header(path)
    name = header.get("elementdatafile") or header.get("data file") or header.get("datafile")
    if name is None or name.upper() == "LOCAL":
        return []
    if name.startswith("LIST") or "%" in name:
        raise InputError(f"{path} spreads its voxels over several files; save it as one")
    return [path.parent / name]


def _text_header(path: Path) -> dict[str, str]:
    fields = {}
    with path.open("rb") as file:
        for line in file.read(1 << 20).splitlines():
            key, *value = re.split(r": |=", os.fsdecode(line), maxsplit=1)
            fields[key.strip().lower()] = "".join(value).strip()
            if "elementdatafile" in fields or (not line and "dimension" in fields):
                break
    return fields


def _has_lps_vectors(header: dict[str, str]) -> bool:
    """ITK turns an NRRD file's grid to LPS, but leaves the vectors in the file's own frame."""
    identity = "(1,0,0) (0,1,0) (0,0,1)"
    frame = header.get("measurement frame", identity)
    unrotated = re.sub(r"\.0*|\s", "", frame) == identity.replace(" ", "")
    return unrotated and header.get("space", "lps").lower() in ("lps", "left-posterior-superior")


def _reader(path: Path, kind: str) -> sitk.ImageFileReader:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_IMAGE_IO[kind])
    reader.SetFileName(str(path))
    return reader


def _grid(header: sitk.Image | sitk.ImageFileReader, components: int, label: str) -> Grid:
    size = header.GetSize() + ((components,) if components > 1 else ())
    affine, n = np.eye(4), header.GetDimension()
    if n >= 3:
        affine[:3, :3] = (np.reshape(header.GetDirection(), (n, n)) * header.GetSpacing())[:3, :3]
        affine[:3, 3] = header.GetOrigin()[:3]
    return make_grid(size if n >= 3 else header.GetSize(), affine, label)


def _stored(array: np.ndarray, grid: Grid, image: sitk.Image) -> Stored:
    if image.GetNumberOfComponentsPerPixel() > 1 and array.dtype.kind != "c":
        holds_field = array.dtype.kind == "f" and array.shape[-1] == 3
        return Stored(array.reshape(*grid.shape, -1), grid, "lps" if holds_field else "vectors")
    phases = array.reshape(-1, *grid.shape)
    return Stored(phases[0] if len(phases) == 1 else np.moveaxis(phases, 0, 3), grid)


class _Owner(SimpleNamespace):
    """Becomes an array's `base`, and so keeps the image alive that holds the array's memory."""


def _adopt(image: sitk.Image) -> np.ndarray:
    """A writable array on the memory of an image that nothing else refers to."""
    view = sitk.GetArrayViewFromImage(image)
    interface = view.__array_interface__ | {"data": (view.ctypes.data, False)}
    return np.asarray(_Owner(__array_interface__=interface, image=image, view=view))


@contextmanager
def _decoding(label: str, kind: str) -> Iterator[None]:
    """Turn ITK's failures into one line of ours. Its own text may quote a file's fields."""
    try:
        with quiet() as noise:
            yield
    except RuntimeError:
        raise damaged(label, kind) from None
    # These decoders report a damaged stream on stderr only, and return what they have.
    if re.search(rb"Uncompress failed|Corrupt JPEG|Premature end", noise):
        raise damaged(label, kind)


@contextmanager
def quiet() -> Iterator[bytearray]:
    """Collect what C++ code prints on the standard error descriptor."""
    noise = bytearray()
    with _STDERR_LOCK, TemporaryFile() as sink:
        saved = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield noise
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        sink.seek(0)
        noise += sink.read()
