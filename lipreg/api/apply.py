"""Carry images and points through a transform."""

import os
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from lipreg.anatomy.kinds import looks_like_labels
from lipreg.api.result import OTHER_SIDE, Result, open_successful
from lipreg.errors import InputError
from lipreg.geometry import Volume
from lipreg.io.atomic import staged_file
from lipreg.io.images import (
    ImageLike,
    image_suffix,
    read_volume,
    source_files,
    to_sitk,
    write_volume,
)
from lipreg.io.paths import PathLike, suffix_of
from lipreg.io.points import PointsLike, points_suffix, read_points, write_points

POINT_SUFFIXES = (".csv", ".tsv", ".txt", ".pts", ".fcsv", ".json")


class Carried(NamedTuple):
    values: Volume | np.ndarray
    kind: str  # "image", "labels" or "points"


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
) -> sitk.Image | np.ndarray:
    """An image, or (N, 3) points in LPS mm, carried from one image's space to the other's.

    Args:
        transform: a result, its saved file, or the output folder of `lipreg register`.
        source: an image on any grid, a landmark file, or an (N, 3) array.
        output: a file to write as well.
        to: the space to carry it to, "fixed" or "moving". Images go to "fixed" by default.
        like, labels, fill: for images, as in `Result.warp`.
        point_units: "lps", "ras", "voxel0" or "voxel1", for points that do not say.
    """
    options: dict[str, Any] = {"like": like, "labels": labels, "fill": fill}
    values = carry(transform, source, output, to=to, point_units=point_units, **options).values
    return to_sitk(values) if isinstance(values, Volume) else values


def carry(
    transform: Result | PathLike,
    source: Any,
    output: PathLike | None,
    *,
    to: str | None,
    point_units: str | None,
    **image_options: Any,
) -> Carried:
    """`apply`, with word of what the source was taken for."""
    result, files = open_successful(transform)
    is_points = _is_points(source)
    unused = image_options if is_points else {"point_units": point_units}
    if given := [name for name, value in unused.items() if value is not None]:
        raise InputError(f"{given[0]} does not apply to {'points' if is_points else 'an image'}")
    if output is not None:
        (points_suffix if is_points else image_suffix)(output)
    files += source_files(source) + source_files(image_options["like"])
    with nullcontext() if output is None else staged_file(output, inputs=files) as stage:
        if is_points:
            points = _carry_points(result, source, to, point_units)
            if stage:
                write_points(stage, points)
            return Carried(points, "points")
        image, labels = _carry_image(result, source, to or "fixed", **image_options)
        if stage:
            write_volume(stage, image)
        return Carried(image, "labels" if labels else "image")


def _is_points(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return suffix_of(source, POINT_SUFFIXES) is not None and not os.path.isdir(source)
    return isinstance(source, list) or getattr(source, "ndim", 3) < 3


def _carry_points(result: Result, source: Any, to: str | None, units: str | None) -> np.ndarray:
    # ITK carries points against the images' direction, so either default would mislead someone.
    if to is None:
        raise InputError(
            "say where the points go: to (--to) moving for points of the fixed image, "
            "or fixed for points of the moving image"
        )
    result.grid_of(to)
    side = OTHER_SIDE[to]
    points = read_points(source, result.grid_of(side), units=units, name=f"{side} points")
    return result.to_fixed(points) if to == "fixed" else result.to_moving(points)


def _carry_image(
    result: Result,
    source: ImageLike,
    to: str,
    *,
    like: ImageLike | None,
    labels: bool | None,
    fill: float | None,
) -> tuple[Volume, bool]:
    grid = None if like is None else read_volume(like, name="reference image").grid
    image = read_volume(source)
    labels = looks_like_labels(image) if labels is None else labels
    return result.warp_volume(image, to=to, grid=grid, labels=labels, fill=fill), labels
