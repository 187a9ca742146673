"""The pictures of one result, plane by plane."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.budget.tissues import LUNG, OTHER
from lipreg.fields.jacobians import determinant, gradients_at, strain
from lipreg.fields.resample import nearest_at
from lipreg.fields.sampling import CPU, as_tensor, values_at
from lipreg.geometry import Volume, mapped, scattered
from lipreg.nn import full_precision
from lipreg.registration.record import Record
from lipreg.registration.summary import DOUBTFUL_MM
from lipreg.report import pictures
from lipreg.report.charts import coordinates, ticks
from lipreg.report.pictures import Scale, blend, data_url, grey
from lipreg.report.planes import BLOCK, Plane, moved, planes_through, sample, softened

WINDOW_HU, SOFT_WINDOW_HU = (-1000.0, 300.0), (-160.0, 240.0)
GRID_MM = 15.0
# The colour scales hold this percentage of the mask.
COVERED = 99.5
DET_LIMITS = (1.1, 1.25, 1.5, 2.0, 3.0, 4.0, 8.0)
UNCERTAINTY_SCALE = Scale("expected error, in mm", pictures.RISING, [0, 1.5, 3, 4.5, 6])


class Scene:
    """What all planes share. For a loaded result, the masks stand in for the images."""

    def __init__(self, result: Record) -> None:
        self.result = result
        self.images = result.fixed or result.fixed_mask, result.moving or result.moving_mask
        self.fitted = result.body or result.fixed_mask
        inside = scattered(self.fitted)
        self.planes = planes_through(inside, scattered(result.fixed_mask))
        displacements = moved(result.deformation.unposed, inside) - inside
        self.shift = displacements.mean(0)
        self.distance = np.linalg.norm(displacements, axis=1).mean()

        self._offsets = offsets = [hounsfield_offset(image) for image in self.images]
        self.is_ct = None not in offsets
        self.windows = [
            (WINDOW_HU[0] + offset, WINDOW_HU[1] + offset)
            if self.is_ct and offset is not None
            else own_window(image, mask)
            for image, mask, offset in zip(
                self.images, (result.fixed_mask, result.moving_mask), offsets, strict=True
            )
        ]

        if result.slip_cells:
            inside = inside[~(sample(result.slip_cells, inside) > 0)]
        det, strains = self.derivatives(inside)
        self.det_range = np.percentile(det, (1, 50, 99))
        self.strain_range = np.percentile(strains, (50, 99))
        reach = np.exp(np.percentile(np.abs(np.log(det.clip(1e-9))), COVERED))
        limit = next((limit for limit in DET_LIMITS if limit >= reach), DET_LIMITS[-1])
        det_ticks = (limit ** np.linspace(-1, 1, 5)).round(2).tolist()
        self.det_scale = Scale("det J, in mL per mL", pictures.DIVERGING, det_ticks)
        strain_ticks = ticks(0, max(float(np.percentile(strains, COVERED)), 0.05))
        self.strain_scale = Scale("strain ‖∇u‖₂, in mm per mm", pictures.RISING, strain_ticks)

    def placed(self, points: np.ndarray) -> np.ndarray:
        """Points of the fixed image, carried by the pose and the mean shift alone."""
        pose = self.result.deformation.pose
        return points + self.shift if pose is None else mapped(pose, points + self.shift)

    @full_precision(CPU)
    def derivatives(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """det J and the strain at (..., 3) points, over one voxel, as in jacobian.nii.gz."""
        flat = as_tensor(points.reshape(-1, 3))
        gradients = gradients_at(
            self.result.deformation.unposed.displacement, flat, self.result.fixed_grid
        )
        # Where a fit has diverged, it shows as a fold.
        det = determinant(gradients).nan_to_num(0).numpy()
        if self.result.exempt:
            gradients -= as_tensor(self.result.exempt.turn.T - np.eye(3))[..., None]
        strains = strain(gradients).nan_to_num(0).numpy()
        return det.reshape(points.shape[:-1]), strains.reshape(points.shape[:-1])

    def light(self, side: int, points: np.ndarray) -> np.ndarray:
        """The brightness of the fixed (0) or the moving (1) image."""
        return self.brightness(side, sample(self.images[side], points))

    def brightness(self, side: int, values: np.ndarray, *, soft: bool = False) -> np.ndarray:
        if soft:
            return pictures.brightness(values - (self._offsets[side] or 0), SOFT_WINDOW_HU)
        return pictures.brightness(values, self.windows[side])


@dataclass(frozen=True, eq=False)
class View:
    """Each public method gives one picture of the plane, as a data URL."""

    scene: Scene
    plane: Plane

    def before(self) -> str:
        return self._overlay(self._values[1])

    def after(self) -> str:
        return self._overlay(self._values[2])

    def before_soft(self) -> str:
        return self._overlay(self._values[1], soft=True)

    def after_soft(self) -> str:
        return self._overlay(self._values[2], soft=True)

    def slip(self) -> str:
        return data_url(blend(grey(self._fixed), pictures.SLIP, 0.6 * self._slipping))

    def tissues(self) -> str:
        picture, labels = grey(0.55 * self._fixed), self.scene.result.tissue_labels
        assert labels
        numbers = nearest_at(labels, self.plane.points)
        for name, tissue in self.scene.result.summary["tissues"].items():
            if name not in (LUNG, OTHER) and (own := numbers == tissue["number"]).any():
                picture = blend(picture, pictures.tissue_colour(name), 0.6 * own)
        return data_url(picture)

    def det(self) -> str:
        det, scale = self._derivatives[0], self.scene.det_scale
        picture = self._map(scale, 0.5 + 0.5 * np.log(det.clip(1e-9)) / np.log(scale.ticks[-1]))
        folds = (det <= 0).repeat(BLOCK, 0).repeat(BLOCK, 1)
        picture[folds] = pictures.FOLD
        return data_url(picture)

    def strain(self) -> str:
        scale = self.scene.strain_scale
        return data_url(self._map(scale, self._derivatives[1] / scale.ticks[-1]))

    def uncertainty(self) -> str:
        errors, scale = self.scene.result.expected_errors, UNCERTAINTY_SCALE
        assert errors
        mm = values_at(errors, self.plane.points)[..., 0]
        picture = blend(grey(self._fixed), scale.paint(mm / scale.ticks[-1]), 0.75 * self._cover)
        doubtful = pictures.outline(mm / (2 * DOUBTFUL_MM)) * self._cover
        return data_url(blend(picture, pictures.DOUBT, doubtful))

    def backdrop(self) -> str:
        return data_url(grey(0.6 * self._moving))

    def fixed_mask(self) -> str:
        return _marked(self._fixed, self._inside)

    def moving_mask(self) -> str:
        mask = softened(
            self.scene.result.moving_mask, self.plane, self.scene.placed(self.plane.points)
        )
        return _marked(self._moving, mask)

    @property
    def grid_lines(self) -> list[list[str]]:
        """A square grid after the deformation less its mean shift, in mm right and down."""
        plane, fine = self.plane, 3
        down, right = (np.arange(GRID_MM / 2, size, GRID_MM / fine) for size in plane.size_mm)
        points = plane.corner + np.stack(np.meshgrid(down, right, indexing="ij"), -1) @ plane.axes
        ends = moved(self.scene.result.deformation.unposed, points) - self.scene.shift
        flat = (ends - plane.corner) @ plane.axes[::-1].T
        return [coordinates(line) for line in (*flat[::fine], *flat.swapaxes(0, 1)[::fine])]

    @cached_property
    def _values(self) -> list[np.ndarray]:
        """Of the fixed image, and within its view of the moving one before and after."""
        (fixed, moving), points = self.scene.images, self.plane.points
        ends = points, moved(self.scene.result.deformation, points)
        own = sample(fixed, points)
        return [own, *(sample(moving, at) + 0 * own for at in ends)]

    @cached_property
    def _fixed(self) -> np.ndarray:
        return self.scene.brightness(0, self._values[0])

    @cached_property
    def _moving(self) -> np.ndarray:
        return self.scene.light(1, self.scene.placed(self.plane.points))

    @cached_property
    def _inside(self) -> np.ndarray:
        return softened(self.scene.result.fixed_mask, self.plane, self.plane.points)

    @cached_property
    def _cover(self) -> np.ndarray:
        return (4 * softened(self.scene.fitted, self.plane, self.plane.points) - 1.5).clip(0, 1)

    @cached_property
    def _slipping(self) -> np.ndarray:
        """The slip layer, and as much round it as a derivative feels it in."""
        if (cells := self.scene.result.slip_cells) is None:
            return np.zeros(self.plane.shape, np.float32)
        return (3 * softened(cells, self.plane, self.plane.points) - 0.5).clip(0, 1)

    @cached_property
    def _derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        return self.scene.derivatives(self.plane.points[BLOCK // 2 :: BLOCK, BLOCK // 2 :: BLOCK])

    def _overlay(self, moving: np.ndarray, *, soft: bool = False) -> str:
        both = enumerate((self._values[0], moving))
        picture = pictures.overlay(*(self.scene.brightness(*one, soft=soft) for one in both))
        if self.scene.result.body:
            return data_url(picture)
        return data_url(picture * (0.55 + 0.45 * self._cover[..., None]))

    def _map(self, scale: Scale, shares: np.ndarray) -> np.ndarray:
        colours = scale.paint(pictures.enlarged(shares, self.plane.shape))
        return blend(
            blend(grey(0.5 * self._fixed), colours, self._cover), pictures.SLIP, self._slipping
        )


def _marked(light: np.ndarray, mask: np.ndarray) -> str:
    opacity = np.maximum(pictures.outline(mask), 0.07 * mask)
    return data_url(blend(grey(light), pictures.OUTLINE, opacity))


def own_window(image: Volume, mask: Volume) -> tuple[float, float]:
    """From the darkest inside the mask to the brightest near it, less outliers."""
    inside = scattered(mask)
    near = inside + np.random.default_rng(0).uniform(-12, 12, inside.shape)
    values = sample(image, inside)
    around = np.concatenate([values, sample(image, near)])
    low, high = float(np.nanpercentile(values, 0.5)), float(np.nanpercentile(around, 99))
    if high <= low:
        low, high = float(np.nanmin(around)), float(np.nanmax(around))
    return low, high if high > low else low + 1
