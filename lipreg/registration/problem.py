"""What a method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.fields.deformation import Deformation, lattice_grid
from lipreg.fields.filters import resize
from lipreg.fields.sampling import Sampler, chunk_size, world_points
from lipreg.fields.tissues import Tissues
from lipreg.geometry import HALVED_BELOW_MM, Grid, Volume, voxels_in
from lipreg.registration.body import Body
from lipreg.registration.scan import Scan
from lipreg.registration.start.search import Start

# Networks see all axes, and give displacements, in this one unit. So their slope is a strain.
UNIT_MM = 100.0
LATTICE_MM = 4.0  # finer than any level of the fit, so that tabulating loses little
JOINED_MM = 2.0  # the slip layer needs about three cells


@dataclass(frozen=True)
class Problem:
    """The moving scan lies where the fit sees it: `pose` takes it back to its own place.

    The `start` and a `neighbour`'s field lead to it too. `unmatched` is a soft mask in the fixed
    image, of what has no counterpart in the other. `budget` holds everywhere, and the default
    method also has the `tissues` that are known beforehand.
    """

    fixed: Scan
    moving: Scan
    budget: float
    generator: torch.Generator
    progress: bool
    start: Start
    pose: np.ndarray | None = None
    neighbour: Deformation | None = None
    unmatched: Sampler | None = None
    tissues: Tissues | None = None

    @property
    def device(self) -> torch.device:
        return self.fixed.image.device

    @property
    def voxel_mm(self) -> float:
        """The typical edge of a voxel in the coarser image."""
        return max(scan.source.grid.voxel_volume for scan in (self.fixed, self.moving)) ** (1 / 3)

    @property
    def finest_mm(self) -> float:
        """The shortest edge of a fixed voxel, over which rounding adds the most strain."""
        return float(self.fixed.source.grid.spacing.min())

    @property
    def is_whole(self) -> bool:
        """Whether the whole body is fitted, and not only the masks."""
        return bool(self.fixed.body and self.moving.body)

    @property
    def is_lungless(self) -> bool:
        return self.is_whole and not self.fixed.is_lungs

    @property
    def is_shaded(self) -> bool:
        return self.fixed.is_shaded or self.moving.is_shaded

    @property
    def bodies(self) -> tuple[Body, Body]:
        """Of the fixed and the moving scan, in a fit of the whole body."""
        assert self.fixed.body and self.moving.body
        return self.fixed.body, self.moving.body

    def compared(self, points: Tensor, mapped: Tensor) -> Tensor:
        """Whether both scans show the same thing at (N, 3) points and where they go."""
        return self.shows(points) & self.moving.sees(mapped)

    def shows(self, points: Tensor) -> Tensor:
        """Whether the fixed scan has data at (N, 3) points, of something with a counterpart."""
        seen = self.fixed.sees(points)
        return seen & (self.unmatched(points)[:, 0] < 0.5) if self.unmatched else seen

    def unmatched_on(self, grid: Grid) -> Tensor:
        return self._unmatched_part(0, grid)

    def lost_lung_on(self, grid: Grid) -> Tensor:
        """What is lung in the moving scan alone."""
        return self._unmatched_part(1, grid)

    def _unmatched_part(self, channel: int, grid: Grid) -> Tensor:
        assert self.unmatched
        values = self.unmatched.values[channel, None]
        return resize(values, self.unmatched.grid, grid)[0].clamp_(0, 1)

    @cached_property
    def as_they_lie(self) -> Deformation:
        """The field that leaves the scans where their headers place them."""
        grid = self.field_lattice()
        zeros = Volume(np.zeros((*grid.shape, 3), np.float32), grid)
        return Deformation(zeros, None if self.pose is None else np.linalg.inv(self.pose))

    @cached_property
    def matches(self) -> dict[object, Any]:
        """Those that were computed already, for the verdict to use again."""
        return {}

    def label(self, text: str) -> str | None:
        return text if self.progress else None

    def lattice(self, spacing_mm: float = LATTICE_MM) -> Grid:
        """Voxels of the fixed image, about `spacing_mm` apart, over the region and a margin."""
        return lattice_grid(self.fixed.box, spacing_mm)

    def field_lattice(self) -> Grid:
        """Where the default method gives its field, or each of its two layers."""
        return self.body_lattices()[0] if self.is_whole else self.lattice()

    def body_lattices(self) -> tuple[Grid, Grid]:
        """Voxels of the fixed image over the body: for each layer, and finer for the two joined."""
        voxels = self.fixed.voxels
        reach = voxels.to_index(self.bodies[0].grid.corners()).round(3)
        start = np.floor(reach.min(0))
        strides = voxels_in(JOINED_MM, voxels.spacing)
        parts = np.where(strides * voxels.spacing < HALVED_BELOW_MM, 2, 1)
        cells = np.maximum(np.ceil((reach.max(0) - start) / (strides * parts)), 1)
        return voxels.subgrid(start, strides * parts, cells + 1), voxels.subgrid(
            start, strides, cells * parts + 1
        )

    def tabulate(
        self, displacement: Callable[[Tensor], Tensor], spacing_mm: float = LATTICE_MM
    ) -> Volume:
        """A function of (N, 3) points on the lattice."""
        grid = self.lattice(spacing_mm)
        values = in_chunks(displacement, world_points(grid, self.device).view(-1, 3))
        return Volume(values.view(*grid.shape, 3).cpu().numpy(), grid)


@dataclass(frozen=True)
class Wall:
    """The chest wall's own displacement lattice, and the mm by which a point lies inside it."""

    field: Volume
    depth: Volume
    sliding: bool  # or else the two fields are to become one smooth field


@dataclass(frozen=True)
class Fit:
    """A displacement lattice, the loss of each step by stage, and each network's exact bound."""

    lattice: Volume
    losses: list[list[float]]
    bounds: list[float]
    wall: Wall | None = None  # along which `lattice` slides
    pose: np.ndarray | None = None  # a rigid motion that follows the lattice's
    unmatched: Sampler | None = None
    tissues: Tissues | None = None
    changed: np.ndarray | None = None  # the cells of lesions that have grown, shrunk, come or gone


@torch.no_grad()
def in_chunks(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """`function` of many points, few enough at a time for the activations to stay in cache."""
    chunks = points.split(chunk_size(points.device), -2)
    return torch.cat(in_parallel(function, chunks), -2)
