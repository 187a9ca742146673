"""Scatter shades a cone-beam CT by hundreds of HU. This brings its soft tissue back to water."""

import numpy as np
import torch

from lipreg.anatomy.hounsfield import AIR_HU
from lipreg.anatomy.morphology import erode
from lipreg.fields.filters import resize, weighted_mean
from lipreg.fields.sampling import CPU, as_tensor, floats
from lipreg.geometry import Volume
from lipreg.nn import full_precision

STEP_MM = 5.0
LEAST_ML = 200.0
SOLID_HU, SOFT_HU = -550.0, -20.0  # the second lies between fat and muscle
# A calibrated CT has at least this share of its solid tissue within that range.
CALIBRATED_SHARE, CALIBRATED_HU = 0.55, (-150, 150)
# The level is followed at these blurs in turn, by the tissue that lies about this near it.
BLURS_MM, NEAR_HU = (60.0, 35.0, 22.0, 15.0, 15.0), 170.0


@full_precision(CPU)
def levelled(image: Volume, offset: float, missing: Volume | None) -> Volume:
    """`image` itself if it is calibrated, or else a copy in which the shading is divided out."""
    sparse = image.thinned(STEP_MM)
    hu = sparse.array.astype(np.float32) - np.float32(offset)
    solid = hu > SOLID_HU
    if missing:
        solid &= ~missing.thinned(STEP_MM).array
    inner = hu[erode(solid, np.ones(3, int))]
    low, high = CALIBRATED_HU
    # A scan that was masked or clipped to the lungs has too little tissue to tell.
    if inner.size * sparse.grid.voxel_volume < LEAST_ML * 1000 or np.median(inner) == inner.max():
        return image
    if np.mean((inner > low) & (inner < high)) > CALIBRATED_SHARE:
        return image

    grid, values, weight = sparse.grid, as_tensor(hu), as_tensor(solid)
    level = torch.full_like(values, float(np.median(inner)))
    for blur_mm in BLURS_MM:
        apart = values - level
        near = weight * (-((apart / NEAR_HU) ** 2)).exp()
        level += weighted_mean(apart, near, grid, blur_mm)
    gain = resize(((SOFT_HU - AIR_HU) / (level - AIR_HU))[None], grid, image.grid)[0]
    air = AIR_HU + offset
    return Volume(floats(image.array, CPU).sub_(air).mul_(gain).add_(air).numpy(), image.grid)
