"""The same figures for lipreg's transform and for any other tool's displacement field."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lipreg.api.comparison import compare, read_pair
from lipreg.api.imported import EVERYWHERE, Imported, imported
from lipreg.api.own_scans import own_scans
from lipreg.api.result import OTHER_SIDE, Result, load, transform_file
from lipreg.cores import both, sharing_cores
from lipreg.errors import InputError
from lipreg.fields.certificate import Exempt, prove
from lipreg.fields.deformation import Deformation
from lipreg.fields.figures import TOLERANCES
from lipreg.fields.metrics import folded_voxels, landmark_errors, volume_change
from lipreg.fields.resample import mask_on, nearest_at
from lipreg.fields.sampling import CPU, values_at
from lipreg.geometry import Grid, Volume, mapped
from lipreg.io import itk, nifti
from lipreg.io.atomic import staged_file
from lipreg.io.fields import read_field
from lipreg.io.images import ImageLike, read_labels, read_volumes, source_files
from lipreg.io.paths import PathLike, output_suffix, suffix_of
from lipreg.io.points import PointsLike, read_point_pairs, read_points
from lipreg.nn import full_precision
from lipreg.report.structures import Comparison, structures_page


@sharing_cores()
def evaluate(
    transform: Result | ImageLike,
    *,
    fixed_points: PointsLike | None = None,
    moving_points: PointsLike | None = None,
    point_units: str | None = None,
    fixed_labels: ImageLike | None = None,
    moving_labels: ImageLike | None = None,
    mask: ImageLike | None = None,
    fixed: ImageLike | None = None,
    moving: ImageLike | None = None,
    report: PathLike | None = None,
) -> dict[str, Any]:
    """TRE, Dice, folding and strain. docs/transforms.md defines each figure.

    Args:
        transform: a result, its saved file or folder, a displacement field on any grid, or a
            DICOM registration object.
        fixed_points, moving_points: landmarks, for the TRE.
        fixed_labels, moving_labels: label maps on any grids, RTSTRUCTs or SEGs, for the figures
            of each structure.
        mask: nonzero where `folding_ratio` and `log_det_j_sd` are taken. By default everywhere.
        fixed, moving: the images, whose grids a displacement field does not tell. Landmarks in
            voxels need both, and the snapped TRE needs `moving`.
        report: an HTML file to write, with the structures' figures and their contours.
    """
    if (fixed_points is None) != (moving_points is None):
        raise InputError("fixed and moving points must be given together")
    if (fixed_labels is None) != (moving_labels is None):
        raise InputError("fixed and moving labels must be given together")
    if report is not None and fixed_labels is None:
        raise InputError("the report of an evaluation shows structures: give both sets of labels")
    deformation, defined, result = _open(transform)
    grid, exempt = defined.grid, result.exempt if result else None
    scans = _read_scans(result, {"fixed": fixed, "moving": moving})
    images = {side: scan.grid for side, scan in scans.items()}
    if result and not isinstance(result, Imported):
        images = {side: result.grid_of(side) for side in OTHER_SIDE} | images
    if grid.matches(EVERYWHERE):  # a matrix has no grid of its own
        grid = images.get("fixed", grid)
    region = np.array(True)
    if mask is not None and not grid.matches(EVERYWHERE):  # a matrix is the same in any mask
        region = mask_on(read_labels(mask, grid, "mask", "fixed", is_mask=True), grid).array
        if not region.any():
            raise InputError("the mask is empty, or lies outside the field")
    figures: dict[str, Any] = {}
    with full_precision(CPU):
        if fixed_points is not None and moving_points is not None:
            points = {"fixed": fixed_points, "moving": moving_points}
            figures |= _landmark_figures(deformation, defined, images, points, point_units)
        if fixed_labels is not None and moving_labels is not None:
            sets = read_pair({"fixed": fixed_labels, "moving": moving_labels}, images, result)
            found = compare(*sets, deformation, defined, images.get("fixed"), result)
            figures |= _structure_figures(found)
            if report is not None:
                given = transform, fixed_points, moving_points, fixed_labels, moving_labels, mask
                _write_report(report, found, result, scans, (*given, fixed, moving))
        inside = Volume(np.broadcast_to(region, grid.shape), grid)
        proofs, change = both(
            lambda: _proofs(deformation, grid, exempt), lambda: volume_change(deformation, inside)
        )
    return figures | proofs | dict(change)


def _proofs(deformation: Deformation, grid: Grid, exempt: Exempt | None) -> dict[str, Any]:
    gradient, fold_free = prove(deformation.lattice, within=grid)
    strain = prove(deformation.lattice, exempt=exempt).max_strain if exempt else gradient
    if deformation.pose is not None:
        # With the pose's turn R, the gradient is R J - I, which is as long as J - Rᵀ.
        turned = Exempt(deformation.pose[:3, :3].T, None)
        gradient = prove(deformation.lattice, exempt=turned).max_strain
    return {
        "max_strain": strain,
        "max_gradient": gradient,
        "fold_free": fold_free,
        "folded_voxels": 0 if fold_free else folded_voxels(deformation, grid),
    }


def _open(transform: Any) -> tuple[Deformation, Volume, Result | None]:
    """The deformation, a mask of where it is defined, and the result if it is more than a field."""
    is_path = isinstance(transform, str | os.PathLike)
    if is_path and not suffix_of(transform, (*nifti.SUFFIXES, *itk.FORMATS)):
        transform = imported(transform) or load(transform)
    if isinstance(transform, Imported):
        return transform.deformation, transform.fixed_mask, transform
    if isinstance(transform, Result):
        deformation, grid, result = transform.deformation, transform.fixed_grid, transform
    else:
        field = read_field(transform)
        deformation, grid, result = Deformation(field), field.grid, None
    return deformation, Volume(np.broadcast_to(True, grid.shape), grid), result


def _read_scans(result: Result | None, sources: dict[str, ImageLike | None]) -> dict[str, Volume]:
    scans = read_volumes({side: source for side, source in sources.items() if source is not None})
    for side, scan in scans.items():
        if result:
            result.check_drawn_on(scan.grid.provenance, side, f"the image given as {side}")
    return scans


def _write_report(
    path: PathLike,
    comparisons: dict[int | str, Comparison],
    result: Result | None,
    scans: dict[str, Volume],
    sources: Iterable[Any],
) -> None:
    files: list[PathLike] = [file for source in sources for file in source_files(source)]
    files += [transform_file(file) for file in files] + list(result.input_files if result else ())
    fixed = scans.get("fixed") or (result.fixed if result else None)
    if isinstance(result, Imported):
        result = None
    elif result and len(scans) == 2:
        own = own_scans(result, scans)
        result = replace(result, fixed=own["fixed"], moving=own["moving"])
    output_suffix(path, (".html",))
    with staged_file(path, inputs=files) as stage:
        page = structures_page(list(comparisons.values()), result, fixed)
        stage.write_text(page, "utf-8", errors="replace")


def _landmark_figures(
    deformation: Deformation,
    defined: Volume,
    images: dict[str, Grid],
    points: dict[str, PointsLike],
    units: str | None,
) -> dict[str, Any]:
    grid = defined.grid
    # With no grid of its own, a matrix needs another to tell voxels from millimetres.
    other = grid.subgrid((0, 0, 0), 0.5, grid.shape) if grid.matches(EVERYWHERE) else grid
    for side in (side for side in points if side not in images):
        options: dict[str, Any] = {"units": units, "name": f"{side} points", "allow_outside": True}
        here, there = (read_points(points[side], g, **options) for g in (other, EVERYWHERE))
        if not np.array_equal(here, there):
            raise InputError(
                f"the {side} points are in voxels, and a field does not tell the {side} image's "
                f"grid: give that image as {side} (--{side})"
            )
    grids = images.get("fixed", EVERYWHERE), images.get("moving", EVERYWHERE)
    start, truth = read_point_pairs(points["fixed"], points["moving"], *grids, units=units)
    if (outside := ~nearest_at(defined, start)).any():
        raise InputError(
            f"{outside.sum()} of {len(start)} fixed points lie outside the field, first point "
            f"{outside.argmax() + 1}; it may be cropped or lie on the moving image, or the points "
            "may be in other units"
        )
    # Only the nodes in reach are copied, as another tool's lattice has one for every voxel.
    ends = start + values_at(deformation.lattice, start)
    ends = ends if deformation.pose is None else mapped(deformation.pose, ends)
    errors = landmark_errors(start, ends, truth, grids[1])
    return {
        "landmarks": len(start),
        **{k: value for k, value in errors.items() if "moving" in images or "snapped" not in k},
    }


def _structure_figures(comparisons: dict[int | str, Comparison]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for name in ("dice_before", "dice"):
        scores = {key: one.figures[name] for key, one in comparisons.items()}
        figures[name] = {key: score for key, score in scores.items() if score is not None}
        figures[f"{name}_mean"] = float(np.mean(list(figures[name].values())))
    return figures | {
        "structures": {key: one.figures for key, one in comparisons.items()},
        "tolerances": dict(TOLERANCES),
    }
