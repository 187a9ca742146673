"""Each structure's figures beside TG-132's tolerances, with its contours on the fixed image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.fields.figures import TOLERANCES
from lipreg.geometry import Volume, scattered
from lipreg.registration.record import Record
from lipreg.report import pictures
from lipreg.report.page import render
from lipreg.report.pair import page_values
from lipreg.report.planes import VIEWS, Plane, sample, softened
from lipreg.report.views import own_window

MOST_PICTURED, PIXELS, LEAST_MM = 24, 280, 60.0
WINDOW_HU = (-1000.0, 500.0)
LINES = {"before": (110, 180, 255), "fixed": (255, 80, 255), "carried": (60, 255, 60)}


@dataclass(frozen=True, eq=False)
class Comparison:
    """One structure's figures, and its masks in the fixed image by the names of `LINES`."""

    name: str
    colour: tuple[int, ...]
    figures: dict[str, Any]
    masks: dict[str, Volume] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class ContourView:
    plane: Plane
    masks: dict[str, Volume]
    image: Volume | None
    window: tuple[float, float]

    def contours(self) -> str:
        values = sample(self.image, self.plane.points) if self.image else np.nan
        light = pictures.brightness(np.broadcast_to(values, self.plane.shape), self.window)
        picture = pictures.grey(0.6 * light)
        for name, colour in LINES.items():
            if mask := self.masks.get(name):
                line = pictures.outline(softened(mask, self.plane, self.plane.points))
                picture = pictures.blend(picture, colour, line)
        return pictures.data_url(picture)


def structures_page(
    comparisons: Sequence[Comparison], result: Record | None, image: Volume | None
) -> str:
    """The report of a `result` with the structures at its top, or a page of them alone."""
    drawn = [one for one in comparisons if one.masks.keys() - {"before"}]
    drawn.sort(key=lambda one: (one.figures["dice"] is None, one.figures["dice"]))
    offset = hounsfield_offset(image) if image else 0
    pictured = []
    for one in drawn[:MOST_PICTURED]:
        mask = one.masks.get("fixed") or one.masks["carried"]
        if image and offset is None:
            window = own_window(image, mask)
        else:
            window = WINDOW_HU[0] + (offset or 0), WINDOW_HU[1] + (offset or 0)
        pictured.append((one, [ContourView(p, one.masks, image, window) for p in _planes(mask)]))
    return render(
        "structures.html",
        **(page_values(result) if result else {}),
        parent="pair.html" if result else "base.html",
        comparisons=comparisons,
        pictured=pictured,
        tolerances=TOLERANCES,
        lines=LINES,
        has_image=image is not None,
    )


def _planes(mask: Volume) -> list[Plane]:
    """Through the part of the structure that is nearest to its centre."""
    points = scattered(mask)
    middle = points[np.linalg.norm(points - points.mean(0), axis=1).argmin()]
    size = max(1.3 * np.ptp(points, axis=0).max(), LEAST_MM)
    planes = []
    for name, view in VIEWS.items():
        axes = np.array(view, float)
        centre = np.where(axes.any(0), (points.min(0) + points.max(0)) / 2, middle)
        planes.append(
            Plane(name, axes, centre - axes.sum(0) * size / 2, (PIXELS,) * 2, size / PIXELS)
        )
    return planes
