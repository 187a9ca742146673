"""Recognise CT numbers, and the voxels of a CT that hold no data."""

import numpy as np

from lipreg.geometry import Volume

OFFSETS = (1024.0, 0.0)
NO_DATA_HU = -1500.0  # scanners pad with -2000 or less; noisy air stays well above this
SAMPLES_PER_AXIS = 48
# The edges between gas, light tissue, soft tissue and bone.
BINS_HU = (NO_DATA_HU, -500, -250, 250, 500)
# The least shares of soft tissue and of gas, and by how much the former outnumbers its neighbours.
LEAST_SOFT, LEAST_GAS, PEAKEDNESS = 0.04, 0.01, 1.5
BELOW_AIR_HU = -1200  # further than noise takes air
# An image starts abruptly if this share of its first slice differs so much from the blank ones.
ABRUPT_SHARE, ABRUPT_HU = 0.1, 700


def hounsfield_offset(volume: Volume) -> float | None:
    """What to subtract to get HU: 0, or 1024 for unsigned storage. None if it is not CT.

    CT shows gas, and a narrow peak of soft tissue near water. Only shares of voxels count, so
    padding, outliers and clipping do not mislead it.
    """
    array = volume.oriented().array
    sample = array[tuple(slice(None, None, max(n // SAMPLES_PER_AXIS, 1)) for n in array.shape)]
    for offset in OFFSETS:
        hu = sample.astype(np.float64).ravel() - offset
        gas, light, soft, dense = np.histogram(hu, BINS_HU)[0]
        total = np.count_nonzero(hu > NO_DATA_HU)
        # Under too large an offset bone looks like water, but the noisy air lands far too low.
        # Padding lies as low, and is one value.
        repeats = np.unique(hu[hu < BELOW_AIR_HU], return_counts=True)[1]
        too_low = repeats.sum() - repeats.max(initial=0)
        peaked = soft > max(LEAST_SOFT * total, PEAKEDNESS * (light + dense), too_low)
        if peaked and gas > max(LEAST_GAS * total, light):
            return offset
    return None


def padding(volume: Volume, offset: float) -> np.ndarray | None:
    """The voxels that hold no data, or None if there are none.

    These are values far below air, as round the reconstruction circle, and constant slices at an
    end of the array that cut the anatomy off. Air that was clipped to a constant is data.
    """
    missing = np.zeros(volume.array.shape, bool)
    if not volume.array.min() > offset + NO_DATA_HU:
        # Against a whole number, an array of integers is compared without a conversion.
        np.logical_not(volume.array > round(offset + NO_DATA_HU), out=missing)
    for axis in range(3):
        for step in (1, -1):
            slices, flags = (np.moveaxis(a, axis, 0)[::step] for a in (volume.array, missing))
            flags[: _blank_slices(slices, flags)] = True
    return missing if missing.any() else None


def _blank_slices(slices: np.ndarray, missing: np.ndarray) -> int:
    """How many constant slices come first, if the image then starts abruptly."""
    blank = None
    for count, (plane, absent) in enumerate(zip(slices, missing, strict=True)):
        values = plane[~absent].astype(np.float32)
        if not values.size:
            continue
        blank = values[0] if blank is None else blank
        if (values != blank).any():
            return count if np.mean(np.abs(values - blank) > ABRUPT_HU) > ABRUPT_SHARE else 0
    return 0
