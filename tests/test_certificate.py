from itertools import product

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.ndimage import gaussian_filter

from lipreg.geometry import Volume
from lipreg.io.images import to_sitk
from lipreg.registration.certificate import hold, peaks
from lipreg.registration.deformation import Deformation, lattice_grid
from lipreg.registration.metrics import dense_determinant
from tests.fields import linear_field, oblique_grid, strain_and_least_det, voxel_centres

GRID = oblique_grid((21, 41, 31))
LATTICE = lattice_grid(GRID, 4.0)
GRADIENT = np.array([[0.1, 0.4, 0.0], [-0.1, -0.3, 0.2], [0.05, 0.0, 0.2]])


def random_field(seed, amplitude, offset=0.0):
    noise = np.random.default_rng(seed).standard_normal((*LATTICE.shape, 3))
    smooth = gaussian_filter(noise, (1, 1, 1, 0))
    return Volume((offset + amplitude * smooth / smooth.std()).astype(np.float32), LATTICE)


def test_peaks_of_a_linear_field():
    expected = np.linalg.norm(GRADIENT, 2), -np.linalg.eigvalsh(GRADIENT + GRADIENT.T)[0] / 2
    assert peaks(linear_field(LATTICE, GRADIENT), 0) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_peak_strain_is_a_tight_bound_on_the_voxels(seed):
    field = random_field(seed, 2.0)
    measured, _ = strain_and_least_det(Deformation(field).dense(GRID))
    assert measured <= peaks(field)[0] + 1e-4
    flips = product((slice(None), slice(None, None, -1)), repeat=3)
    at_corners = max(strain_and_least_det(field.crop(flip))[0] for flip in flips)
    assert peaks(field)[0] == pytest.approx(at_corners)


@pytest.mark.parametrize(
    ("budget", "offset"), [(2, 0), (50, 0), (0.3, 0), (0.01, 2000), (1e-7, 2000)]
)
def test_held_fields_neither_fold_nor_exceed_the_budget(budget, offset):
    wild = random_field(1, 6.0, offset)
    assert strain_and_least_det(Deformation(wild).dense(GRID))[1] < 0
    held = Deformation(hold(wild, np.ones(LATTICE.shape), budget, 1.0))
    strain, det = strain_and_least_det(held.dense(GRID))
    assert strain <= budget
    assert det > 0
    points = GRID.corners().mean(0) + np.random.default_rng(0).normal(0, 25, (2000, 3))
    np.testing.assert_allclose(held.inverse(held.forward(points))[0], points, atol=0.01)


def test_a_local_fold_is_repaired_locally():
    field = linear_field(LATTICE, GRADIENT)
    spiked = Volume(field.array.copy(), LATTICE)
    spiked.array[5, 5, 5] += 15
    held = hold(spiked, np.ones(LATTICE.shape), 2.0, 1.0)
    assert peaks(held)[1] < 1
    assert np.linalg.norm(held.array - field.array, axis=-1).mean() < 0.1


def test_points_and_voxels_agree_with_simpleitk():
    deformation = Deformation(random_field(0, 1.0))
    field = sitk.Cast(to_sitk(deformation.lattice), sitk.sitkVectorFloat64)
    transform = sitk.DisplacementFieldTransform(field)
    points = voxel_centres(GRID).reshape(-1, 3)[::37]
    expected = np.array([transform.TransformPoint(point.tolist()) for point in points])
    np.testing.assert_allclose(deformation.forward(points), expected, atol=1e-5)
    dense = deformation.dense(GRID).array.reshape(-1, 3)[::37]
    np.testing.assert_allclose(points + dense, expected, atol=1e-5)


def test_determinant_on_an_oblique_flipped_grid():
    det = dense_determinant(Deformation(linear_field(LATTICE, GRADIENT)), GRID).array
    np.testing.assert_allclose(det, np.linalg.det(np.eye(3) + GRADIENT), atol=1e-4)


def test_determinant_beyond_the_lattice():
    inner = lattice_grid(GRID.crop((slice(4, 15), slice(9, 30), slice(6, 22))), 4.0)
    deformation = Deformation(linear_field(inner, GRADIENT))
    steps = np.stack(np.gradient(deformation.dense(GRID).array, axis=(0, 1, 2)), -1)
    expected = np.linalg.det(np.eye(3) + steps @ np.linalg.inv(GRID.affine[:3, :3]))
    np.testing.assert_allclose(dense_determinant(deformation, GRID).array, expected, atol=1e-4)
