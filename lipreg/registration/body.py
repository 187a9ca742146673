"""The whole patient on voxels of 3 mm or less, without the couch and the air round them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from lipreg.anatomy.coarse import IN_PLANE, patient
from lipreg.anatomy.hounsfield import AIR_HU, GAS_HU
from lipreg.anatomy.morphology import dilate
from lipreg.fields.filters import blur, coarsened, filled_in, resize, shrunk, upsample
from lipreg.fields.sampling import (
    Sampler,
    as_tensor,
    points_at,
    world_points,
)
from lipreg.geometry import Box, Grid, Volume, bounding_box, voxels_in
from lipreg.registration.tones import Tones

SPACING_MM = 3.0  # the blur is half of it
# With no lungs to fit more finely, a body in a smaller box than this gets finer voxels.
LARGE_LITRES, FINEST_MM = 30.0, 1.5
# Between coarser voxels, linear interpolation pulls the fit towards whole-voxel shifts.
MAX_SPACING_MM = 3.2
LUNG_BLUR_MM = 1.1  # what a scan's mask lacks of that
# The skin fades over the first. The grid keeps the second round the patient.
SKIN_MM, MARGIN_MM = 3.0, 12.0


@dataclass(frozen=True, eq=False)
class Body:
    """`hu`, and the soft masks `inside` and `lungs`, lie on `grid`, which is in axial order.

    An image that is not a CT is spread over the range of HU, and has no `lungs`.
    """

    hu: Tensor
    inside: Tensor
    lungs: Tensor
    grid: Grid
    tones: Tones
    blur_mm: float

    @cached_property
    def with_skin(self) -> Tensor:
        """`inside`, and enough air to show the skin."""
        return (2 * blur(self.inside, self.grid, SKIN_MM, self.grid)).clamp_(max=1)

    @cached_property
    def halved(self) -> "Body":
        """With twice the blur, on voxels of twice the size."""
        grid = coarsened(self.grid, 4 * self.blur_mm)
        parts = self.hu, self.inside, self.lungs
        hu, inside, lungs = (blur(part, self.grid, 3**0.5 * self.blur_mm, grid) for part in parts)
        return Body(hu, inside, lungs, grid, self.tones, 2 * self.blur_mm)

    def box_round(self, mask: Tensor, margin_mm: float) -> Box:
        """The slices that hold a soft mask on the grid."""
        return bounding_box(Volume((mask > 0).cpu().numpy(), self.grid), margin_mm)

    def crop(self, box: Box) -> "Body":
        hu, inside, lungs = (part[box].contiguous() for part in (self.hu, self.inside, self.lungs))
        return Body(hu, inside, lungs, self.grid.crop(box), self.tones, self.blur_mm)

    def pulled(self, vectors: Tensor, grid: Grid) -> Tensor:
        """The HU that (3, *grid.shape) `vectors` point to."""
        points = world_points(grid, vectors.device).movedim(-1, 0).add_(vectors)
        return self.hu_at(points.flatten(1).T).view(grid.shape)

    def hu_at(self, points: Tensor) -> Tensor:
        return Sampler(self.hu[None], self.grid)(points)[:, 0]

    def points(self, mask: Tensor, most: int) -> Tensor:
        """Evenly chosen voxels of a boolean mask on the grid, as (N, 3) points."""
        voxels = mask.nonzero()
        return points_at(self.grid, voxels[:: len(voxels) // most + 1])


def see_body(
    image: Volume, missing: Volume | None, tones: Tones, mask: Sampler, *, is_lungs: bool
) -> Body:
    """From an image in axial order, and a soft mask that fades before its grid ends.

    The mask is the lungs, or else the body itself.
    """
    if missing:
        box = bounding_box(Volume(~missing.array, missing.grid))
        image, missing = image.crop(box), missing.crop(box)
    spacing_mm = SPACING_MM
    if not is_lungs:
        litres = np.prod(mask.grid.shape) * mask.grid.voxel_volume / 1e6
        spacing_mm = float(
            np.clip(SPACING_MM * (litres / LARGE_LITRES) ** (1 / 3), FINEST_MM, SPACING_MM)
        )
    grid, blur_mm, device = coarsened(image.grid, spacing_mm), spacing_mm / 2, mask.values.device
    hu = tones.as_hu(shrunk(image, blur_mm, grid, device, (tones.low, tones.high)))
    if missing:
        # Padding was taken for air, and its share of each voxel is taken out again.
        absent = shrunk(missing, blur_mm, grid, device)
        hu = filled_in((hu - AIR_HU) / (1 - absent).clamp(min=0.1) + AIR_HU, absent < 0.5, grid)
    if (finer := subdivided_to(grid, MAX_SPACING_MM)) is not grid:
        hu, grid = upsample(hu, grid, finer), finer
    sparse = coarsened(mask.grid, SPACING_MM)
    soft = resize(blur(mask.values[0], mask.grid, LUNG_BLUR_MM, sparse)[None], sparse, grid)[0]
    masked = (soft.clamp_(0, 1) > (0.1 if is_lungs else 0.5)).cpu().numpy()
    inside = masked
    if tones.is_ct:
        inside = patient((hu > GAS_HU).cpu().numpy() | masked, grid.spacing) | masked
    box = bounding_box(Volume(inside, grid), MARGIN_MM)
    inside, grid = inside[box], grid.crop(box)
    near = dilate(inside, voxels_in(SKIN_MM, grid.spacing) * IN_PLANE)
    hu = hu[box].where(as_tensor(near, device, bool), AIR_HU)
    return Body(hu, as_tensor(inside, device), soft[box] * is_lungs, grid, tones, blur_mm)


def subdivided_to(grid: Grid, spacing_mm: float) -> Grid:
    """`grid` with each voxel that is longer than `spacing_mm` cut into equal parts."""
    if (parts := np.ceil(grid.spacing / spacing_mm)).max() == 1:
        return grid
    return grid.subgrid((0, 0, 0), 1 / parts, (np.array(grid.shape) - 1) * parts + 1)
