"""From images and masks as they were given to scans, and so to what is fitted."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lipreg.anatomy.lungs import Anatomy
from lipreg.anatomy.reading import Reading
from lipreg.api.masks import check_same_part, check_sides, given_mask, leaves_out_lung
from lipreg.errors import InputError
from lipreg.fields.deformation import Deformation
from lipreg.fields.resample import resample
from lipreg.fields.rigid import nearest_turn
from lipreg.geometry import AXIAL, Volume, mapped
from lipreg.io.images import ImageLike
from lipreg.nn import choose_device
from lipreg.registration.methods import LINEAR, PAPERS
from lipreg.registration.problem import Problem
from lipreg.registration.scan import Scan, prepare
from lipreg.registration.settings import Settings
from lipreg.registration.start.frames import patient_axes, pose_of
from lipreg.registration.start.search import Search, Start
from lipreg.registration.start.sketch import CENTRE_BLUR_MM, Sketch
from lipreg.registration.tones import Tones

MIN_VOXELS_PER_AXIS = 4
# Lungs lead the fit if each scan has the first, or if they share the second under the start.
# Less may be bowel. A cone beam's shadows pass for lung more easily, so it needs the third.
PLAINLY_LUNG_ML, SHARED_LUNG_ML, SHADED_LUNG_ML = 800.0, 80.0, 300.0


class Source:
    """An image and its mask, if one was given. What is found in them serves every pair."""

    def __init__(self, name: str, image: Volume, mask: ImageLike | None, device: str) -> None:
        if min(image.grid.shape) < MIN_VOXELS_PER_AXIS:
            raise InputError(
                f"the {name} image is only {min(image.grid.shape)} voxels thick, "
                f"and a 3D registration needs {MIN_VOXELS_PER_AXIS}"
            )
        self.name, self._device = name, choose_device(device)
        self.mask = None if mask is None else given_mask(mask, image, name)
        self.reading = Reading.of(image)
        self._anatomies: dict[bytes, Anatomy] = {}
        self._rough: dict[bytes, Volume | None] = {}
        self._scans: dict[tuple[Any, ...], Scan] = {}

    @cached_property
    def sketch(self) -> Sketch:
        return Sketch.of(self.reading, self.name, self._device)

    def anatomy(self, axes: np.ndarray) -> Anatomy:
        if (key := axes.tobytes()) not in self._anatomies:
            self._anatomies[key] = Anatomy(self.reading, f"{self.name} image", axes)
        return self._anatomies[key]

    def scan(self, axes: np.ndarray, part: str, *, whole: bool) -> Scan:
        """Round the given mask, or else round the `part` that is found: "lungs" or "body"."""
        if (key := (axes.tobytes(), part, whole)) not in self._scans:
            mask, more = self.mask, None
            if mask is None:
                mask = getattr(self.anatomy(axes), part)()
            elif whole and self.reading.is_ct and leaves_out_lung(mask, self.sketch):
                anatomy = self.anatomy(axes)
                more = anatomy.lungs() if anatomy.rough_lungs else None
            self._anatomies.clear()
            options: dict[str, Any] = {
                "axes": axes,
                "window": part,
                "whole": whole,
                "more_lung": more,
            }
            self._scans[key] = prepare(self.reading, mask, self.name, self._device, **options)
        return self._scans[key]

    def rough_lungs(self, axes: np.ndarray) -> Volume | None:
        if (key := axes.tobytes()) not in self._rough:
            self._rough[key] = self.anatomy(axes).rough_lungs
        return self._rough[key]


def pose_problem(
    fixed: Source, moving: Source, settings: Settings, neighbour: Deformation | None = None
) -> Problem:
    """Find the start and the anatomy. A `neighbour` is the field of a pair much like this one."""
    sources, is_papers = (fixed, moving), settings.method in PAPERS
    _check_modalities(fixed, moving)
    start, axes, pose = Start(np.eye(4)), AXIAL, None
    # The paper's methods keep the starts that they were published with.
    if not is_papers:
        if fixed.mask and moving.mask:
            check_sides((fixed.mask, moving.mask), (fixed.sketch, moving.sketch))
        start = _start(fixed, moving, settings, neighbour)
        axes = patient_axes(fixed.sketch, moving.sketch, nearest_turn(start.matrix))
        pose = pose_of(start.matrix, fixed.sketch.centre)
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
    first, second = (s.scan(a, part, whole=whole) for s, a in zip(sources, both_axes, strict=True))
    if pose is not None:
        second = second.moved(np.linalg.inv(pose))
        start = start.less(pose)
    if not unmasked:
        check_same_part(first, second, start)
    generator = torch.Generator().manual_seed(int(settings.seed))
    warm = neighbour.unposed if neighbour else None
    return Problem(
        first, second, float(settings.budget), generator, settings.progress, start, pose, warm
    )


def _lungs_lead(sources: Sequence[Source], axes: Sequence[np.ndarray], start: Start) -> bool:
    fixed, moving = map(Source.rough_lungs, sources, axes)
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
        return Start(np.eye(4) if neighbour.pose is None else neighbour.pose)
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
