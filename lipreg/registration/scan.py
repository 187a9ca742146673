"""One image, prepared for comparison: cropped, windowed and locally normalised at any scale."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lipreg.anatomy.airways import with_airways
from lipreg.anatomy.coarse import GAS_HU
from lipreg.anatomy.hounsfield import hounsfield_offset, padding
from lipreg.errors import InputError
from lipreg.fields.filters import blur, coarsened, local_contrast, upsample
from lipreg.fields.sampling import Sampler, as_tensor, floats, points_at
from lipreg.geometry import Grid, Volume, bounding_box
from lipreg.registration.body import MAX_SPACING_MM, Body, see_body, subdivided_to

WINDOWS_HU = {"lungs": (-1000.0, 100.0), "body": (-1000.0, 300.0)}
MARGIN_MM = 12.0  # round the mask, for the reach of the coarsest blur
MIN_VOXELS_PER_AXIS = 4
MIN_MASK_ML = 50  # less can be made to match anything
MAX_BOX_LITRES = 600  # a whole adult needs about 400
# Finer voxels cost time and add nothing that the finest features could use.
FINEST_SPACING_MM, FINEST_BLUR_MM = 1.5, 1.0
# Contrast well below this part of the window, about 160 HU, counts as noise.
NOISE_FLOOR = 0.15
# All but the finest features come from one smaller copy of the image.
COARSE_SPACING_MM, COARSE_BLUR_MM = 2.5, 1.5
# Local statistics reach this many times the blur, and give this weight to what is not masked.
REACH, OUTSIDE_WEIGHT = 1.9, 0.2
# Levels of the blurred mask: the first takes in the pleura, and the second stays clear of it.
WITH_PLEURA, CORE = 0.2, 0.99
# A point with air this far round it feels no wall at the blur by which a fit is judged.
DEEP_MM = 9.0


@dataclass(frozen=True, eq=False)
class Scan:
    """`image`, in [0, 1], and `mask`, soft, lie on `grid`.

    The mask is `region` and, in a CT, the trachea. The grid spans `box`: the source's voxels round
    the mask, in axial order. There is a `body` if the fit is to reach beyond the mask.
    """

    source: Volume
    region: Volume
    missing: Volume | None
    box: Grid
    image: Tensor
    mask: Tensor
    grid: Grid
    is_ct: bool
    is_lungs: bool
    body: Body | None
    _features: dict[float, Sampler] = field(default_factory=dict)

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
        matrix, shape, missing = self._view
        voxels = torch.addmm(matrix[3], points, matrix[:3]).add_(0.5).floor_()
        seen = ((voxels >= 0) & (voxels < shape)).all(1)
        if missing is not None:
            seen &= ~missing[(voxels * seen[:, None]).long().unbind(1)]
        return seen

    def coverage(self, points: Tensor) -> Tensor:
        """The mask at (N, 3) points, blurred a little."""
        return self._coverage(points)[:, 0]

    def is_deep_in_air(self, points: Tensor) -> Tensor:
        """Whether the image is dark at, and for `DEEP_MM` round, each of (N, 3) points."""
        image, _, grid = self._coarse
        lookup, steps = Sampler(image[None], grid), DEEP_MM * torch.eye(3, device=points.device)
        around = [lookup(points + step) for step in (0, *steps, *-steps)]
        return torch.cat(around, 1).amax(1) < 0.5

    def sample(self, count: int, generator: torch.Generator, *, level: float = 0.5) -> Tensor:
        """About `count` random points in view where `coverage` is above `level`, by address."""
        _, mask, grid = self._coarse
        voxels = (mask >= min(level, CORE * float(mask.max()))).nonzero()
        random = torch.rand(count, 4, generator=generator).to(mask.device)
        picks = (torch.arange(count, device=mask.device) + random[:, 3]) * len(voxels) / count
        indices = voxels[picks.long().clamp(max=len(voxels) - 1)] + random[:, :3] - 0.5
        points = points_at(grid, indices)
        return points[self.sees(points)]

    def _normalised(self, blur_mm: float) -> Sampler:
        image, mask, grid, given_mm = self.image, self.mask, self.grid, FINEST_BLUR_MM
        if blur_mm >= COARSE_BLUR_MM:
            (image, mask, grid), given_mm = self._coarse, COARSE_BLUR_MM
        if blur_mm > given_mm:
            source, grid = grid, coarsened(grid, blur_mm)
            sigma = math.sqrt(blur_mm**2 - given_mm**2)
            image, mask = (blur(values, source, sigma, grid) for values in (image, mask))
        weight = mask.square().add_(OUTSIDE_WEIGHT)
        contrast = local_contrast(image, weight, grid, REACH * blur_mm, NOISE_FLOOR)
        return Sampler(contrast.mul_(weight)[None], grid)

    @cached_property
    def _coarse(self) -> tuple[Tensor, Tensor, Grid]:
        grid = coarsened(self.grid, COARSE_SPACING_MM)
        sigma = math.sqrt(COARSE_BLUR_MM**2 - FINEST_BLUR_MM**2)
        image, mask = (blur(values, self.grid, sigma, grid) for values in (self.image, self.mask))
        return image, mask, grid

    @cached_property
    def _coverage(self) -> Sampler:
        _, mask, grid = self._coarse
        return Sampler(mask[None], grid)

    @cached_property
    def _view(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The matrix from LPS mm to the source's voxels, its shape, and its missing voxels."""
        grid, device = self.source.grid, self.image.device
        return (
            as_tensor(np.linalg.inv(grid.affine)[:3].T, device),
            as_tensor(np.array(grid.shape), device),
            as_tensor(self.missing.array, device, bool) if self.missing else None,
        )


