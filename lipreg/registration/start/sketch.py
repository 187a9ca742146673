"""A whole image on coarse voxels. It needs no masks, so sick lungs cannot mislead it."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lipreg.anatomy.reading import Reading
from lipreg.errors import InputError
from lipreg.fields.filters import blur, coarsened, filled_in, local_contrast
from lipreg.fields.sampling import Sampler, as_tensor, floats, points_at
from lipreg.geometry import Grid, Volume, bounding_box
from lipreg.registration.tones import REACH, Tones

THINNED_MM, SPACING_MM, BLUR_MM = 2.5, 5.0, 3.0
FLOOR = 0.1  # contrast well below this part of the range from air to blood is noise
# Points are drawn by the contrast at them, up to this, so that skin does not take them all.
MOST_DRAW = 0.5
FINE_BLUR_MM, CENTRE_BLUR_MM = 4.0, 7.0
# Below the first, a CT keeps this share of its contrast. Bowel gas moves, and must not lead.
GAS_HU, GAS_GAIN = -200.0, 0.3


@dataclass(frozen=True, eq=False)
class Sketch:
    """`image` and the soft mask `seen` lie on `grid`."""

    image: Tensor
    seen: Tensor
    grid: Grid
    blur_mm: float = BLUR_MM
    mask: Tensor | None = None  # soft; only what lies in it counts
    _features: dict[float, Sampler] = field(default_factory=dict)

    @classmethod
    def of(cls, reading: Reading, name: str, device: torch.device) -> "Sketch":
        thin = reading.values.oriented().thinned(THINNED_MM)
        if min(thin.grid.shape) < 2:
            raise InputError(f"the {name} image is under 4 mm across: is its spacing in mm?")
        seen = None
        if reading.missing:
            view = Volume(~reading.missing.oriented().thinned(THINNED_MM).array, thin.grid)
            if not view.array.any():
                raise InputError(f"the {name} image holds only padding")
            box = bounding_box(view, SPACING_MM)
            thin, seen = thin.crop(box), view.array[box]
        tones = Tones.of(reading, name)
        image = _tone(tones.as_hu(floats(thin.array, device)), tones)
        grid = coarsened(thin.grid, SPACING_MM)
        if seen is None:
            image = blur(image, thin.grid, BLUR_MM, grid)
            return cls(image, torch.ones_like(image), grid)
        weight = as_tensor(seen, device)
        image, share = (blur(part, thin.grid, BLUR_MM, grid) for part in (image * weight, weight))
        return cls(filled_in(image / share.clamp(min=0.01), share > 0.3, grid), share, grid)

    def features(self, blur_mm: float) -> Sampler:
        """The local contrast at one scale, whether it is in view, and its slopes in LPS."""
        if blur_mm not in self._features:
            grid = coarsened(self.grid, blur_mm)
            image = blur(self.image, self.grid, math.sqrt(blur_mm**2 - self.blur_mm**2), grid)
            seen = (2 * blur(self.seen, self.grid, 0.0, grid) - 1).clamp_(min=0)
            contrast = local_contrast(image, seen + 0.01, grid, REACH * blur_mm, FLOOR)
            if self.mask is not None:
                seen *= blur(self.mask, self.grid, 0.0, grid)
            slopes = torch.stack(torch.gradient(contrast, spacing=grid.spacing.tolist()))
            slopes = torch.tensordot(as_tensor(grid.direction, image.device), slopes, 1)
            channels = torch.cat([contrast[None], seen[None], slopes])
            # One more voxel all round, which is out of view.
            channels = pad(channels[None], (1,) * 6, "replicate")[0]
            channels[1] = pad(seen, (1,) * 6)
            wider = grid.subgrid((-1, -1, -1), 1, np.array(grid.shape) + 2)
            self._features[blur_mm] = Sampler(channels, wider)
        return self._features[blur_mm]

    def points(self, blur_mm: float, count: int) -> Tensor:
        """(count, 3) points spread evenly over the structure at one scale."""
        grid, draws = self.features(blur_mm).grid, self._structure(blur_mm)
        edges = draws.flatten().double().cpu().cumsum(0)  # a GPU's order of adding varies
        picks = torch.searchsorted(edges, (torch.arange(count) + 0.5) * (edges[-1] / count))
        voxels = np.transpose(np.unravel_index(picks.numpy(), grid.shape))
        return points_at(grid, as_tensor(voxels, draws.device))

    @cached_property
    def centre(self) -> np.ndarray:
        return self.points(CENTRE_BLUR_MM, 1000).mean(0).double().cpu().numpy()

    @property
    def amount(self) -> float:
        """How much structure there is, in mm³."""
        grid = self.features(CENTRE_BLUR_MM).grid
        return float(self._structure(CENTRE_BLUR_MM).sum()) * grid.voxel_volume

    def is_gas(self) -> Tensor:
        """Of a CT."""
        return self.image < _tone_at(-450.0)

    def is_air(self) -> Tensor:
        """Gas that is darker than lung."""
        return self.image < _tone_at(-940.0)

    def steepness(self) -> np.ndarray:
        """The mean square of the slope along each LPS axis. It is least along the body."""
        values = self.features(FINE_BLUR_MM).values
        return (values[2:].square() * values[1]).mean((1, 2, 3)).cpu().numpy()

    def _structure(self, blur_mm: float) -> Tensor:
        contrast, seen = self.features(blur_mm).values[:2]
        return contrast.abs().clamp_(1e-4, MOST_DRAW).mul_(seen)


def _tone(hu: Tensor, tones: Tones) -> Tensor:
    return tones.tone(hu.lerp_(hu.clamp(min=GAS_HU), 1 - GAS_GAIN) if tones.is_ct else hu)


def _tone_at(hu: float) -> float:
    return float(_tone(torch.tensor(hu), Tones(0, 0, is_ct=True)))
