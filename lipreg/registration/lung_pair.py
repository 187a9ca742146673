"""The lungs of two CTs under a field: where they disagree, and what has no counterpart."""

from functools import cached_property

import numpy as np
from torch import Tensor

from lipreg.anatomy.morphology import dilate, erode
from lipreg.fields.filters import blur, coarsened
from lipreg.fields.jacobians import determinant, gradients_on
from lipreg.fields.sampling import as_tensor, world_points
from lipreg.geometry import Volume, voxels_in
from lipreg.registration.scan import Scan
from lipreg.registration.similarity import JUDGE_BLUR_MM, correlation, local_correlation

STEP_MM = 4.0
# The vessels disagree where they correlate less than this share of what the best do, at this blur.
AGREEING, WINDOW_MM = 0.4, 8.0
# What is thinner than twice the first is a vessel, or an edge that has yet to be fitted.
THIN_MM, TAIL_MM = 4.0, 20.0  # the second is how far a thin tail is followed from a thick part
SOLID = 0.83  # a density, with water at 1
MASS_FACTOR, MASS_BLUR_MM = 2.0, 5.0  # a breath changes the blood in a lung by far less


class FixedLungs:
    """On coarse voxels that reach as far as the other scan's lungs may."""

    def __init__(self, scan: Scan) -> None:
        self.grid = coarsened(scan.body.grid if scan.body else scan.grid, STEP_MM)
        self.points = world_points(self.grid, scan.image.device).view(-1, 3)
        self.mask, self.density = self.tissues(scan, self.points)
        self.features = scan.features(JUDGE_BLUR_MM)(self.points).view(self.grid.shape)
        self.seen = self.on_grid(scan.sees(self.points))

    def tissues(self, scan: Scan, points: Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A scan's lung and density, at a point for each voxel. Its mask may hold fluid too."""
        inside, density = map(self.on_grid, (scan.coverage(points) > 0.5, scan.density(points)))
        thin = self.steps(THIN_MM)
        return inside > dilate(erode(density > SOLID, thin), thin), density

    def on_grid(self, values: Tensor) -> np.ndarray:
        return values.view(self.grid.shape).cpu().numpy()

    def steps(self, mm: float) -> np.ndarray:
        return voxels_in(mm, self.grid.spacing)

    def ml(self, mask: np.ndarray) -> float:
        return Volume(mask, self.grid).marked_ml


class LungPair:
    """The moving scan is read through (3, *fixed.grid.shape) `vectors`. Masks lie on that grid."""

    def __init__(self, fixed: FixedLungs, moving: Scan, vectors: Tensor) -> None:
        self._fixed, self._vectors = fixed, vectors
        mapped = fixed.points + vectors.flatten(1).T
        self._mask, self._density = fixed.tissues(moving, mapped)
        self._seen = fixed.seen & fixed.on_grid(moving.sees(mapped))
        self._features = moving.features(JUDGE_BLUR_MM)(mapped).view(fixed.grid.shape)

    @cached_property
    def shared(self) -> np.ndarray:
        """Well inside both lungs."""
        return erode(self._mask & self._fixed.mask, self._fixed.steps(THIN_MM)) & self._seen

    @cached_property
    def alone(self) -> np.ndarray:
        """Thick parts that are lung in one scan and solid in the other."""
        fixed = self._fixed
        either = (fixed.mask ^ self._mask) & self._seen
        solid = np.maximum(fixed.density, self._density) > SOLID
        return dilate(
            erode(either & solid, fixed.steps(THIN_MM)), fixed.steps(TAIL_MM), within=either
        )

    @cached_property
    def disagreeing(self) -> np.ndarray:
        fixed = self._fixed
        core = erode(fixed.mask, fixed.steps(THIN_MM)) & self._seen
        if not core.any():
            return core
        weight = as_tensor(core, self._features.device)
        local = fixed.on_grid(
            local_correlation(fixed.features, self._features, weight, fixed.grid, WINDOW_MM)
        )
        return core & (local < AGREEING * np.percentile(local[core], 90))

    def agreement(self, where: np.ndarray) -> float:
        chosen = as_tensor(where & self._seen, self._features.device, bool)
        return float(correlation(self._fixed.features[chosen], self._features[chosen]))

    @cached_property
    def unbalanced(self) -> np.ndarray:
        """Where the field changes the lung's mass, which breathing alone does not."""
        fixed, device = self._fixed, self._features.device
        lung = as_tensor(erode(fixed.mask | self._mask, fixed.steps(THIN_MM)), device)
        swelling = determinant(gradients_on(self._vectors, fixed.grid)).clamp(min=0)
        here, there = (
            blur(as_tensor(density, device) * volume, fixed.grid, MASS_BLUR_MM, fixed.grid)
            for density, volume in ((fixed.density, lung), (self._density, lung * swelling))
        )
        return fixed.on_grid((here > MASS_FACTOR * there) | (there > MASS_FACTOR * here))
