"""Register one pair of images."""

import json
from collections.abc import Iterable
from time import perf_counter
from typing import Any

import numpy as np
import torch

from lipreg.api.result import Result
from lipreg.api.scans import load_scans
from lipreg.errors import RegistrationError
from lipreg.fields.deformation import Deformation
from lipreg.fields.figures import LandmarkErrors
from lipreg.fields.metrics import boxed_determinant, landmark_errors, volume_change
from lipreg.fields.rigid import degrees_of
from lipreg.io.images import ImageLike, read_volume, source_files
from lipreg.io.points import PointsLike, read_point_pairs
from lipreg.nn import fitting
from lipreg.registration.methods import GUARANTEED, METHODS
from lipreg.registration.problem import Fit, Problem
from lipreg.registration.scan import Scan
from lipreg.registration.settings import Settings
from lipreg.registration.similarity import body_residual
from lipreg.registration.summary import BodyFigures, Summary
from lipreg.registration.verdict import Verdict, judge
from lipreg.registration.verification import Verified, verify


def register(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    method: str = Settings.method,
    budget: float = Settings.budget,
    device: str = Settings.device,
    seed: int = Settings.seed,
    region: str = Settings.region,
    fixed_points: PointsLike | None = None,
    moving_points: PointsLike | None = None,
    point_units: str | None = None,
    progress: bool = Settings.progress,
    **options: Any,
) -> Result:
    """Find where each point of `fixed` lies in `moving`.

    Args:
        fixed, moving: paths, DICOM folders, SimpleITK or nibabel images, or (array, affine).
        fixed_mask, moving_mask: nonzero in the lungs of a CT, where a missing one is found. In
            other images, and with `region="body"`, they bound the fit.
        method: "lipreg", or one of the paper's methods, which can fold (docs/methods.md).
        budget: the largest strain of tissue, in mm per mm.
        region: "auto" for the whole body in a CT, "lungs" for them alone, or "body".
        fixed_points, moving_points: landmarks for the summary's TRE. They never steer the fit.
        point_units: "lps", "ras", "voxel0" or "voxel1", for landmark files that do not say.
        options: the method's own, such as `quality="fast"` or `sliding=False`.

    Raises:
        InputError: an input cannot be used.
        RegistrationError: the images could not be aligned. Its `result` holds the attempt.
    """
    began = perf_counter()
    settings = Settings(method, budget, device, seed, region, progress, options)
    fixed_image = read_volume(fixed, name="fixed image")
    moving_image = read_volume(moving, name="moving image")
    landmarks = None
    if fixed_points is not None or moving_points is not None:
        grids = fixed_image.grid, moving_image.grid
        landmarks = read_point_pairs(fixed_points, moving_points, *grids, units=point_units)
    images = {"fixed": fixed_image, "moving": moving_image}
    scans = load_scans(images, (fixed_mask, moving_mask), settings)
    result = register_scans(
        next(scans),
        next(scans),
        settings,
        began=began,
        landmarks=landmarks,
        sources=(fixed, moving, fixed_mask, moving_mask, fixed_points, moving_points),
    )
    if result.summary["status"] != "ok":
        raise RegistrationError(f"the registration failed: {result.summary['reason']}", result)
    return result


def register_scans(
    fixed: Scan,
    moving: Scan,
    settings: Settings,
    *,
    began: float,
    start: Deformation | None = None,
    landmarks: tuple[np.ndarray, np.ndarray] | None = None,
    sources: Iterable[object] = (),
) -> Result:
    """The method's steps, on prepared scans. A failure shows in the summary's status alone."""
    generator = torch.Generator().manual_seed(int(settings.seed))
    problem = Problem(fixed, moving, float(settings.budget), generator, settings.progress, start)
    guaranteed = settings.method in GUARANTEED
    with fitting(problem.device):
        fit = METHODS[settings.method](problem, **settings.options)
        verified = verify(problem, fit, guaranteed=guaranteed)
        verdict = judge(problem, fit.lattice, verified, guaranteed=guaranteed)
        summary = _summary(problem, settings, fit, verified, verdict, landmarks, began)
    files = [path.absolute() for source in sources for path in source_files(source)]
    masks, images = (fixed.region, moving.region), (fixed.source, moving.source)
    body = problem.bodies[0].mask if problem.is_whole else None
    deformation, tissue = verified.deformation, verified.tissue
    return Result(deformation, *masks, summary, fit.losses, *images, landmarks, files, body, tissue)


def _summary(
    problem: Problem,
    settings: Settings,
    fit: Fit,
    verified: Verified,
    verdict: Verdict,
    landmarks: tuple[np.ndarray, np.ndarray] | None,
    began: float,
) -> Summary:
    deformation, mask = verified.deformation, problem.fixed.region
    det, box = boxed_determinant(deformation, mask.grid, problem.device)
    in_lungs = problem.fixed.is_lungs and problem.moving.is_lungs and settings.region != "body"
    errors: LandmarkErrors = {}
    if landmarks is not None:
        start, truth = landmarks
        errors = landmark_errors(
            start, deformation.forward(start), truth, problem.moving.source.grid
        )
    return {
        "status": "failed" if verdict.reason else "ok",
        "reason": verdict.reason,
        "fitted": "body" if problem.is_whole else "lungs" if in_lungs else "masks",
        "budget_limited": verified.budget_limited,
        "fold_free": verified.fold_free,
        "proven_bound": verified.proven_bound,
        "max_strain": verified.max_strain,
        "network_bounds": fit.bounds,
        **volume_change(det, mask.array[box]),
        "similarity_before": verdict.similarity_before,
        "similarity_after": verdict.similarity_after,
        **_body_figures(problem, verified),
        **errors,
        "method": settings.method,
        "options": json.loads(json.dumps(settings.options, default=np.generic.item)),
        "region": settings.region,
        "budget": problem.budget,
        "seed": int(settings.seed),
        "device": problem.device.type,
        "seconds": perf_counter() - began,
    }


def _body_figures(problem: Problem, verified: Verified) -> BodyFigures:
    if verified.tissue is None:
        return {}
    (turn, layer), scans = verified.tissue, (problem.fixed, problem.moving)
    mm3 = np.count_nonzero(layer.array) * layer.grid.voxel_volume if layer else 0
    return {
        "slip_layer_ml": float(mm3 / 1000),
        "max_slip_mm": verified.max_slip_mm,
        "turn_degrees": degrees_of(turn),
        "residual_hu_before": body_residual(*scans, None),
        "residual_hu_after": body_residual(*scans, verified.deformation),
    }
