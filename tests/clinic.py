"""The phantom as clinics scan it: turned, sick, through a cone beam, or by MR."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lipreg.fields.resample import resample
from lipreg.geometry import Volume
from tests.analytic import voxel_centres


def rigid(axis, degrees, shift=(0, 0, 0)):
    matrix = np.eye(4)
    vector = np.divide(axis, np.linalg.norm(axis)) * degrees
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_rotvec(vector, degrees=True).as_matrix(), shift
    return matrix


def relabelled(volume, matrix):
    """The same voxels under another header."""
    return Volume(volume.array, volume.grid.moved(matrix))


def lying_turned(volume, matrix):
    """The patient turns, and the scanner does not."""
    wide = volume.grid.subgrid((-8, -12, -6), 1, np.add(volume.grid.shape, (16, 24, 12)))
    return resample(relabelled(volume, matrix), wide, fill=-1000)


def coordinates(volume):
    return np.moveaxis(voxel_centres(volume.grid), -1, 0)


def flooded(image, lungs, where):
    """Fluid fills the lungs wherever `where(x, y, z)` holds."""
    fluid = ndimage.binary_dilation(lungs.array) & where(*coordinates(image))
    noise = np.random.default_rng(0).normal(25, 15, fluid.shape)
    return Volume(np.where(fluid, noise, image.array).astype("i2"), image.grid)


def in_cone(x, y, z, margin=0):
    return (np.hypot(x + 55, y) < 110 - margin) & (np.abs(z - 5) < 80 - margin)


def cone_beam(image):
    """A cylinder round the right lung, with a third of the contrast lost, shading and noise."""
    x, y, z = coordinates(image)
    shading = 0.65 + 0.15 * (np.hypot(x + 55, y) / 110) ** 2 + y / 1500
    hu = (image.array + 1000) * shading - 950 + np.random.default_rng(1).normal(0, 45, x.shape)
    return Volume(np.where(in_cone(x, y, z), hu.clip(-1000), -1000).astype("i2"), image.grid)


def as_mr(image):
    """Soft tissue spans the range, bone and air are dark, and the coil's gain falls to the back."""
    signal = np.interp(image.array, (-1000, -200, -90, 0, 140, 300), (0, 25, 160, 50, 190, 20))
    gain = 1 - coordinates(image)[1] / 500
    noise = np.random.default_rng(abs(int(image.array.sum()))).normal(0, 2, gain.shape)
    return Volume(np.abs(signal * gain + noise).astype("f4"), image.grid)


def errors(result, fixed_points, moving_points):
    return np.linalg.norm(result.deformation.forward(fixed_points) - moving_points, axis=1)
