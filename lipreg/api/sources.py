"""An image and its mask as they were given, and the scans that are made of them."""

from functools import cached_property
from typing import Any

import numpy as np

from lipreg.anatomy.lungs import Anatomy
from lipreg.anatomy.reading import Reading
from lipreg.api.masks import given_mask, leaves_out_lung
from lipreg.errors import InputError
from lipreg.geometry import Volume
from lipreg.io.images import ImageLike
from lipreg.nn import choose_device
from lipreg.registration.preparation import prepare
from lipreg.registration.scan import Scan
from lipreg.registration.start.sketch import Sketch

MIN_VOXELS_PER_AXIS = 4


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
