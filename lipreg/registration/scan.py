"""One image, prepared for comparison: cropped, windowed and locally normalised at any scale."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lipreg.anatomy.lesions import Balls, find_lesions
from lipreg.fields.filters import blur, coarsened, local_contrast
from lipreg.fields.sampling import Sampler, as_tensor, points_at, world_points
from lipreg.geometry import Grid, Volume
from lipreg.registration.body import Body
from lipreg.registration.tones import REACH

WINDOWS_HU = {"lungs": (-1000.0, 100.0), "body": (-1000.0, 300.0)}
# Finer voxels cost time and add nothing that the finest features could use.
FINEST_SPACING_MM, FINEST_BLUR_MM = 1.5, 1.0
# Contrast well below this part of the window, about 160 HU, counts as noise.
NOISE_FLOOR = 0.15
# All but the finest features come from one smaller copy of the image.
COARSE_SPACING_MM, COARSE_BLUR_MM = 2.5, 1.5
OUTSIDE_WEIGHT = 0.2  # in the local statistics, of what is not masked
# Levels of the blurred mask: the first takes in the pleura, and the second stays clear of it.
WITH_PLEURA, CORE = 0.2, 0.99
# A point with air this far round it feels no wall at the blur by which a fit is judged.
DEEP_MM = 9.0


@dataclass(frozen=True, eq=False)
class Scan:
    """`image`, in [0, 1], and `mask`, soft, lie on `grid`.

    The mask is `region` and, in a CT, the trachea and any lung that `region` leaves out. `voxels`
    are the source's in axial order, and the grid spans the `box` of them round the mask. There is
    a `body` if the whole patient is to be fitted.
    """

    source: Volume
    region: Volume
    missing: np.ndarray | None  # on `voxels`
    voxels: Grid
    box: Grid
    image: Tensor
    mask: Tensor
    grid: Grid
    is_ct: bool
    is_shaded: bool
    is_lungs: bool
    body: Body | None
    _features: dict[float, Sampler] = field(default_factory=dict)

    def moved(self, matrix: np.ndarray) -> "Scan":
        """The same scan after a rigid motion. `source` and `region` stay where they are."""
        grids = {name: getattr(self, name).moved(matrix) for name in ("voxels", "box", "grid")}
        body = self.body and replace(self.body, grid=self.body.grid.moved(matrix))
        return replace(self, **grids, body=body, _features={})

    def features(self, blur_mm: float) -> Sampler:
        """The image at one scale, less its local mean and over its local spread.

        Both statistics are weighted by the mask, so the chest wall, which slides, does not
        drown the vessels beside it.
        """
        if blur_mm not in self._features:
            self._features[blur_mm] = self._normalised(blur_mm)
        return self._features[blur_mm]

    def sees(self, points: Tensor) -> Tensor:
        """Whether the scan has data at each of (N, 3) points."""
        matrix, last, missing = self._view
        voxels = (matrix[:, :3] @ points.T).add_(matrix[:, 3:]).floor_()
        held = voxels.nan_to_num().clamp_(min=0).clamp_(max=last)
        seen = voxels.sub_(held).abs_().sum(0) == 0
        if missing is not None:
            a, b, c = held.long()
            _, rows, columns = self.voxels.shape
            seen &= ~missing.index_select(0, c.add_(b.add_(a, alpha=rows), alpha=columns))
        return seen

    def seen_body(self) -> Volume:
        """The body as booleans, without what was filled in beyond the view."""
        assert self.body
        inside, grid = self.body.inside > 0.5, self.body.grid
        if self.missing is not None:
            inside &= self.sees(world_points(grid, inside.device).view(-1, 3)).view(grid.shape)
        return Volume(inside.cpu().numpy(), grid)

    def coverage(self, points: Tensor) -> Tensor:
        """The mask at (N, 3) points, blurred a little."""
        return self._coverage(points)[:, 0]

    def is_deep_in_air(self, points: Tensor) -> Tensor:
        """Whether the image is dark at, and for `DEEP_MM` round, each of (N, 3) points."""
        image, _, grid = self.coarse
        lookup, steps = Sampler(image[None], grid), DEEP_MM * torch.eye(3, device=points.device)
        around = [lookup(points + step) for step in (0, *steps, *-steps)]
        return torch.cat(around, 1).amax(1) < 0.5

    def density(self, points: Tensor) -> Tensor:
        """In a CT of lungs, at (N, 3) points: 0 in air and 1 in water."""
        if self.body:
            return self.body.hu_at(points) / 1000 + 1
        (image, _, grid), (low, high) = self.coarse, WINDOWS_HU["lungs"]
        values = Sampler(image[None], grid)(points)[:, 0] * ((high - low) / 1000)
        return values.where(self.in_box(points), 1.0)  # there is no lung beyond, as far as is known

    def in_box(self, points: Tensor) -> Tensor:
        """Whether the image and its features reach each of (N, 3) points."""
        return as_tensor(self.box.contains(points.cpu().numpy()), points.device, bool)

    def sample(self, count: int, generator: torch.Generator, *, level: float = 0.5) -> Tensor:
        """About `count` random points in view where `coverage` is above `level`, by address."""
        _, mask, grid = self.coarse
        voxels = (mask >= min(level, CORE * float(mask.max()))).nonzero()
        random = torch.rand(count, 4, generator=generator).to(mask.device)
        picks = (torch.arange(count, device=mask.device) + random[:, 3]) * len(voxels) / count
        indices = voxels[picks.long().clamp(max=len(voxels) - 1)] + random[:, :3] - 0.5
        points = points_at(grid, indices)
        return points[self.sees(points)]

    def _normalised(self, blur_mm: float) -> Sampler:
        image, mask, grid, given_mm = self.image, self.mask, self.grid, FINEST_BLUR_MM
        if blur_mm >= COARSE_BLUR_MM:
            (image, mask, grid), given_mm = self.coarse, COARSE_BLUR_MM
        if blur_mm > given_mm:
            source, grid = grid, coarsened(grid, blur_mm)
            sigma = math.sqrt(blur_mm**2 - given_mm**2)
            image, mask = (blur(values, source, sigma, grid) for values in (image, mask))
        weight = mask.square().add_(OUTSIDE_WEIGHT)
        contrast = local_contrast(image, weight, grid, REACH * blur_mm, NOISE_FLOOR)
        return Sampler(contrast.mul_(weight)[None], grid)

    @cached_property
    def coarse(self) -> tuple[Tensor, Tensor, Grid]:
        """The image and the mask on fewer voxels, and their grid."""
        grid = coarsened(self.grid, COARSE_SPACING_MM)
        sigma = math.sqrt(COARSE_BLUR_MM**2 - FINEST_BLUR_MM**2)
        image, mask = (blur(values, self.grid, sigma, grid) for values in (self.image, self.mask))
        return image, mask, grid

    @cached_property
    def lesions(self) -> Balls:
        """In a CT of lungs."""
        voxel_mm = self.source.grid.voxel_volume ** (1 / 3)
        return find_lesions(Sampler(self.image[None], self.grid), self.coarse, voxel_mm)

    @cached_property
    def _coverage(self) -> Sampler:
        _, mask, grid = self.coarse
        return Sampler(mask[None], grid)

    @cached_property
    def _view(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The matrix from LPS mm to the source's voxels, the last one, and the missing ones."""
        grid, device = self.voxels, self.image.device
        return (
            as_tensor(np.linalg.inv(grid.affine)[:3] + np.eye(4)[3] / 2, device),
            as_tensor(np.array(grid.shape)[:, None] - 1, device),
            None if self.missing is None else as_tensor(self.missing, device, bool).view(-1),
        )
