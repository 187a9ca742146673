"""The patient in an image that is not a CT, such as an MR scan."""

import numpy as np
from scipy import ndimage

from lipreg.anatomy.morphology import components, dilate, erode, spanned
from lipreg.errors import InputError
from lipreg.fields.resample import mask_on
from lipreg.geometry import Volume, voxels_in

STEP_MM, BLUR_MM = 3.0, 2.0
# Tissue lies this share of the way from the background to the brightest, or further.
LEAST_SIGNAL = 0.1
SPECK_MM, LOOSE_SHARE = 3.0, 0.01  # ghosts are thinner than twice the first, or as small as that


def outline(image: Volume, name: str) -> Volume:
    """What gives a signal, and all that lies between it, as lung and bone give none."""
    sparse = image.oriented().thinned(STEP_MM)
    spacing = sparse.grid.spacing
    values = ndimage.gaussian_filter(sparse.array.astype(np.float32), BLUR_MM / spacing)
    low, high = np.percentile(values, (0.5, 99.5))
    speck = voxels_in(SPECK_MM, spacing)
    signal = values > low + LEAST_SIGNAL * (high - low)
    labels, sizes = components(erode(signal, speck))
    if not sizes.any():
        raise InputError(f"found no body in the {name}: nothing stands out from its background")
    solid = dilate((sizes > LOOSE_SHARE * sizes.max()).take(labels), 2 * speck, within=signal)
    inside = np.pad(spanned(solid, (0, 1, 2)), 1, "edge")
    return mask_on(Volume(inside, sparse.grid.subgrid((-1, -1, -1), 1, inside.shape)), image.grid)
