"""Everything that is known about one registration."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lipreg.fields.deformation import Deformation
from lipreg.geometry import Grid, Volume
from lipreg.registration.summary import Summary


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """The masks lie on the two images' grids.

    The images and the (fixed, moving) landmarks are not saved, so a loaded one has None for them.
    """

    deformation: Deformation
    fixed_mask: Volume
    moving_mask: Volume
    summary: Summary
    losses: list[list[float]]
    fixed: Volume | None = None
    moving: Volume | None = None
    landmarks: tuple[np.ndarray, np.ndarray] | None = None
    input_files: list[Path] = field(default_factory=list)

    @property
    def fixed_grid(self) -> Grid:
        return self.fixed_mask.grid

    @property
    def moving_grid(self) -> Grid:
        return self.moving_mask.grid
