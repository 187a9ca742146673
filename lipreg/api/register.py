"""Register one pair of images."""

from collections.abc import Iterable
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from lipreg.anatomy.fingerprint import fingerprint
from lipreg.api.masks import given_parts
from lipreg.api.result import Result
from lipreg.api.scans import pose_problem
from lipreg.api.sources import Source
from lipreg.budget.tissues import Budget
from lipreg.cores import sharing_cores
from lipreg.errors import RegistrationError
from lipreg.fields.deformation import Deformation
from lipreg.geometry import Volume
from lipreg.io.images import ImageLike, read_volumes, source_files
from lipreg.io.matrices import MatrixLike
from lipreg.io.points import PointsLike, read_point_pairs
from lipreg.nn import choose_device, fitting
from lipreg.registration.figures import summarise
from lipreg.registration.methods import LINEAR, METHODS, PAPERS
from lipreg.registration.problem import Fit
from lipreg.registration.settings import Settings
from lipreg.registration.tissues import Parts
from lipreg.registration.verdict import is_worse_than_none, judge
from lipreg.registration.verification import verify


@sharing_cores()
def register(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    method: str = Settings.method,
    budget: Budget = Settings.budget,
    rigid: ImageLike | None = None,
    fixed_labels: ImageLike | None = None,
    device: str = Settings.device,
    seed: int = Settings.seed,
    region: str = Settings.region,
    initial: MatrixLike = Settings.initial,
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
        method: "lipreg", "rigid", "affine", or one of the paper's, which can fold.
        budget: the largest strain of tissue, in mm per mm. Bone and solid lesions have tighter
            ones. A mapping sets them by name and by label: `{"default": 1, "bone": 0.05, 3: 0.2}`.
        rigid: a mask in the fixed image, of parts that must each keep their shape.
        fixed_labels: the label map of the fixed image to which `budget` refers.
        region: "auto" for the whole body, "lungs" for them alone, or "body".
        initial: "auto" to search for the start, "header" to start as the scans lie, or a map from
            fixed to moving points: a 4×4 matrix in LPS mm, an ITK transform, or its file.
        fixed_points, moving_points: landmarks for the summary's TRE. They never steer the fit.
        point_units: "lps", "ras", "voxel0" or "voxel1", for landmark files that do not say.
        options: the method's own, such as `quality="fast"` or `sliding=False`.

    Raises:
        InputError: an input cannot be used.
        RegistrationError: the images could not be aligned. Its `result` holds the attempt.
    """
    began = perf_counter()
    settings = Settings(method, budget, device, seed, region, progress, initial, options)
    fixed_image, moving_image = read_volumes({"fixed": fixed, "moving": moving}).values()
    landmarks = None
    if fixed_points is not None or moving_points is not None:
        grids = fixed_image.grid, moving_image.grid
        landmarks = read_point_pairs(fixed_points, moving_points, *grids, units=point_units)
    sources = (
        fixed,
        moving,
        fixed_mask,
        moving_mask,
        rigid,
        fixed_labels,
        fixed_points,
        moving_points,
        settings.initial_file,
    )
    result = register_sources(
        Source("fixed", fixed_image, fixed_mask, device),
        Source("moving", moving_image, moving_mask, device),
        settings,
        given_parts(rigid, fixed_labels, fixed_image, settings),
        began=began,
        landmarks=landmarks,
        files=sources,
    )
    if result.summary["status"] != "ok":
        raise RegistrationError(f"the registration failed: {result.summary['reason']}", result)
    return result


@sharing_cores()
def register_sources(
    fixed: Source,
    moving: Source,
    settings: Settings,
    parts: Parts,
    *,
    began: float,
    neighbour: Deformation | None = None,
    landmarks: tuple[np.ndarray, np.ndarray] | None = None,
    files: Iterable[object] = (),
) -> Result:
    """The method's steps. A failure shows in the summary's status alone."""
    guaranteed, is_linear = settings.method not in PAPERS, settings.method in LINEAR
    with fitting(choose_device(settings.device)):
        problem = pose_problem(fixed, moving, settings, parts, neighbour)
        fit = METHODS[settings.method](problem, **settings.options)
        problem = replace(problem, unmatched=fit.unmatched)
        verified = verify(problem, fit, guaranteed=guaranteed)
        if guaranteed and is_worse_than_none(problem, verified, is_linear=is_linear):
            still = problem.as_they_lie
            fit = Fit(still.lattice, fit.losses, [], pose=still.pose, tissues=fit.tissues)
            verified = verify(problem, fit, guaranteed=True)
        verdict = judge(problem, fit, verified, guaranteed=guaranteed, is_linear=is_linear)
        given = fixed.mask is not None or moving.mask is not None
        summary = summarise(problem, settings, fit, verified, verdict, landmarks, given_masks=given)
    summary["seconds"] = perf_counter() - began
    return Result(
        verified.deformation,
        Volume(problem.fixed.region.array, problem.fixed.source.grid),
        Volume(problem.moving.region.array, problem.moving.source.grid),
        summary,
        fit.losses,
        problem.fixed.source,
        problem.moving.source,
        landmarks,
        [path.absolute() for source in files for path in source_files(source)],
        problem.fixed.seen_body() if problem.is_whole else None,
        verified.exempt,
        verdict.uncertainty,
        verified.tissue_labels,
        {
            side: fingerprint(scan.source, scan.region)
            for side, scan in (("fixed", problem.fixed), ("moving", problem.moving))
        },
    )
