import numpy as np
import pytest
from scipy import ndimage

from lipreg.errors import InputError
from lipreg.geometry import AXIAL
from lipreg.phantom import breathing_phantom


@pytest.fixture(scope="module")
def pair():
    return breathing_phantom()


def read(volume, points, order=1):
    index = volume.grid.to_index(points).T
    return ndimage.map_coordinates(volume.array, index, float, order=order)


def voxels_of(mask):
    return mask.grid.to_world(np.argwhere(mask.array))


def determinants(pair, points):
    steps = 0.01 * np.eye(3)
    columns = [pair.breath.to_inhale(points + h) - pair.breath.to_inhale(points - h) for h in steps]
    return np.linalg.det(np.stack(columns, -1) / 0.02)


def test_types_and_grid():
    pair = breathing_phantom(spacing=(4, 5, 6))
    assert pair.fixed.array.dtype == pair.moving.array.dtype == np.int16
    assert pair.fixed_mask.array.dtype == pair.moving_mask.array.dtype == np.uint8
    assert pair.fixed.array.shape == pair.moving_mask.array.shape == pair.fixed.grid.shape
    np.testing.assert_array_equal(pair.fixed.grid.direction, AXIAL)
    np.testing.assert_allclose(pair.fixed.grid.spacing, (6, 5, 4))


def test_landmarks_lie_on_vessels_and_follow_the_motion(pair):
    assert pair.fixed_points.shape == (300, 3)
    np.testing.assert_allclose(pair.to_fixed(pair.moving_points), pair.fixed_points)
    assert read(pair.fixed_mask, pair.fixed_points, order=0).all()
    assert read(pair.moving_mask, pair.moving_points, order=0).all()
    assert np.median(read(pair.fixed, pair.fixed_points)) > -500
    assert np.median(read(pair.moving, pair.moving_points)) > -500


def test_motion_is_large_and_not_affine(pair):
    assert 8 < np.linalg.norm(pair.fixed_points - pair.moving_points, axis=1).mean() < 12
    design = np.c_[pair.moving_points, np.ones(300)]
    affine = np.linalg.lstsq(design, pair.fixed_points)[0]
    assert np.linalg.norm(design @ affine - pair.fixed_points, axis=1).mean() > 1.5


def test_motion_aligns_the_images_and_keeps_the_mass(pair):
    points = voxels_of(pair.moving_mask)[::7]
    moving, warped = read(pair.moving, points), read(pair.fixed, pair.to_fixed(points))
    assert np.corrcoef(moving, warped)[0, 1] > 0.93
    assert np.corrcoef(moving, read(pair.fixed, points))[0, 1] < 0.5
    assert read(pair.fixed_mask, pair.to_fixed(points), order=0).mean() > 0.98
    plain = warped < -840
    ratio = (moving + 1000) / (warped + 1000) / determinants(pair, points)
    assert np.median(ratio[plain]) == pytest.approx(1, abs=0.04)


def test_the_lungs_slide_along_ribs_and_a_spine_that_stay(pair):
    fixed, moving = pair.bone_points
    np.testing.assert_allclose(pair.to_fixed(moving), fixed, atol=1e-3)
    assert np.median(read(pair.fixed, fixed)) > 300 < np.median(read(pair.moving, moving))
    low = fixed[:, 2] < -20
    assert np.abs(fixed - moving)[low, 2].max() < 0.5
    assert (
        np.median((pair.moving_points - pair.fixed_points)[pair.fixed_points[:, 2] < -20, 2]) > 10
    )
    stuck = breathing_phantom(spacing=6, sliding=False).bone_points
    assert np.abs(stuck[0] - stuck[1])[:, 2].max() > 10


def test_the_deepest_breath_does_not_fold():
    pair = breathing_phantom(spacing=6, motion=3)
    everywhere = np.random.default_rng(0).uniform(-170, 170, (20_000, 3))
    assert determinants(pair, everywhere).min() > 0.2
    assert read(pair.fixed_mask, pair.fixed_points, order=0).mean() > 0.99


def test_without_motion_only_the_noise_differs():
    pair = breathing_phantom(spacing=6, motion=0)
    np.testing.assert_array_equal(pair.fixed_points, pair.moving_points)
    assert (pair.fixed.array - pair.moving.array).std() == pytest.approx(15 * 2**0.5, rel=0.02)


def test_a_seed_is_a_patient():
    first, again, other = (breathing_phantom(spacing=5, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.moving.array, again.moving.array)
    shared = ndimage.binary_erosion(first.fixed_mask.array & other.fixed_mask.array)
    assert np.corrcoef(first.fixed.array[shared], other.fixed.array[shared])[0, 1] < 0.5


@pytest.mark.parametrize(
    "options", [{"spacing": 0}, {"spacing": (2, 2)}, {"spacing": np.nan}, {"motion": -1}]
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        breathing_phantom(**options)
