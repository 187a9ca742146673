"""What an image is filled with where it has no data."""

import numpy as np

from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.geometry import Volume


def default_fill(image: Volume, labels: bool) -> float:
    """Air for a CT in HU. In unsigned storage, and in every other image, that is 0."""
    if labels or image.array.min() > -500:
        return 0.0
    sample = image.array[::4, ::4, ::4]
    # A subtraction peaks at 0 and reaches below -500, as CT does, but it shows no air.
    if np.mean(sample == 0) > 0.2 and np.mean(sample < -900) < 0.01:
        return 0.0
    # A tightly cropped or masked CT lacks the soft tissue by which CT is recognised.
    is_ct = hounsfield_offset(image) == 0 or np.median(sample) < -400
    return -1000.0 if is_ct else 0.0
