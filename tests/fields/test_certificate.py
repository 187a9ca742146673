from itertools import product

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from deepali.core.flow import jacobian_det
from scipy.ndimage import gaussian_filter

from lipreg.fields import jacobians, metrics, spreading
from lipreg.fields.cells import Cells, determinant_coefficients
from lipreg.fields.certificate import prove
from lipreg.fields.deformation import Deformation, lattice_grid
from lipreg.fields.inverse import Inverse, inverse_field, inverse_points
from lipreg.fields.metrics import dense_determinant
from lipreg.fields.repair import hold
from lipreg.geometry import Volume
from lipreg.io.images import to_sitk
from tests.analytic import linear_field, oblique_grid, strain_and_least_det, voxel_centres

GRID = oblique_grid((21, 41, 31))
LATTICE = lattice_grid(GRID, 4.0)
GRADIENT = np.array([[0.1, 0.4, 0.0], [-0.1, -0.3, 0.2], [0.05, 0.0, 0.2]])


def random_field(seed, amplitude, offset=0.0):
    noise = np.random.default_rng(seed).standard_normal((*LATTICE.shape, 3))
    smooth = gaussian_filter(noise, (1, 1, 1, 0))
    return Volume((offset + amplitude * smooth / smooth.std()).astype(np.float32), LATTICE)


def test_the_proof_of_a_linear_field():
    proof = prove(linear_field(LATTICE, GRADIENT))
    assert proof == (pytest.approx(np.linalg.norm(GRADIENT, 2), rel=1e-4), True)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_node_that_is_not_finite_proves_nothing(value):
    field = linear_field(LATTICE, GRADIENT)
    field.array[3, 4, 5, 1] = value
    assert not prove(field).fold_free
    assert not prove(hold(field, np.ones(LATTICE.shape), 2.0, 1.0)).fold_free


def test_a_shear_is_proven_and_so_is_the_space_beyond_the_lattice():
    grid = oblique_grid(angles=(0, 0, 0))
    assert prove(linear_field(grid, [[0, 9, 0], [0, 0, 0], [0, 0, 0]])).fold_free
    # A turn by more than a right angle is sound inside, but the border's values fold beyond it.
    turned = linear_field(grid, [[-1.2, -1, 0], [1, -1.2, 0], [0, 0, 0]])
    assert prove(turned, within=grid).fold_free and not prove(turned).fold_free


@pytest.mark.parametrize("seed", range(3))
def test_bernstein_coefficients_enclose_the_determinant(seed):
    cells = Cells(random_field(seed, 8.0), within=LATTICE)
    inner = (cells.ceilings() >= 0).nonzero()[:, 0]
    gradients = cells.gradients(cells.nodes[:, cells.corners(inner)])
    coefficients = determinant_coefficients(gradients)
    for place in np.random.default_rng(seed).random((20, 3)):
        weights = np.einsum("i,j,k", *np.c_[1 - place, place])[..., None]
        columns = [(g.numpy() * weights).sum((1, 2, 3)) for g in gradients]
        det = np.linalg.det(np.eye(3) + np.transpose(columns))
        assert (coefficients.amin(0).numpy() <= det + 1e-9).all()
        assert (coefficients.amax(0).numpy() >= det - 1e-9).all()
    corner = torch.stack([g[:, 0, 0, 0] for g in gradients])
    torch.testing.assert_close(coefficients[0], jacobians.determinant(corner))


def test_measures_of_gradients_match_numpy():
    matrices = np.random.default_rng(0).normal(0, 1, (500, 3, 3))
    gradients, full = torch.from_numpy(matrices.T.copy()), matrices + np.eye(3)
    for measure, expected in [
        (jacobians.determinant, np.linalg.det(full)),
        (jacobians.strain, np.linalg.norm(matrices, 2, axis=(1, 2))),
        (jacobians.squeeze, -np.linalg.eigvalsh(matrices + matrices.mT)[:, 0] / 2),
        (jacobians.stretches, np.linalg.svdvals(full).T),
    ]:
        np.testing.assert_allclose(measure(gradients), expected, atol=1e-6)