def prepare(
    image: Volume,
    mask: Volume,
    name: str,
    window: tuple[float, float],
    device: torch.device,
    *,
    whole: bool,
) -> Scan:
    """A scan of an image and its boolean mask. CT gets the HU `window`; other images their own.

    With `whole`, a CT gets its body too, if the mask is mostly air and so can be its lungs.
    """
    if min(image.grid.shape) < MIN_VOXELS_PER_AXIS:
        raise InputError(
            f"the {name} image is only {min(image.grid.shape)} voxels thick, "
            f"and a 3D registration needs {MIN_VOXELS_PER_AXIS}"
        )
    offset = hounsfield_offset(image)
    missing = None
    if offset is not None and (absent := padding(image, offset)) is not None:
        missing, mask = Volume(absent, image.grid), Volume(mask.array > absent, mask.grid)
        if not mask.array.any():
            raise InputError(f"the {name} mask covers only padding, where the image has no data")
    # One orientation for all, so that flipped or permuted files give the very same fit.
    values, fitted = image.oriented(), mask.oriented()
    if offset is not None:
        fitted = with_airways(values, fitted, offset)
    box, axial = bounding_box(fitted, MARGIN_MM), values
    values, inside = values.crop(box), fitted.array[box]
    if (millilitres := np.count_nonzero(inside) * values.grid.voxel_volume / 1e3) < MIN_MASK_ML:
        raise InputError(
            f"the {name} mask holds {millilitres:.2g} ml, and {MIN_MASK_ML} are needed: "
            "does it cover the lungs, and is the image's spacing in mm?"
        )
    if (litres := inside.size * values.grid.voxel_volume / 1e6) > MAX_BOX_LITRES:
        raise InputError(
            f"the {name} mask spans {litres:.0f} litres, and the limit is {MAX_BOX_LITRES}: "
            "is the image's spacing in mm?"
        )
    if offset is None:
        low, high = _quantile_window(values.array[inside], name)
    else:
        low, high = window[0] + offset, window[1] + offset
    is_lungs = False
    if offset is not None:
        sample = values.array[::2, ::3, ::3][inside[::2, ::3, ::3]]
        is_lungs = bool(2 * np.count_nonzero(sample < GAS_HU + offset) > sample.size)
    windowed, soft = (floats(array, device) for array in (values.array, inside))
    windowed.clamp_(low, high).sub_(low).div_(high - low)
    grid = coarsened(values.grid, FINEST_SPACING_MM)
    windowed, soft = (blur(part, values.grid, FINEST_BLUR_MM, grid) for part in (windowed, soft))
    if (fine := subdivided_to(grid, MAX_SPACING_MM)) is not grid:
        windowed, soft, grid = upsample(windowed, grid, fine), blur(soft, grid, 0.0, fine), fine
    body = see_body(axial, offset or 0.0, soft, grid) if whole and is_lungs else None
    return Scan(
        image, mask, missing, values.grid, windowed, soft, grid, offset is not None, is_lungs, body
    )


def _quantile_window(values: np.ndarray, name: str) -> tuple[float, float]:
    sample = values[:: max(len(values) // 200_000, 1)].astype(np.float64)
    for low, high in (np.percentile(sample, (0.5, 99.5)), (values.min(), values.max())):
        if high > low:
            return float(low), float(high)
    raise InputError(f"the {name} image is constant inside its mask, so there is nothing to align")
