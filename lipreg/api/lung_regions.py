"""The named regions for which `maps` gives a row."""

import os
from typing import NamedTuple

import numpy as np

from lipreg.anatomy.lobes import LOBES, SIDES, lobe_name, lobe_names, sides_of
from lipreg.errors import InputError
from lipreg.fields.resample import mask_on, resample
from lipreg.geometry import Grid, Volume
from lipreg.io.images import ImageLike, read_labels
from lipreg.io.paths import as_path
from lipreg.io.sources import dicom_structures
from lipreg.io.stored import check_frame

MAX_REGIONS = 1000
MOSTLY = 0.7  # labels divide the lungs if each covers so much of the other


class Region(NamedTuple):
    """The voxels whose value in `source` is among `values`."""

    name: str
    label: int | None
    source: np.ndarray
    values: list[int]


def regions_of(
    grid: Grid, lungs: Volume | None, labels: ImageLike | None
) -> tuple[Volume, list[Region]]:
    """The mask of all regions, and the lungs, each lung and each label, as far as they apply."""
    sides = sides_of(lungs) if lungs else None
    if labels is None:
        assert lungs
        return lungs, _lungs(lungs.array, sides)
    parts, names = _read(labels, grid)
    numbers = np.unique(parts.array[parts.array != 0])
    if not len(numbers):
        raise InputError("the label map is empty, or lies outside the fixed image")
    if len(numbers) > MAX_REGIONS or (numbers % 1).any():
        raise InputError(f"a label map holds whole numbers, and at most {MAX_REGIONS} regions")
    names = names or (lobe_names(parts, lungs, sides) if lungs else None) or {}
    known = {
        n: name for n, name in names.items() if name in (*LOBES, *SIDES.values()) and n in numbers
    }
    if known:
        whole = [Region("lungs", None, parts.array, list(known))]
        for side in SIDES.values():
            own = [n for n, name in known.items() if name.split()[0] in side]
            whole += (
                [Region(side, None, parts.array, own)] if own and side not in known.values() else []
            )
        own_rows = [Region(name, n, parts.array, [n]) for n, name in known.items()]
        return Volume(np.isin(parts.array, list(known)), grid), whole + own_rows
    inside = parts.array != 0
    regions = [Region(names.get(n, f"label {n}"), n, parts.array, [n]) for n in map(int, numbers)]
    if lungs and np.count_nonzero(inside & lungs.array) > MOSTLY * max(
        inside.sum(), lungs.array.sum()
    ):
        regions = _lungs(inside, sides) + regions
    return Volume(inside, grid), regions


def _lungs(mask: np.ndarray, sides: Volume | None) -> list[Region]:
    each = [Region(name, None, sides.array, [n]) for n, name in SIDES.items()] if sides else []
    return [Region("lungs", None, mask, [1]), *each]


def _read(labels: ImageLike, grid: Grid) -> tuple[Volume, dict[int, str]]:
    """On the grid, with the names that the source itself gives."""
    if isinstance(labels, str | os.PathLike) and as_path(labels).is_dir():
        files = {lobe_name(file.name.split(".")[0]): file for file in as_path(labels).iterdir()}
        names = {n: name for n, name in enumerate(LOBES, 1) if name in files}
        array = np.zeros(grid.shape, np.uint8)
        for number, name in names.items():
            array[mask_on(read_labels(files[name], grid, name, "fixed"), grid).array] = number
        if names:
            return Volume(array, grid), names
    if found := dicom_structures(labels, "label map", grid):
        check_frame(found.provenance, grid, "the label map", "fixed")
        names = {s.number: lobe_name(s.name) or s.name for s in found.solids}
        return resample(found.label_map(grid, "the label map"), grid, labels=True), names
    return resample(read_labels(labels, grid, "label map", "fixed"), grid, labels=True), {}
