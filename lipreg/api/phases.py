"""4DCT: every phase registered to one reference, each starting from its neighbour."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from time import perf_counter
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.typing import ArrayLike

from lipreg.anatomy.kinds import default_fill
from lipreg.api.masks import given_parts
from lipreg.api.register import register_sources
from lipreg.api.result import Result, read_carried
from lipreg.api.sources import Source
from lipreg.api.structures import carry_structures, check_lies_on, redrawn
from lipreg.api.tracks import Track
from lipreg.cores import sharing_cores
from lipreg.errors import InputError, RegistrationError
from lipreg.fields.resample import check_overlap, resample
from lipreg.geometry import Grid, Volume
from lipreg.io.atomic import staged_file
from lipreg.io.dicom.series import Series
from lipreg.io.images import (
    ImageLike,
    read_labels,
    read_phases,
    read_phases_with_series,
    read_structures,
    read_with_series,
    to_sitk,
)
from lipreg.io.labels import looks_like_labels
from lipreg.io.paths import PathLike
from lipreg.io.structures import StructureSet
from lipreg.registration.settings import Settings
from lipreg.report.cycle import cycle_page

type Phases = Sequence[ImageLike] | ImageLike


@dataclass(frozen=True, eq=False)
class Cycle:
    """`results[k]` has the reference as its fixed image and phase k as its moving one."""

    reference: int
    results: dict[int, Result]

    def __len__(self) -> int:
        return len(self.results) + 1

    @sharing_cores()
    def carry_points(self, points: ArrayLike) -> np.ndarray:
        """(phases, N, 3) positions of (N, 3) points of the reference, in LPS mm."""
        moved = {phase: result.to_moving(points) for phase, result in self.results.items()}
        return np.stack([moved.get(phase, np.asarray(points)) for phase in range(len(self))])

    @sharing_cores()
    def carry(self, image: ImageLike, *, labels: bool | None = None) -> list[sitk.Image]:
        """Contours, or any image, of the reference, on the grid of each phase."""
        volume, is_drawn = read_carried(
            image,
            self._first.fixed_grid,
            lambda found: check_drawn_on_reference(found, self._grids, self.reference),
        )
        labels = is_drawn or labels
        return [to_sitk(self.carry_volume(volume, phase, labels)) for phase in range(len(self))]

    @sharing_cores()
    def carry_volume(self, image: Volume, phase: int, labels: bool | None) -> Volume:
        """`carry` to one phase, without the conversions to and from SimpleITK."""
        labels = looks_like_labels(image) if labels is None else labels
        if phase != self.reference:
            return self.results[phase].warp_volume(image, to="moving", labels=labels)
        grid = self._first.fixed_grid
        check_overlap(image.grid, grid, "the image", "reference")
        return resample(image, grid, labels=labels, fill=default_fill(image, labels))

    @sharing_cores()
    def follow(self, contours: ImageLike) -> list[Track]:
        """Each structure of an RTSTRUCT, a SEG or a label map of the reference, in every phase."""
        return self.tracks(read_structures(contours, "contours", self._first.fixed_grid))

    @sharing_cores()
    def tracks(self, found: StructureSet) -> list[Track]:
        """`follow`, for structures that have been read."""
        grids, phases = self._grids, []
        check_drawn_on_reference(found, grids, self.reference)
        for phase, grid in enumerate(grids):
            if phase == self.reference:
                phases.append(redrawn(found, grid))
            else:
                moved = carry_structures(self.results[phase], found, "moving", grid)
                phases.append([one.structure for one in moved])
        return [
            Track(same, self.reference, grids[self.reference]) for same in zip(*phases, strict=True)
        ]

    @sharing_cores()
    def save_report(self, path: PathLike, tracks: Sequence[Track] = ()) -> None:
        """Write the report, one HTML file that plays the cycle, with the motion of any `tracks`."""
        phases = [self.results.get(phase) for phase in range(len(self))]
        with staged_file(path, inputs=self._first.input_files) as stage:
            page = cycle_page(phases, [row for track in tracks for row in track.rows()])
            stage.write_text(page, "utf-8", errors="replace")

    @property
    def _first(self) -> Result:
        return next(iter(self.results.values()))

    @property
    def _grids(self) -> list[Grid]:
        grids = {phase: result.moving_grid for phase, result in self.results.items()}
        return [grids.get(phase, self._first.fixed_grid) for phase in range(len(self))]


@sharing_cores()
def register_phases(
    phases: Phases,
    *,
    reference: int = 0,
    masks: Phases | None = None,
    rigid: ImageLike | None = None,
    fixed_labels: ImageLike | None = None,
    **options: Any,
) -> Cycle:
    """Register one breathing cycle, given as images in its order, a 4D image or a 4DCT's folder.

    `reference` counts from 0. `masks` has one mask for each phase. The rest is as in
    `register`, with the reference as the fixed image. If a phase fails, the error names it.
    """
    settings = Settings.of(**options)
    images = [image for image, _ in read_cycle(phases, reference)]
    regions = listed(masks) or [None] * len(images)
    if len(regions) == 1:
        regions = list(read_phases(regions[0], name="4D mask image"))
    if len(regions) != len(images):
        raise InputError(f"there are {len(images)} phases but {len(regions)} masks")
    regions = [
        None
        if mask is None
        else read_labels(mask, image.grid, f"mask {k}", f"phase {k}", is_mask=True)
        for k, (mask, image) in enumerate(zip(regions, images, strict=True))
    ]
    sources = [*listed(phases), *listed(masks), rigid, fixed_labels]
    parts = given_parts(rigid, fixed_labels, images[reference], settings)

    began = perf_counter()

    def source(phase: int) -> Source:
        return Source(f"phase {phase}", images[phase], regions[phase], settings.device)

    fixed = source(reference)
    results: dict[int, Result] = {}
    for phase, before in _walk(reference, len(images)):
        # A phase on a grid of its own may also have a frame of its own, so it starts afresh.
        warm = before in results and images[before].grid.matches(images[phase].grid)
        neighbour = results[before].deformation if warm else None
        result = register_sources(
            fixed, source(phase), settings, parts, began=began, neighbour=neighbour, files=sources
        )
        if result.summary["status"] != "ok":
            raise RegistrationError(f"phase {phase} failed: {result.summary['reason']}", result)
        results[phase], began = result, perf_counter()
    return Cycle(int(reference), dict(sorted(results.items())))


def check_drawn_on_reference(found: StructureSet, grids: list[Grid], reference: int) -> None:
    series = [grid.provenance.series for grid in grids]
    if (own := found.provenance.series) and own in series and own != series[reference]:
        raise InputError(
            f"the contours were drawn on phase {series.index(own)}, so that must be the "
            "reference (--reference)"
        )
    check_lies_on(found, grids[reference], "the structure set", "reference")


def read_cycle(phases: Phases, reference: int) -> list[tuple[Volume, Series | None]]:
    """Each phase, with its headers if it is DICOM."""
    if len(sources := listed(phases)) == 1:
        images = read_phases_with_series(sources[0], "4D phase image")
    else:
        images = [read_with_series(source, f"phase {k}") for k, source in enumerate(sources)]
    if (count := len(images)) < 2:
        raise InputError(f"a cycle needs at least two phases, not {count}")
    if not (isinstance(reference, Integral) and 0 <= reference < count):
        raise InputError(f"the reference must be a phase from 0 to {count - 1}, not {reference!r}")
    return images


def listed(series: Any) -> list[Any]:
    is_array_with_affine = type(series) is tuple and any(
        getattr(part, "ndim", 0) == 2 for part in series
    )
    if type(series) in (list, tuple) and not is_array_with_affine:
        return list(series)
    return [] if series is None else [series]


def _walk(reference: int, count: int) -> list[tuple[int, int]]:
    """Each phase and the neighbour before it, both ways round the cycle from the reference."""
    steps = [*range(1, count // 2 + 1), *range(-1, -((count + 1) // 2), -1)]
    return [
        ((reference + n) % count, (reference + n - (1 if n > 0 else -1)) % count) for n in steps
    ]
