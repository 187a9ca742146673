import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from skimage import data, transform

from lipreg.geometry import Grid, Volume


@pytest.fixture(scope="session")
def picture():
    """A real 64×80 colour picture that the defaults were not tuned on."""
    part = transform.downscale_local_mean(data.chelsea()[60:188, 110:270], (2, 2, 1))
    return part.round().astype(np.uint8)


@pytest.fixture(scope="session")
def missing(picture):
    return np.random.default_rng(0).random(picture.shape[:2]) > 0.25


@pytest.fixture(scope="session")
def ball():
    """A CT of a ball of tissue, 11 mm in radius about (30, -20, 100), on an oblique grid."""
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec((0.3, -0.2, 0.5)).as_matrix() * (1.0, 1.2, 0.9)
    affine[:3, 3] = (30, -20, 100) - affine[:3, :3] @ (15.5, 12, 16)
    grid = Grid((32, 26, 34), affine)
    points = grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1))
    radius = np.linalg.norm(points - (30, -20, 100), axis=-1)
    return Volume((-1000 * (radius - 10.5).clip(0, 1)).astype(np.int16), grid)
