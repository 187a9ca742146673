"""The maps of lung function as a page, with their table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lipreg.fields.resample import nearest_at
from lipreg.geometry import Volume, scattered
from lipreg.report import pictures
from lipreg.report.charts import ticks
from lipreg.report.page import render
from lipreg.report.pictures import Scale
from lipreg.report.planes import Plane, planes_through, sample
from lipreg.report.views import WINDOW_HU

TITLES = {
    "prm": "Parametric response",
    "ventilation": "Ventilation, from the volume change",
    "ventilation_density": "Ventilation, from the density",
    "strain_1": "The largest principal strain",
    "strain_3": "The smallest principal strain",
}
# In the order of their numbers, and in the colours that papers give them.
CLASSES = {
    "normal": (60, 170, 90),
    "fSAD": (250, 220, 50),
    "emphysema": (220, 50, 50),
    "unclassified": (150, 110, 220),
}


@dataclass(frozen=True, eq=False)
class MapView:
    plane: Plane
    values: Volume
    scale: Scale | None  # or classes
    inside: Volume
    backdrop: tuple[Volume, float] | None  # a CT, and what it holds over HU

    def painted(self) -> str:
        points = self.plane.points
        hu = np.full(self.plane.shape, np.nan)
        if self.backdrop:
            hu = sample(self.backdrop[0], points) - self.backdrop[1]
        values = nearest_at(self.values, points)
        if self.scale:
            colours = self.scale.paint((values - self.scale.ticks[0]) / np.ptp(self.scale.ticks))
        else:
            colours = np.array([(0, 0, 0), *CLASSES.values()], np.float32)[values]
        cover = nearest_at(self.inside, points) if self.scale else values > 0
        below = pictures.grey(0.7 * pictures.brightness(hu, WINDOW_HU))
        return pictures.data_url(pictures.blend(below, colours, 1.0 * cover))


def maps_page(
    volumes: Mapping[str, Volume],
    table: Sequence[Mapping[str, Any]],
    inside: Volume,
    backdrop: tuple[Volume, float] | None,
) -> str:
    points = scattered(inside)
    planes, sections = planes_through(points, points), []
    for name in (name for name in TITLES if name in volumes):
        scale = None
        if name != "prm":
            low, high = np.percentile(nearest_at(volumes[name], points), (1, 99)).tolist()
            scale = Scale(name, pictures.RISING, [round(x, 6) for x in ticks(low, high)])
        views = [MapView(plane, volumes[name], scale, inside, backdrop) for plane in planes]
        sections.append((TITLES[name], views, scale))
    return render("maps.html", sections=sections, table=table, classes=CLASSES)
