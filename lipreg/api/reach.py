"""A fit of the lungs alone is wrong outside them, so it refuses to carry what lies there."""

import warnings
from functools import cached_property

import numpy as np
from scipy import ndimage

from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.anatomy.kinds import default_fill
from lipreg.errors import InputError
from lipreg.fields.resample import resample
from lipreg.geometry import Volume

STEP_MM = 3.0
# A mask misses the pleura by up to the first. The hilum lies within the second of it.
NEAR_MM, FAR_MM = 4.0, 20.0
REMEDY = 'register again without region="lungs" (--region lungs), and with the default method'


class Reach:
    """The surroundings of the lungs' `mask`. Unless `strict`, it warns and refuses nothing."""

    def __init__(self, mask: Volume, *, strict: bool) -> None:
        self._mask, self._strict = mask, strict

    def check_points(self, points: np.ndarray) -> None:
        grid = self._distances.grid
        voxels = grid.to_index(points).round().clip(0, np.array(grid.shape) - 1)
        mm = self._distances.array[tuple(voxels.astype(int).T)]
        beyond = np.linalg.norm(points - grid.to_world(voxels), axis=1)
        mm = mm + beyond * ~self._mask.grid.contains(points)
        if 2 * np.count_nonzero(mm > NEAR_MM) > len(points):
            self._refuse(f"{np.count_nonzero(mm > NEAR_MM)} of the {len(points)} points lie")
        elif (mm > FAR_MM).any():
            self._refuse(f"point {mm.argmax() + 1} lies {mm.max():.0f} mm")

    def check_image(self, image: Volume, name: str, *, labels: bool) -> None:
        """A label is judged by its volume, and a dose by its sum. A CT passes, to be looked at."""
        if not labels and _is_ct(image):
            return
        # A contour may be a single voxel, so labels are never thinned out.
        sparse = image if labels else image.thinned(STEP_MM)
        distances = self._distances
        far = Volume(distances.array > NEAR_MM, distances.grid)
        outside = resample(far, sparse.grid, labels=True, fill=True).array
        present = sparse.array != 0
        if labels:
            values, which = np.unique(sparse.array[present], return_inverse=True)
            shares = np.bincount(which, outside[present]) / np.bincount(which)
            if (shares > 0.5).any():
                label = values[shares.argmax()]
                self._refuse(f"{shares.max():.0%} of label {label:g} in {name} lies")
        elif present.any():
            share = np.average(outside[present], weights=np.abs(sparse.array[present], dtype=float))
            if share > 0.5:
                self._refuse(f"{share:.0%} of {name} lies")

    def _refuse(self, what: str) -> None:
        message = f"{what} outside the lungs, and this transform was fitted in them alone: {REMEDY}"
        if self._strict:
            raise InputError(message)
        warnings.warn(message, stacklevel=4)

    @cached_property
    def _distances(self) -> Volume:
        sparse = self._mask.thinned(STEP_MM)
        return Volume(
            ndimage.distance_transform_edt(~sparse.array, sparse.grid.spacing), sparse.grid
        )


def _is_ct(image: Volume) -> bool:
    return hounsfield_offset(image) is not None or default_fill(image, False) < 0
