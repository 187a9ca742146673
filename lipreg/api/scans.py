"""From two sources to a problem: the start, the frames, and what is fitted."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from lipreg.api.masks import check_same_part, check_sides
from lipreg.api.sources import Source
from lipreg.budget.tissues import tissue_budgets
from lipreg.cores import both, in_parallel
from lipreg.errors import InputError
from lipreg.fields.deformation import Deformation
from lipreg.fields.resample import resample
from lipreg.fields.rigid import nearest_matrix, nearest_turn
from lipreg.geometry import AXIAL, Volume, mapped
from lipreg.registration.methods import DEFAULT_METHOD, LINEAR, PAPERS
from lipreg.registration.problem import Problem
from lipreg.registration.settings import Settings
from lipreg.registration.start.frames import patient_axes, pose_of
from lipreg.registration.start.search import Search, Start
from lipreg.registration.start.sketch import CENTRE_BLUR_MM
from lipreg.registration.tissues import Parts, given_tissues
from lipreg.registration.tones import Tones

# Lungs lead the fit if each scan has the first, or if they share the second under the start.
# Less may be bowel. A cone beam's shadows pass for lung more easily, so it needs the third.
PLAINLY_LUNG_ML, SHARED_LUNG_ML, SHADED_LUNG_ML = 800.0, 80.0, 300.0


def pose_problem(
    fixed: Source,
    moving: Source,
    settings: Settings,
    parts: Parts,
    neighbour: Deformation | None = None,
) -> Problem:
    """Find the start and the anatomy. A `neighbour` is the field of a pair much like this one."""
    sources, is_papers = (fixed, moving), settings.method in PAPERS
    _check_modalities(fixed, moving)
    start, axes, pose = Start(np.eye(4)), AXIAL, None
    # The paper's methods keep the starts that they were published with.
    if not is_papers:
        sketches = both(lambda: fixed.sketch, lambda: moving.sketch)

        def look_at_masks() -> None:
            if fixed.mask and moving.mask:
                check_sides((fixed.mask, moving.mask), sketches)
            # Nearly every patient lies as the header says, so this need not wait for the start.
            in_parallel(lambda source: source.mask or source.rough_lungs(AXIAL), sources)

        _, start = both(look_at_masks, lambda: _start(fixed, moving, settings, neighbour))
        axes = patient_axes(*sketches, nearest_turn(start.matrix))
        pose = neighbour.pose if neighbour else pose_of(start.matrix, fixed.sketch.centre)
    both_axes = axes, axes if pose is None else pose[:3, :3] @ axes

    unmasked = not (fixed.mask or moving.mask)
    part = "body" if settings.region == "body" else "lungs"
    whole = False
    if settings.method in LINEAR:
        part = "body" if unmasked and settings.region != "lungs" else part
    elif not is_papers and settings.region != "lungs":
        whole = unmasked or settings.region == "auto"
        if unmasked:
            part = "lungs" if _lungs_lead(sources, both_axes, start) else "body"
    first, second = in_parallel(lambda s, a: s.scan(a, part, whole=whole), sources, both_axes)
    if pose is not None:
        second = second.moved(np.linalg.inv(pose))
        start = start.less(pose)
    if not unmasked:
        check_same_part(first, second, start)
    generator = torch.Generator().manual_seed(int(settings.seed))
    warm = neighbour.unposed if neighbour else None
    budgets = tissue_budgets(settings.budget)
    problem = Problem(
        first, second, max(budgets.values()), generator, settings.progress, start, pose, warm
    )
    if settings.method != DEFAULT_METHOD:
        return problem
    lattice = problem.field_lattice()
    return replace(problem, tissues=given_tissues(first, lattice, budgets, parts))


def _lungs_lead(sources: Sequence[Source], axes: Sequence[np.ndarray], start: Start) -> bool:
    fixed, moving = in_parallel(Source.rough_lungs, sources, axes)
    if fixed is None or moving is None:
        return False
    is_shaded = any(source.reading.is_shaded for source in sources)
    if not is_shaded and min(fixed.marked_ml, moving.marked_ml) >= PLAINLY_LUNG_ML:
        return True
    there = Volume(moving.array, moving.grid.moved(np.linalg.inv(start.matrix)))
    shared = Volume(fixed.array & resample(there, fixed.grid, labels=True).array, fixed.grid)
    return shared.marked_ml >= (SHADED_LUNG_ML if is_shaded else SHARED_LUNG_ML)


def _start(
    fixed: Source, moving: Source, settings: Settings, neighbour: Deformation | None
) -> Start:
    if neighbour:
        points = fixed.sketch.points(CENTRE_BLUR_MM, 1000).double().cpu().numpy()
        return Start(nearest_matrix(neighbour, points))
    if (given := settings.initial_matrix()) is not None:
        there = mapped(given, fixed.sketch.points(CENTRE_BLUR_MM, 1000).cpu().numpy())
        if not moving.reading.source.grid.contains(there).any():
            raise InputError(
                "the scans do not overlap under the initial transform; it must lead from fixed "
                "to moving points, in LPS mm. Leave it out to search for the start"
            )
        return Start(given)
    return Search(fixed.sketch, moving.sketch).start()


def _check_modalities(fixed: Source, moving: Source) -> None:
    """With a mask, a CT that is scaled or cropped past recognition may still be tried."""
    for ct, other in ((fixed, moving), (moving, fixed)):
        if ct.reading.is_ct and not (other.reading.is_ct or other.mask):
            Tones.of(other.reading, other.name)  # a blank image has a plainer message
            raise InputError(
                f"the {ct.name} image is a CT, and the values of the {other.name} image are not "
                "those of one. CT against MR or PET is unsupported; give two CTs in HU"
            )
