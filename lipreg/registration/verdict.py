"""Judge whether a verified field aligns the images, as a whole and in each region."""

from typing import NamedTuple

from lipreg.fields.deformation import Deformation
from lipreg.fields.sampling import Lookup
from lipreg.geometry import Volume
from lipreg.registration.problem import Fit, Problem
from lipreg.registration.regions import is_lung, regions
from lipreg.registration.similarity import JUDGE_BLUR_MM, JUDGE_POINTS, Match, body_residual, match
from lipreg.registration.summary import DOUBTFUL_MM, RESIDUAL_NOISE_HU, SIMILARITY_NOISE, Trust
from lipreg.registration.uncertainty import expected_errors
from lipreg.registration.verification import Verified


class Standard(NamedTuple):
    blur_mm: float
    similarity: float


# Unrelated patients stay below these, and one patient's scans lie above: see docs/benchmarks.md.
PLAIN, NOISY, LUNGLESS = (
    Standard(JUDGE_BLUR_MM, 0.4),
    Standard(3.0, 0.45),
    Standard(JUDGE_BLUR_MM, 0.45),
)
# A rigid or affine map cannot align fine detail, so it is judged by the outlines.
LINEAR = Standard(6.0, 0.3)
# A field that keeps less of the free fit's similarity than this is off by a vessel's width.
MIN_KEPT = 0.7
LEAST_JUDGED = JUDGE_POINTS // 30  # points, for a lung to fail by itself
# The doubtful share that earns a warning. The smallest lobe is a seventh of its lung.
LUNG_SHARE, OTHER_SHARE = 0.07, 0.3


class Verdict(NamedTuple):
    reason: str  # why the registration failed, or nothing
    trust: Trust
    uncertainty: Volume


def is_worse_than_none(problem: Problem, verified: Verified, *, is_linear: bool) -> bool:
    """Whether the scans agree as they lie, and do so better than under the field."""
    (blur_mm, needed), unmoved = _standard(problem, is_linear), problem.as_they_lie
    before = match(problem, unmoved, blur_mm).similarity()
    if (
        before < needed
        or match(problem, verified.in_frame, blur_mm).similarity() > before - SIMILARITY_NOISE
    ):
        return False
    scans = problem.fixed, problem.moving
    return (
        not problem.is_whole
        or body_residual(*scans, verified.in_frame)
        > body_residual(*scans, unmoved) - RESIDUAL_NOISE_HU
    )


def judge(
    problem: Problem, fit: Fit, verified: Verified, *, guaranteed: bool, is_linear: bool
) -> Verdict:
    blur_mm, needed = _standard(problem, is_linear)
    held = match(problem, verified.in_frame, blur_mm)
    after = free = held.similarity()
    if verified.budget_limited:
        free = match(problem, Deformation(fit.lattice, fit.pose), blur_mm).similarity()
    uncertainty = expected_errors(problem, verified.in_frame)
    parts = {
        name: Volume(mask, uncertainty.grid)
        for name, mask in regions(problem, uncertainty.grid).items()
    }
    what = "patient's lungs" if problem.fixed.is_lungs else "part of the same patient"
    reason = ""
    if problem.start.is_mirrored:
        reason = (
            "one scan is the mirror image of the other, so an axis is flipped in its header or "
            "in its array; correct that scan's orientation"
        )
    elif guaranteed and not verified.fold_free:
        reason = "the field could not be proven free of folds; try another seed"
    elif not free >= needed:
        reason = (
            f"the images still differ after the fit (similarity {free:.2f}, where "
            f"{needed} is needed); check that they show the same {what}"
        )
        if problem.fixed.is_ct != problem.moving.is_ct:
            reason += ". Only one seems to be a CT, and CT against MR or PET is unsupported"
    elif after < max(needed, MIN_KEPT * free):
        reason = (
            f"the budget of {problem.budget:g} is too tight for this motion: it lowers the "
            f"similarity from {free:.2f} to {after:.2f}; raise the budget"
        )
    elif not is_linear:
        reason = _failed_lung(held, parts, MIN_KEPT * needed)

    doubtful = uncertainty.array > DOUBTFUL_MM
    shares = {name: float(doubtful[part.array].mean()) for name, part in parts.items()}
    everywhere = sum(part.array for part in parts.values()) > 0
    unmatched = (
        problem.unmatched_on(uncertainty.grid).cpu().numpy() > 0.5
        if problem.unmatched
        else doubtful & False
    )
    trust: Trust = {
        "similarity_before": match(problem, problem.as_they_lie, blur_mm).similarity(),
        "similarity_after": after,
        "similarity_needed": needed,
        "uncertainty_mm": float(uncertainty.array[everywhere].mean()),
        "doubtful_share": float(doubtful[everywhere].mean()),
        "doubtful_shares": shares,
        "unmatched_ml": Volume(unmatched, uncertainty.grid).marked_ml,
        "warning": _warning(shares),
    }
    return Verdict(reason, trust, uncertainty)


def _standard(problem: Problem, is_linear: bool) -> Standard:
    if is_linear:
        return LINEAR
    return LUNGLESS if problem.is_lungless else NOISY if problem.is_shaded else PLAIN


def _failed_lung(held: Match, parts: dict[str, Volume], needed: float) -> str:
    for name in filter(is_lung, parts):
        inside = Lookup(parts[name])(held.points)[:, 0] > 0.5
        if inside.sum() >= LEAST_JUDGED and (own := held.similarity(inside)) < needed:
            return (
                f"the {name} still differs after the fit (similarity {own:.2f}, where "
                f"{needed:.2f} is needed); to fit the rest alone, give masks of it with "
                'region="lungs" (--region lungs)'
            )
    return ""


def _warning(shares: dict[str, float]) -> str:
    named = [
        f"{share:.0%} of the {name}"
        for name, share in shares.items()
        if share > (LUNG_SHARE if is_lung(name) else OTHER_SHARE)
    ]
    return f"{' and '.join(named)} may be over {DOUBTFUL_MM:g} mm off" if named else ""