def test_the_determinant_matches_deepali():
    deformation = Deformation(random_field(0, 2.0))
    voxels = deformation.dense(GRID).array @ np.linalg.inv(GRID.affine[:3, :3])[::-1].T
    expected = jacobian_det(torch.from_numpy(voxels).movedim(-1, 0)[None], spacing=1)[0, 0]
    np.testing.assert_allclose(dense_determinant(deformation, GRID).array, expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_inverse_of_a_rough_field_is_exact_at_each_voxel_and_exports_unfolded(seed):
    rough = Deformation(hold(random_field(seed, 2.5), np.ones(LATTICE.shape), 2.0, 1.0))
    centres = voxel_centres(GRID).reshape(-1, 3)
    exact = inverse_points(rough, centres) - centres
    assert np.abs(Inverse(rough, GRID).dense(GRID).array.reshape(-1, 3) - exact).max() < 0.05
    exported = inverse_field(rough, GRID)
    assert prove(exported, within=GRID).fold_free and strain_and_least_det(exported)[1] > 0
    assert np.percentile(np.abs(exported.array.reshape(-1, 3) - exact), 99) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_peak_strain_is_a_tight_bound_on_the_voxels(seed):
    field = random_field(seed, 2.0)
    measured, _ = strain_and_least_det(Deformation(field).dense(GRID))
    assert measured <= prove(field).max_strain + 1e-4
    flips = product((slice(None), slice(None, None, -1)), repeat=3)
    at_corners = max(strain_and_least_det(field.crop(flip))[0] for flip in flips)
    assert prove(field).max_strain == pytest.approx(at_corners)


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
    np.testing.assert_allclose(inverse_points(held, held.forward(points)), points, atol=0.01)


def test_a_local_fold_is_repaired_locally():
    field = linear_field(LATTICE, GRADIENT)
    spiked = Volume(field.array.copy(), LATTICE)
    spiked.array[5, 5, 5] += 15
    held = hold(spiked, np.ones(LATTICE.shape), 2.0, 1.0)
    assert prove(held).fold_free
    assert np.linalg.norm(held.array - field.array, axis=-1).mean() < 0.11


def test_points_and_voxels_agree_with_simpleitk():
    deformation = Deformation(random_field(0, 1.0))
    field = sitk.Cast(to_sitk(deformation.lattice), sitk.sitkVectorFloat64)
    transform = sitk.DisplacementFieldTransform(field)
    points = voxel_centres(GRID).reshape(-1, 3)[::37]
    expected = np.array([transform.TransformPoint(point.tolist()) for point in points])
    np.testing.assert_allclose(deformation.forward(points), expected, atol=1e-5)
    dense = deformation.dense(GRID).array.reshape(-1, 3)[::37]
    np.testing.assert_allclose(points + dense, expected, atol=1e-5)


@pytest.mark.parametrize("step", [(1, 1 / 2, 1 / 3), (2, 3 / 2, 3), (0.37, 1.3, 0.71)])
def test_any_grid_along_the_lattice_gets_the_values_of_its_points(step, monkeypatch):
    monkeypatch.setattr(spreading, "PIECE", 100)
    deformation = Deformation(random_field(1, 1.0, offset=100))
    along = LATTICE.subgrid((-2, -1, -0.5), step, np.add(LATTICE.shape, 4) / step)
    for grid in (along, along.oriented(-along.direction[:, ::-1])):
        points = voxel_centres(grid).reshape(-1, 3)
        expected = (deformation.forward(points) - points).reshape(*grid.shape, 3)
        exact = deformation.on(grid, dtype=torch.float64).movedim(0, -1).numpy()
        np.testing.assert_allclose(exact, expected, atol=1e-7, rtol=0)
        np.testing.assert_array_equal(deformation.dense(grid).array, exact.astype("f4"))
        np.testing.assert_array_equal(deformation.stream(grid).volume().array, exact.astype("f4"))


def test_volume_change_is_that_of_the_image_at_all_voxels_or_at_the_nodes(monkeypatch):
    monkeypatch.setattr("lipreg.fields.sampling.slab_size", lambda device: 4000)
    monkeypatch.setattr(metrics, "FEWEST_NODES", 10)
    deformation = Deformation(random_field(2, 1.5))
    det = dense_determinant(deformation, GRID).array
    mask = Volume(np.random.default_rng(0).random(GRID.shape) < 0.3, GRID)
    nodes = metrics.at_nodes(mask, deformation)
    assert nodes.grid.matches(LATTICE)
    for some, own in ((mask, det), (nodes, det[GRID.box_of(LATTICE)])):
        inside = own[some.array]
        expected = own.min(), own.max(), np.mean(inside <= 0), np.log(inside.clip(1e-9)).std()
        found = metrics.volume_change(deformation, some)
        assert tuple(found.values()) == pytest.approx(expected, abs=1e-3)


def test_determinant_on_an_oblique_flipped_grid():
    det = dense_determinant(Deformation(linear_field(LATTICE, GRADIENT)), GRID).array
    np.testing.assert_allclose(det, np.linalg.det(np.eye(3) + GRADIENT), atol=1e-4)


def test_determinant_beyond_the_lattice():
    inner = lattice_grid(GRID.crop((slice(4, 15), slice(9, 30), slice(6, 22))), 4.0)
    deformation = Deformation(linear_field(inner, GRADIENT))
    steps = np.stack(np.gradient(deformation.dense(GRID).array, axis=(0, 1, 2)), -1)
    expected = np.linalg.det(np.eye(3) + steps @ np.linalg.inv(GRID.affine[:3, :3]))
    np.testing.assert_allclose(dense_determinant(deformation, GRID).array, expected, atol=1e-4)
