"""Everything that is known about one registration."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from lipreg.fields.certificate import Tissue
from lipreg.fields.deformation import Deformation
from lipreg.geometry import Grid, Volume
from lipreg.registration.summary import Summary


@dataclass(frozen=True, eq=False, repr=False)
class Record:
    """The masks lie on the two images' grids.

    The images and the (fixed, moving) landmarks are not saved, so a loaded one has None for them.
    A fit of the whole body has the fixed image's `body`, on voxels of about 3 mm, and `tissue`.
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
    body: Volume | None = None
    tissue: Tissue | None = None

    @property
    def fixed_grid(self) -> Grid:
        return self.fixed_mask.grid

    @property
    def moving_grid(self) -> Grid:
        return self.moving_mask.grid
