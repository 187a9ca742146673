"""Volumes in and out, whatever holds them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk

from lipreg.errors import InputError
from lipreg.geometry import Grid, Volume
from lipreg.io import itk, nifti
from lipreg.io.atomic import staged_file
from lipreg.io.dicom.series import Choice, DicomSeries, Series, open_cycle, open_series
from lipreg.io.itk import to_sitk
from lipreg.io.paths import PathLike, existing_path, output_suffix, suffix_of
from lipreg.io.restack import unsheared
from lipreg.io.sources import (
    dicom_source,
    dicom_structures,
    is_for_dicom,
    locate,
    source_files,
    structures_at,
)
from lipreg.io.stored import (
    MAX_VOXELS,
    RAS_FLIP,
    Stored,
    as_numpy,
    check_finite,
    check_frame,
    check_size,
    is_sheared,
    make_grid,
    plain_numbers,
    ras_affine,
    reverse_axes,
    stored_grid,
)
from lipreg.io.streams import Stream
from lipreg.io.structures import StructureSet

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage

__all__ = [
    "MAX_VOXELS",
    "DicomSeries",
    "ImageLike",
    "image_suffix",
    "ras_affine",
    "read_phases",
    "read_volume",
    "source_files",
    "to_sitk",
    "write_volume",
]

# The pair is an (i, j, k) array or tensor and its RAS affine, as in nibabel and MONAI.
type ImageLike = PathLike | DicomSeries | Volume | sitk.Image | SpatialImage | tuple[Any, Any]


def read_volume(source: ImageLike, *, name: str = "image") -> Volume:
    """One scalar 3D image, as a (k, j, i) array of its stored type. `name` is for messages."""
    stored, label = read_stored(source, name)
    if stored.array.ndim > 3:
        count = stored.array.shape[3]
        if stored.holds == "phases":
            raise InputError(f"{label} is a 4D image of {count} volumes; one 3D volume is needed")
        raise InputError(f"{label} is a vector image of {count} components; scalars are needed")
    check_finite(stored.array, label)
    if isinstance(source, Volume):
        return Volume(stored.array, stored.grid)
    return Volume(np.require(stored.array, requirements=["C", "W"]), stored.grid)


def read_volumes(sources: Mapping[str, ImageLike], name: str = "{} image") -> dict[str, Volume]:
    """`read_volume` of each, side by side. `name` is filled with its key."""
    from lipreg.cores import in_parallel  # it imports torch, which one image does not need

    def read(key: str) -> Volume:
        return read_volume(sources[key], name=name.format(key))

    # The DICOM readers hold Python's lock, and hide the warnings of all threads.
    is_dicom = any(dicom_source(source, name.format(key)) for key, source in sources.items())
    volumes = list(map(read, sources)) if is_dicom else in_parallel(read, sources)
    return dict(zip(sources, volumes, strict=True))


def read_labels(
    source: ImageLike, space: Grid, name: str, side: str, *, is_mask: bool = False
) -> Volume:
    """A label map of the `side` image, whose grid is `space`. It may lie on another grid."""
    if (found := dicom_structures(source, name, space)) is None:
        labels = read_volume(source, name=name)
    else:
        if is_mask and locate(source)[1] is None:
            found.check_one_region(f"the {name}")
        labels = found.label_map(space, f"the {name}")
    check_frame(labels.grid.provenance, space, f"the {name}", side)
    return labels


def read_structures(source: ImageLike, name: str, space: Grid | None = None) -> StructureSet:
    """From an RTSTRUCT, a SEG or a label map. `space` is the grid of the scan that they mark."""
    found = dicom_structures(source, name, space)
    return found or StructureSet.of(read_volume(source, name=name), f"the {name}")


def read_with_series(
    source: ImageLike, name: str, *, dose: bool = False
) -> tuple[Volume, Series | None]:
    """`read_volume`, with the headers of a DICOM source for a DICOM output to refer to."""
    if (found := dicom_source(source, name)) is None:
        return read_volume(source, name=name), None
    with open_series(*found, dose=dose) as series:
        return series.read(), series


def read_phases(source: ImageLike, *, name: str = "4D image") -> list[Volume]:
    """The volumes of a 4D image in their stored order, or those of a 4DCT in the cycle's."""
    return [volume for volume, _ in read_phases_with_series(source, name)]


