"""Gather a registration's summary."""

import json
from importlib.metadata import version
from typing import Literal

import numpy as np

from lipreg.fields.figures import LandmarkErrors
from lipreg.fields.metrics import at_nodes, landmark_errors, volume_change
from lipreg.fields.rigid import degrees_of
from lipreg.registration.methods import LINEAR
from lipreg.registration.problem import Fit, Problem
from lipreg.registration.settings import Settings
from lipreg.registration.similarity import body_residual
from lipreg.registration.summary import BodyFigures, Summary
from lipreg.registration.verdict import Verdict
from lipreg.registration.verification import Verified


def summarise(
    problem: Problem,
    settings: Settings,
    fit: Fit,
    verified: Verified,
    verdict: Verdict,
    landmarks: tuple[np.ndarray, np.ndarray] | None,
    *,
    given_masks: bool,
) -> Summary:
    """All but the time."""
    deformation, mask = verified.deformation, problem.fixed.region
    # Where a field may fold, every voxel counts.
    sampled = at_nodes(mask, deformation) if verified.fold_free else mask
    has_lungs = problem.fixed.is_lungs and problem.moving.is_lungs
    fitted: Literal["body", "lungs", "masks"] = (
        "body" if problem.is_whole else "lungs" if has_lungs else "masks"
    )
    if settings.method in LINEAR:
        fitted = "masks" if given_masks or has_lungs else "body"
    errors: LandmarkErrors = {}
    if landmarks is not None:
        start, truth = landmarks
        errors = landmark_errors(
            start, deformation.forward(start), truth, problem.moving.source.grid
        )
    turn = verified.exempt.turn if verified.exempt else np.eye(3)
    sides = {"fixed": problem.fixed, "moving": problem.moving}
    gaps = {side: scan.source.grid.provenance.gap_mm for side, scan in sides.items()}
    lacks = [
        f"the {side} image has a gap of {mm:g} mm with no data" for side, mm in gaps.items() if mm
    ]
    return {
        "status": "failed" if verdict.reason else "ok",
        "reason": verdict.reason,
        "fitted": fitted,
        "has_lungs": has_lungs,
        "budget_limited": verified.budget_limited,
        "fold_free": verified.fold_free,
        "proven_bound": verified.proven_bound,
        "max_strain": verified.max_strain,
        "tissues": verified.tissues,
        "network_bounds": fit.bounds,
        **volume_change(deformation, sampled, problem.device),
        **verdict.trust,
        "warning": "; ".join(filter(None, [verdict.trust["warning"], *lacks])),
        "gap_mm": max(gaps.values()),
        "turn_degrees": degrees_of(
            turn if deformation.pose is None else deformation.pose[:3, :3] @ turn
        ),
        **_body_figures(problem, verified),
        **errors,
        "method": settings.method,
        "options": json.loads(json.dumps(settings.options, default=np.generic.item)),
        "region": settings.region,
        "initial": settings.initial_name,
        "budget": problem.budget,
        "seed": int(settings.seed),
        "device": problem.device.type,
        "seconds": 0.0,
        "version": version("lipreg"),
    }


def _body_figures(problem: Problem, verified: Verified) -> BodyFigures:
    if verified.exempt is None:
        return {}
    layer, scans = verified.exempt.slip_layer, (problem.fixed, problem.moving)
    figures: BodyFigures = {
        "slip_layer_ml": layer.marked_ml if layer else 0.0,
        "max_slip_mm": verified.max_slip_mm,
    }
    if problem.fixed.is_ct:
        figures["residual_hu_before"] = body_residual(*scans, problem.as_they_lie)
        figures["residual_hu_after"] = body_residual(*scans, verified.in_frame)
    return figures
