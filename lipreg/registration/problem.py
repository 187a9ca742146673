"""What a method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.deformation import Deformation, lattice_grid
from lipreg.fields.sampling import chunk_size, world_points
from lipreg.geometry import HALVED_BELOW_MM, Grid, Volume, voxels_in
from lipreg.registration.body import Body
from lipreg.registration.scan import Scan

# Networks see all axes, and give displacements, in this one unit. So their slope is a strain.
UNIT_MM = 100.0
LATTICE_MM = 4.0  # finer than any level of the fit, so that tabulating loses little
JOINED_MM = 2.0  # the slip layer needs about three cells


@dataclass(frozen=True)
class Problem:
    fixed: Scan
    moving: Scan
    budget: float
    generator: torch.Generator
    progress: bool
    start: Deformation | None = None

    @property
    def device(self) -> torch.device:
        return self.fixed.image.device

    @property
    def voxel_mm(self) -> float:
        """The typical edge of a voxel in the coarser image."""
        return max(scan.source.grid.voxel_volume for scan in (self.fixed, self.moving)) ** (1 / 3)

    @property
    def is_whole(self) -> bool:
        """Whether the whole body is fitted, and not only the masks."""
        return bool(self.fixed.body and self.moving.body)

    @property
    def bodies(self) -> tuple[Body, Body]:
        """Of the fixed and the moving scan, in a fit of the whole body."""
        assert self.fixed.body and self.moving.body
        return self.fixed.body, self.moving.body

    def label(self, text: str) -> str | None:
        return text if self.progress else None

    def lattice(self, spacing_mm: float = LATTICE_MM) -> Grid:
        """Voxels of the fixed image, about `spacing_mm` apart, over the region and a margin."""
        return lattice_grid(self.fixed.box, spacing_mm)

    def body_lattices(self) -> tuple[Grid, Grid]:
        """Voxels of the fixed image over the body: for each layer, and finer for the two joined."""
        voxels = self.fixed.source.oriented().grid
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


@torch.no_grad()
def in_chunks(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """`function` of many points, few enough at a time for the activations to stay in cache."""
    return torch.cat([function(chunk) for chunk in points.split(chunk_size(points.device))])
