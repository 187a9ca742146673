"""One scale of grey for a whole body, in CT and in any other image."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from lipreg.anatomy.hounsfield import AIR_HU
from lipreg.anatomy.reading import Reading
from lipreg.errors import InputError

DENSEST_HU = 700.0  # so that metal pulls no harder than bone
# In a CT, contrast in this window counts twice, as organs differ by little.
SOFT_TISSUE_HU = (-150.0, 250.0)
SCALE_HU = 1100.0  # from air to blood
REACH = 1.9  # local statistics reach this many times the blur


class Tones(NamedTuple):
    """The values that stand for air and for the densest bone."""

    low: float
    high: float
    is_ct: bool

    @classmethod
    def of(cls, reading: Reading, name: str) -> "Tones":
        if reading.offset is not None:
            return cls(AIR_HU + reading.offset, DENSEST_HU + reading.offset, True)
        values = reading.values.oriented().array
        step = max(round((values.size / 200_000) ** (1 / 3)), 1)
        return cls(*quantile_window(values[::step, ::step, ::step], f"the {name} image"), False)

    def as_hu(self, values: Tensor) -> Tensor:
        """In place: a CT's HU, or another image's values spread over the same range."""
        scale = (DENSEST_HU - AIR_HU) / (self.high - self.low)
        return values.clamp_(self.low, self.high).sub_(self.low).mul_(scale).add_(AIR_HU)

    def tone(self, hu: Tensor) -> Tensor:
        """What is compared, which rises by about 1 from air to blood."""
        return (hu.clamp(*SOFT_TISSUE_HU).add_(hu) if self.is_ct else hu.clone()).div_(SCALE_HU)


def quantile_window(values: np.ndarray, what: str) -> tuple[float, float]:
    sample = values.ravel()[:: max(values.size // 200_000, 1)].astype(np.float64)
    for low, high in (np.percentile(sample, (0.5, 99.5)), (values.min(), values.max())):
        if high > low:
            return float(low), float(high)
    raise InputError(f"{what} is constant, so there is nothing to align")
