"""One image, prepared for comparison: cropped, windowed and locally normalised at any scale."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lipreg.errors import InputError
from lipreg.geometry import Grid, Volume, bounding_box
from lipreg.registration.filters import blur, coarsened, upsample
from lipreg.registration.hounsfield import hounsfield_offset, padding
from lipreg.registration.sampling import Sampler, as_tensor

WINDOWS_HU = {"lungs": (-1000.0, 100.0), "body": (-1000.0, 300.0)}
MARGIN_MM = 12.0
MIN_VOXELS_PER_AXIS = 4
MIN_MASK_ML = 50  # less can be made to match anything
MAX_BOX_LITRES = 600  # a whole adult needs about 400
# Finer voxels cost time and add nothing that the finest stage could use.
MIN_VOXEL_MM3 = 2.0
# Between coarser voxels, linear interpolation pulls the fit towards whole-voxel shifts.
MAX_SPACING_MM = 3.2
# Contrast well below this part of the window, about 50 HU, counts as noise.
NOISE_FLOOR = 0.05
# Below this blur, features show the vessels alone. Above it, the mask's outline counts too.
FINE_BLUR_MM = 2.0
# All but the finest features come from one smaller copy of the image.
COARSE_SPACING_MM, COARSE_BLUR_MM = 2.5, 1.25


@dataclass(frozen=True, eq=False)
class Scan:
    """`image`, in [0, 1], and `mask`, soft, lie on `grid`: a box round the region to be fitted."""

    source: Volume
    region: Volume
    missing: Volume | None
    image: Tensor
    mask: Tensor
    grid: Grid
    is_ct: bool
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
        array = points.cpu().numpy()
        seen = self.source.grid.contains(array)
        if self.missing is not None:
            seen[seen] = ~_nearest(self.missing, array[seen])
        return torch.from_numpy(seen).to(points.device)

    def coverage(self, points: Tensor) -> Tensor:
        """The mask at (N, 3) points, blurred a little."""
        _, mask, grid = self._coarse
        return Sampler(mask[None], grid)(points)[:, 0]

    def is_deep_in_air(self, points: Tensor) -> Tensor:
        """Whether the image is dark at, and for 9 mm round, each of (N, 3) points."""
        image, _, grid = self._coarse
        lookup, steps = Sampler(image[None], grid), 9 * torch.eye(3, device=points.device)
        around = [lookup(points + step) for step in (0, *steps, *-steps)]
        return torch.cat(around, 1).amax(1) < 0.5

    def sample(self, count: int, generator: torch.Generator, *, level: float = 0.5) -> Tensor:
        """About `count` random points in view where `coverage` is above `level`, by address."""
        _, mask, grid = self._coarse
        voxels = (mask >= min(level, 0.99 * float(mask.max()))).nonzero().cpu()
        picks = (torch.arange(count) + torch.rand(count, generator=generator)) * len(voxels) / count
        indices = voxels[picks.long().clamp(max=len(voxels) - 1)]
        jitter = torch.rand(count, 3, generator=generator) - 0.5
        points = as_tensor(grid.to_world((indices + jitter).numpy()), mask.device)
        return points[self.sees(points)]

    def _normalised(self, blur_mm: float) -> Sampler:
        image, mask, source, sigma = self.image, self.mask, self.grid, blur_mm
        if blur_mm >= FINE_BLUR_MM:
            image, mask, source = self._coarse
            sigma = math.sqrt(blur_mm**2 - COARSE_BLUR_MM**2)
        grid = coarsened(source, blur_mm)
        image, mask = (blur(values, source, sigma, grid) for values in (image, mask))
        weight = mask.square_()
        weight = weight.square_().add_(0.05) if blur_mm < FINE_BLUR_MM else weight.add_(0.1)
        # The local statistics are smooth, so they are computed on fewer voxels.
        reach = 2 * blur_mm
        sparse = coarsened(grid, reach)
        total = blur(weight, grid, reach, sparse)
        mean = blur(image * weight, grid, reach, sparse) / total
        detail = image.sub_(blur(mean, sparse, 0.0, grid)).mul_(weight)
        variance = blur(detail.square(), grid, reach, sparse) / total
        gain = blur((variance + NOISE_FLOOR**2).rsqrt(), sparse, 0.0, grid)
        return Sampler(detail.mul_(gain)[None], grid)

    @cached_property
    def _coarse(self) -> tuple[Tensor, Tensor, Grid]:
        grid = coarsened(self.grid, COARSE_SPACING_MM)
        image, mask = (blur(v, self.grid, COARSE_BLUR_MM, grid) for v in (self.image, self.mask))
        return image, mask, grid


def prepare(
    image: Volume, mask: Volume, name: str, window: tuple[float, float], device: torch.device
) -> Scan:
    """A scan of an image and its boolean mask. CT gets the HU `window`; other images their own."""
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
    box = bounding_box(mask.oriented(), MARGIN_MM)
    values, inside = image.oriented().crop(box), mask.oriented().array[box]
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
    windowed = torch.from_numpy(values.array.astype(np.float32, order="C")).to(device)
    windowed.clamp_(low, high).sub_(low).div_(high - low)
    grid = _working_grid(values.grid)
    sigma = np.sqrt((grid.spacing**2 - values.grid.spacing**2).clip(0)) / 2
    windowed, soft = (
        part if grid.shape == inside.shape else blur(part, values.grid, sigma, grid)
        for part in (windowed, as_tensor(inside, device))
    )
    if (parts := np.ceil(grid.spacing / MAX_SPACING_MM)).max() > 1:
        fine = grid.subgrid((0, 0, 0), 1 / parts, (np.array(grid.shape) - 1) * parts + 1)
        windowed, soft, grid = upsample(windowed, grid, fine), blur(soft, grid, 0.0, fine), fine
    return Scan(image, mask, missing, windowed, soft, grid, offset is not None)


def _working_grid(grid: Grid) -> Grid:
    """`grid`, with its finest axes coarsened until a voxel holds `MIN_VOXEL_MM3`."""
    _, middle, thick = np.sort(grid.spacing)
    limits = (
        MIN_VOXEL_MM3 / (middle * thick),
        (MIN_VOXEL_MM3 / thick) ** 0.5,
        MIN_VOXEL_MM3 ** (1 / 3),
    )
    return coarsened(grid, min(limits))


def _quantile_window(values: np.ndarray, name: str) -> tuple[float, float]:
    sample = values[:: max(len(values) // 200_000, 1)].astype(np.float64)
    for low, high in (np.percentile(sample, (0.5, 99.5)), (values.min(), values.max())):
        if high > low:
            return float(low), float(high)
    raise InputError(f"the {name} image is constant inside its mask, so there is nothing to align")


def _nearest(volume: Volume, points: np.ndarray) -> np.ndarray:
    return volume.array[tuple(np.floor(volume.grid.to_index(points) + 0.5).astype(int).T)]
