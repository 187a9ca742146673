"""What a method is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lipreg.fields.deformation import Deformation, lattice_grid
from lipreg.fields.sampling import chunk_size, world_points
from lipreg.geometry import Grid, Volume
from lipreg.registration.scan import Scan

# Networks see all axes, and give displacements, in this one unit. So their slope is a strain.
UNIT_MM = 100.0
LATTICE_MM = 4.0  # finer than any level of the fit, so that tabulating loses little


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

    def label(self, text: str) -> str | None:
        return text if self.progress else None

    def lattice(self, spacing_mm: float = LATTICE_MM) -> Grid:
        """Voxels of the fixed image, about `spacing_mm` apart, over the region and a margin."""
        return lattice_grid(self.fixed.box, spacing_mm)

    def tabulate(
        self, displacement: Callable[[Tensor], Tensor], spacing_mm: float = LATTICE_MM
    ) -> Volume:
        """A function of (N, 3) points on the lattice."""
        grid = self.lattice(spacing_mm)
        values = in_chunks(displacement, world_points(grid, self.device).view(-1, 3))
        return Volume(values.view(*grid.shape, 3).cpu().numpy(), grid)


@dataclass(frozen=True)
class Fit:
    """A displacement lattice, the loss of each step by stage, and each network's exact bound."""

    lattice: Volume
    losses: list[list[float]]
    bounds: list[float]


@torch.no_grad()
def in_chunks(function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """`function` of many points, few enough at a time for the activations to stay in cache."""
    return torch.cat([function(chunk) for chunk in points.split(chunk_size(points.device))])
