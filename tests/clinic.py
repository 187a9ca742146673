"""The phantom as clinics scan it, beside what `benchmarks.faults` paints on any CT."""

import numpy as np

from benchmarks.faults import coordinates, relabelled
from lipreg.fields.resample import resample
from lipreg.geometry import Volume


def lying_turned(volume, matrix):
    """The patient turns, and the scanner does not."""
    wide = volume.grid.subgrid((-8, -12, -6), 1, np.add(volume.grid.shape, (16, 24, 12)))
    return resample(relabelled(volume, matrix), wide, fill=-1000)


def as_mr(image):
    """Soft tissue spans the range, bone and air are dark, and the coil's gain falls to the back."""
    signal = np.interp(image.array, (-1000, -200, -90, 0, 140, 300), (0, 25, 160, 50, 190, 20))
    gain = 1 - coordinates(image)[1] / 500
    noise = np.random.default_rng(abs(int(image.array.sum()))).normal(0, 2, gain.shape)
    return Volume(np.abs(signal * gain + noise).astype("f4"), image.grid)


def errors(result, fixed_points, moving_points):
    return np.linalg.norm(result.deformation.forward(fixed_points) - moving_points, axis=1)
