"""What a source names on disk: its files, and the series or structures among DICOM ones."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from lipreg.errors import InputError
from lipreg.geometry import Grid
from lipreg.io import itk, nifti
from lipreg.io.dicom import rtstruct, seg
from lipreg.io.dicom.files import file_kind, holds_dicom
from lipreg.io.dicom.series import Choice, DicomSeries, Series, open_series
from lipreg.io.paths import PathLike, as_path, existing_path, suffix_of
from lipreg.io.restack import WIDEST_GAP_MM
from lipreg.io.slabs import USUAL_MM
from lipreg.io.structures import StructureSet


def locate(source: Any) -> tuple[PathLike, Choice]:
    """Split `FOLDER#3` or `FILE#name` into a path and a choice, unless a path has that name."""
    if isinstance(source, DicomSeries):
        return source.folder, source.series
    text = path = os.fspath(source)
    while not os.path.exists(as_path(path)):
        if not (path := path.rpartition("#")[0]):
            return source, None
    return (source, None) if path == text else (path, text[len(path) + 1 :])


def dicom_source(source: Any, name: str) -> tuple[Path, Choice, str] | None:
    """The path, the choice in it and the label of a source that is for the DICOM readers."""
    if not isinstance(source, str | os.PathLike | DicomSeries):
        return None
    location, choice = locate(source)
    path = existing_path(location, name)
    return (path, choice, f"{name} {path}") if is_for_dicom(path) else None


def is_for_dicom(path: Path) -> bool:
    is_other = suffix_of(path, (*nifti.SUFFIXES, *nifti.PAIR_SUFFIXES, *itk.FORMATS))
    # Siemens and others name DICOM files .img too.
    if is_other and not path.is_dir() and not (is_other == ".img" and _lacks_header(path)):
        return False
    return holds_dicom(path)


def source_files(source: object) -> list[Path]:
    """The files or folders on disk behind an image or landmark source; none for one in memory."""
    if hasattr(source, "file_map"):  # nibabel loads voxels from its files on demand
        return [Path(part.filename) for part in source.file_map.values() if part.filename]
    if not isinstance(source, str | os.PathLike | DicomSeries):
        return []
    path = as_path(locate(source)[0])
    if os.path.isfile(path) and (pair := nifti.pair_files(path)):
        return [path, *(other for other in pair if other != path and other.exists())]
    has_header = suffix_of(path, itk.FORMATS) and os.path.isfile(path)
    return [path, *itk.data_files(path)] if has_header else [path]


def dicom_structures(source: Any, name: str, space: Grid | None = None) -> StructureSet | None:
    """Those that the source names, if it is an RTSTRUCT or a SEG."""
    located = dicom_source(source, name)
    return located and structures_at(*located, space)


def structures_at(path: Path, names: Choice, label: str, space: Grid | None) -> StructureSet | None:
    if (kind := file_kind(path, label)) == rtstruct.KIND:
        slice_mm = float(space.oriented().spacing[0]) if space else np.inf
        found = rtstruct.read_rtstruct(
            path, label, slice_mm if slice_mm <= WIDEST_GAP_MM else USUAL_MM
        )
    elif kind in seg.KINDS:
        found = seg.read_seg(path, label)
    else:
        return None
    return found if names is None else found.chosen(str(names), label)


def read_reference(source: Any, name: str) -> Series:
    """The headers of the series to which a DICOM output will belong."""
    if (found := dicom_source(source, name)) is None:
        raise InputError(f"a DICOM output needs its patient and study: the {name} must be DICOM")
    with open_series(*found) as series:
        return series


def _lacks_header(path: Path) -> bool:
    pair = nifti.pair_files(path)
    return not (pair and pair[0].exists())
