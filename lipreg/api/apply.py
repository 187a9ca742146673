"""Carry images, structures and points through a transform."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from lipreg.api.imported import open_transform
from lipreg.api.result import OTHER_SIDE, Result
from lipreg.api.structures import Moved, carry_structures, label_map_of, uncertainty_among
from lipreg.api.target import Target
from lipreg.cores import sharing_cores
from lipreg.errors import InputError
from lipreg.geometry import Volume
from lipreg.io.atomic import staged_file
from lipreg.io.images import ImageLike, read_with_series, source_files, to_sitk
from lipreg.io.labels import looks_like_labels
from lipreg.io.paths import PathLike, suffix_of
from lipreg.io.point_files import names_of, points_suffix, write_points
from lipreg.io.points import Marked, PointsLike, read_marked
from lipreg.io.sources import dicom_structures
from lipreg.io.structures import StructureSet

POINT_SUFFIXES = (".csv", ".tsv", ".txt", ".pts", ".fcsv", ".json", ".xlsx")
MAX_LABELS, LABEL_VOXELS = 1000, 20_000  # so many of a label's voxels give its uncertainty

# In mm: for each point, or by label or name as the mean and the 95th percentile.
type Uncertainty = np.ndarray | dict[int | str, dict[str, float]]


class Carried(NamedTuple):
    values: Volume | np.ndarray
    kind: str  # "image", "dose", "labels", "structures" or "points"
    uncertainty: Uncertainty | None = None
    names: Sequence[str] = ()  # of points
    moved: Sequence[Moved] = ()


@sharing_cores()
def apply(
    transform: Result | PathLike,
    source: ImageLike | PointsLike,
    output: PathLike | None = None,
    *,
    to: str | None = None,
    like: ImageLike | None = None,
    labels: bool | None = None,
    fill: float | None = None,
    point_units: str | None = None,
    return_uncertainty: bool = False,
) -> Any:
    """An image, or (N, 3) points in LPS mm, carried from one image's space to the other's.

    Args:
        transform: a result, its saved file or folder, or a DICOM registration object.
        source: an image on any grid, an RTSTRUCT or SEG, a landmark file, or an (N, 3) array.
            Structures come back as a label map of their numbers.
        output: a file to write as well. Points keep their names and other columns in it. With
            a DICOM series for `like`, a .dcm gets an RTSTRUCT or RTDOSE, and a folder a CT series.
        to: the space to carry it to, "fixed" or "moving". Images go to "fixed" by default.
        like, labels, fill: for images, as in `Result.warp`.
        point_units: "lps", "ras", "voxel0" or "voxel1", for points that do not say.
        return_uncertainty: return a pair, with the error to expect in mm. Points get an (N,)
            array, and labels or structures a dict of each one's "mean" and "p95".
    """
    options: dict[str, Any] = {"like": like, "labels": labels, "fill": fill}
    options |= {"to": to, "point_units": point_units}
    carried = carry(transform, source, output, needs_uncertainty=return_uncertainty, **options)
    values = to_sitk(carried.values) if isinstance(carried.values, Volume) else carried.values
    return (values, carried.uncertainty) if return_uncertainty else values


@sharing_cores()
def carry(
    transform: Result | PathLike,
    source: Any,
    output: PathLike | None,
    *,
    to: str | None,
    point_units: str | None,
    needs_uncertainty: bool = False,
    **image_options: Any,
) -> Carried:
    """`apply`, with word of what the source was taken for."""
    result, files = open_transform(transform)
    is_points = _is_points(source)
    unused = image_options if is_points else {"point_units": point_units}
    if given := [name for name, value in unused.items() if value is not None]:
        raise InputError(f"{given[0]} does not apply to {'points' if is_points else 'an image'}")
    files += source_files(source) + source_files(image_options["like"])
    if needs_uncertainty:
        result.check_uncertainty()
    if not is_points:
        target = Target.of(result, to or "fixed", image_options.pop("like"), output, files)
        return _carry_image(result, source, target, needs_uncertainty, **image_options)
    if output is not None:
        points_suffix(output)
    with nullcontext() if output is None else staged_file(output, inputs=files) as stage:
        (points, notes), in_fixed = _carry_points(result, source, to, point_units)
        errors = result.uncertainty_at(in_fixed) if result.expected_errors else None
        if stage:
            write_points(stage, points, errors, notes)
        return Carried(points, "points", errors, names_of(notes))


def _is_points(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return suffix_of(source, POINT_SUFFIXES) is not None and not os.path.isdir(source)
    return isinstance(source, list) or getattr(source, "ndim", 3) < 3


def _carry_points(
    result: Result, source: Any, to: str | None, units: str | None
) -> tuple[Marked, np.ndarray]:
    """The carried points, and whichever lie in the fixed image."""
    # ITK carries points against the images' direction, so either default would mislead someone.
    if to is None:
        raise InputError(
            "say where the points go: to (--to) moving for points of the fixed image, "
            "or fixed for points of the moving image"
        )
    result.grid_of(to)
    side = OTHER_SIDE[to]
    points, notes = read_marked(source, result.grid_of(side), units, f"{side} points")
    if to == "moving":
        return Marked(result.to_moving(points), notes), points
    return Marked(carried := result.to_fixed(points), notes), carried


def _carry_image(
    result: Result,
    source: ImageLike,
    target: Target,
    needs_uncertainty: bool,
    *,
    labels: bool | None,
    fill: float | None,
) -> Carried:
    if found := dicom_structures(source, "image", result.grid_of(OTHER_SIDE[target.side])):
        if labels is False or fill is not None:
            raise InputError("labels and fill do not apply to a structure set")
        return _carry_structures(result, found, target)
    image, series = read_with_series(source, "image")
    is_dose = series is not None and series.modality == "RTDOSE"
    if labels is None:
        labels = not is_dose and looks_like_labels(image)
    if needs_uncertainty and not labels:
        raise InputError("an image that is not a label map has the result's own uncertainty()")
    if labels and target.form == "object" and not is_dose:
        return _carry_structures(result, StructureSet.of(image, "the label map"), target)
    with target.image_writer(image, series, result) as write:
        carried = result.warp_volume(
            image, to=target.side, grid=target.grid, labels=labels, fill=fill
        )
        write(carried)
    if not labels:
        return Carried(carried, "dose" if is_dose else "image")
    in_fixed = carried if target.side == "fixed" else image
    return Carried(carried, "labels", _by_label(result, in_fixed))


def _carry_structures(result: Result, found: StructureSet, target: Target) -> Carried:
    with target.structure_writer() as write:
        moved = carry_structures(result, found, target.side, target.grid)
        labels = label_map_of([one.structure for one in moved], target.grid)
        write([one.structure for one in moved], labels)
    errors = {
        one.structure.number if found.grid else one.structure.name: one.uncertainty
        for one in moved
        if one.uncertainty
    }
    return Carried(labels, "structures", errors, moved=moved)


def _by_label(result: Result, labels: Volume) -> dict[int | str, dict[str, float]] | None:
    if result.expected_errors is None:
        return None
    voxels = np.flatnonzero(labels.array)
    values = labels.array.ravel()[voxels]
    figures = {}
    if len(present := np.unique(values)) > MAX_LABELS:
        return {}
    for label in present:
        own = voxels[values == label]
        indices = np.unravel_index(own[:: len(own) // LABEL_VOXELS + 1], labels.grid.shape)
        points = labels.grid.to_world(np.transpose(indices))
        figures[label.item()] = uncertainty_among(result, points) or {}
    return figures
