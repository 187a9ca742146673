"""What an image's values mean."""

from dataclasses import dataclass

import numpy as np

from lipreg.anatomy.hounsfield import AIR_HU, hounsfield_offset
from lipreg.anatomy.shading import levelled
from lipreg.anatomy.view import padding
from lipreg.geometry import Volume


@dataclass(frozen=True, eq=False)
class Reading:
    """In a CT, `values` less `offset` are HU, with no shading. What is `missing` is air or less."""

    source: Volume
    values: Volume
    offset: float | None = None
    missing: Volume | None = None
    is_shaded: bool = False  # the source was, as a cone-beam CT is

    @classmethod
    def of(cls, image: Volume) -> "Reading":
        if (offset := hounsfield_offset(image)) is None:
            return cls(image, image)
        absent, air = padding(image, offset), AIR_HU + offset
        missing = None if absent is None else Volume(absent, image.grid)
        level = levelled(image, offset, missing)
        values = level.array
        if absent is not None and values.max(where=absent, initial=values.min()) > air:
            values = np.where(absent, np.float32(air), values)
        return cls(image, Volume(values, image.grid), offset, missing, level is not image)

    @property
    def is_ct(self) -> bool:
        return self.offset is not None