def read_phases_with_series(source: ImageLike, name: str) -> list[tuple[Volume, Series | None]]:
    if found := dicom_source(source, name):
        with open_cycle(*found) as cycle:
            return [(series.read(), series) for series in cycle]
    stored, label = read_stored(source, name)
    if stored.array.ndim == 3 or stored.holds != "phases":
        kind = "a single 3D volume" if stored.array.ndim == 3 else "a vector image"
        raise InputError(f"{label} is {kind}, not a series of phases")
    check_finite(stored.array, label)
    phases = np.moveaxis(stored.array, 3, 0)
    return [
        (Volume(np.require(phase, requirements=["C", "W"]), stored.grid), None) for phase in phases
    ]


def image_suffix(path: PathLike) -> str:
    """The format that `write_volume` would give `path`. Call it early to refuse a bad name."""
    return output_suffix(path, (*nifti.SUFFIXES, ".nrrd", ".mha", ".mhd"))


def write_volume(path: PathLike, volume: Volume | Stream, *, ras_vectors: bool = False) -> None:
    """Write a scalar or (k, j, i, 3) vector volume atomically, in the format of its suffix."""
    is_nifti = image_suffix(path) in nifti.SUFFIXES
    if isinstance(volume, Volume):
        if volume.array.shape not in (volume.grid.shape, (*volume.grid.shape, 3)):
            raise InputError(f"cannot write an array {volume.array.shape} on {volume.grid.shape}")
        volume = Volume(plain_numbers(volume.array, "image"), volume.grid)
    with staged_file(path) as staged:
        if is_nifti:
            stream = volume if isinstance(volume, Stream) else Stream.of(volume)
            nifti.write_nifti(staged, stream, ras_vectors=ras_vectors)
        else:
            itk.write_itk(staged, volume.volume() if isinstance(volume, Stream) else volume)


def read_stored(source: ImageLike, name: str) -> tuple[Stored, str]:
    """Decode any source, and give the words with which messages refer to it."""
    if isinstance(source, str | os.PathLike | DicomSeries):
        location, choice = locate(source)
        path = existing_path(location, name)
        stored = _read_path(path, choice, name := f"{name} {path}")
    elif isinstance(source, Volume):
        check_size(source.array.shape[2::-1] + source.array.shape[3:], name)
        if source.array.shape[:3] != source.grid.shape:
            raise InputError(f"{name} has an array {source.array.shape} on {source.grid.shape}")
        size, affine = source.grid.shape[::-1], source.grid.affine[:, [2, 1, 0, 3]]
        make_grid(size, affine, name)
        is_field = source.array.shape[3:] == (3,)
        stored = Stored(source.array, source.grid, "lps" if is_field else "phases")
    elif isinstance(source, sitk.Image):
        stored = itk.from_sitk(source, name)
    elif hasattr(source, "dataobj") and hasattr(source, "affine"):
        stored = nifti.from_nibabel(source, name)
    elif isinstance(source, tuple) and len(source) == 2:
        stored = _from_array(*source, name)
    else:
        raise InputError(
            f"{name} must be a path, a SimpleITK or nibabel image, or (array, affine), "
            f"not {type(source).__name__}"
        )
    stored = replace(stored, array=plain_numbers(stored.array, name))
    if is_sheared(stored.grid) and not isinstance(source, Volume):
        check_finite(stored.array, name)
        stored = unsheared(stored, name)
    return stored, name


def _read_path(path: Path, choice: Choice, label: str) -> Stored:
    if is_for_dicom(path):
        if structures := structures_at(path, choice, label, None):
            volume = structures.label_map(None, label)
        else:
            with open_series(path, choice, label) as series:
                volume = series.read()
        return Stored(volume.array, volume.grid)
    if choice is not None:
        raise InputError(f"{label} is not a folder or DICOM, so nothing can be picked from it")
    if suffix_of(path, (*nifti.SUFFIXES, *nifti.PAIR_SUFFIXES)):
        return nifti.read_nifti(path, label)
    if path.suffix.lower() in itk.FORMATS:
        return itk.read_itk(path, label)
    known = ", ".join((*nifti.SUFFIXES, *itk.FORMATS, ".hdr"))
    raise InputError(f"{label} is in no format that lipreg reads: {known} or DICOM")


def _from_array(array: Any, affine: Any, label: str) -> Stored:
    array, affine = as_numpy(array, label), as_numpy(affine, label)
    if affine.shape != (4, 4) or affine.dtype.kind not in "uif" or any(affine[3] != (0, 0, 0, 1)):
        raise InputError(f"{label} needs a 4×4 affine whose last row is 0, 0, 0, 1")
    grid = stored_grid(array.shape, RAS_FLIP @ affine, label)
    return Stored(reverse_axes(array), grid)
