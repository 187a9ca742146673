"""The Gauss-Newton steps that follow the networks, and what they are built from."""

import numpy as np
import pytest
import torch
from scipy.ndimage import binary_erosion, label

import lipreg
from lipreg.anatomy.airways import with_airways
from lipreg.fields.filters import coarsened, resize
from lipreg.geometry import Volume
from lipreg.registration.default import bending, schedules
from tests.analytic import linear_field, oblique_grid, voxel_centres

FINE = oblique_grid((21, 41, 31))
COARSE = coarsened(FINE, 5.0)
GRADIENT = np.array([[0.1, 0.4, 0.0], [-0.1, -0.3, 0.2], [0.05, 0.0, 0.2]])


def planar(vectors):
    return torch.from_numpy(vectors).float().movedim(-1, 0)


def tre(phantom, **options):
    result = lipreg.register(phantom.fixed, phantom.moving, **options)
    mapped = result.to_moving(phantom.fixed_points)
    return np.linalg.norm(mapped - phantom.moving_points, axis=1).mean()


def test_resizing_keeps_an_affine_field_and_follows_a_curved_one():
    coarse, fine = (planar(linear_field(grid, GRADIENT).array) for grid in (COARSE, FINE))
    torch.testing.assert_close(resize(coarse, COARSE, FINE), fine, atol=1e-4, rtol=0)
    coarse, fine = (planar(np.sin(voxel_centres(grid) / 10)) for grid in (COARSE, FINE))
    inner = np.s_[:, 6:-6, 8:-8, 8:-8]
    # Linear interpolation would miss by about 0.03.
    assert (resize(coarse, COARSE, FINE) - fine)[inner].abs().max() < 0.005


def test_sparse_affine_data_give_the_affine_field_everywhere(monkeypatch):
    monkeypatch.setattr(bending, "SOLVER_STEPS", 300)
    monkeypatch.setattr(bending, "DAMPING", 0)
    truth = planar(linear_field(COARSE, GRADIENT).array)
    known = torch.rand(COARSE.shape, generator=torch.Generator().manual_seed(0)) < 0.1
    hessian = 0.1 * known * torch.eye(3).view(3, 3, 1, 1, 1)
    energy = bending.Bending(COARSE, torch.ones(1, *COARSE.shape), 0.25, 1.0)
    step = energy.step(
        0 * truth, -(hessian * truth).sum(1), lambda d: (hessian * d).sum(1), torch.tensor(30.0)
    )
    torch.testing.assert_close(step, truth, atol=0.02, rtol=0)


def test_the_refinement_improves_on_the_networks(phantom, monkeypatch):
    refined = tre(phantom, quality="fast", region="lungs")
    monkeypatch.setitem(schedules.SCHEDULES, "fast", (schedules.SCHEDULES["fast"][0], [], []))
    assert refined < 0.7 * tre(phantom, quality="fast", region="lungs")


def test_an_image_and_itself_give_no_motion(phantom):
    result = lipreg.register(phantom.fixed, phantom.fixed)
    assert np.abs(result.to_moving(phantom.fixed_points) - phantom.fixed_points).max() < 0.05


def test_a_mask_that_is_all_rim_is_still_fitted(phantom):
    def striped(mask):
        array = mask.array.copy()
        array[::2] = False
        return Volume(array, mask.grid)

    masks = {"fixed_mask": striped(phantom.fixed_mask), "moving_mask": striped(phantom.moving_mask)}
    assert tre(phantom, **masks) < 1.0


def test_the_trachea_joins_the_fit_and_a_left_out_lung_does_not(phantom, result):
    image, lungs = phantom.fixed.oriented(), result.fixed_mask.oriented()
    added = with_airways(image, lungs, 0).array > lungs.array
    centres = voxel_centres(image.grid)
    assert 10 < added.sum() * image.grid.voxel_volume / 1000 < 200
    assert label(added)[1] == 1
    assert centres[added][:, 2].max() > centres[lungs.array][:, 2].max()
    assert abs(centres[added][:, 0].mean() - centres[lungs.array][:, 0].mean()) < 20

    right = centres[..., 0] < centres[lungs.array][:, 0].mean()
    joined = with_airways(image, Volume(lungs.array & right, lungs.grid), 0).array
    assert not (joined & binary_erosion(lungs.array & ~right, iterations=2)).any()


@pytest.mark.parametrize("offset", [0, 1024])
def test_without_a_trachea_the_mask_stays(result, offset):
    lungs = result.fixed_mask.oriented()
    solid = Volume(np.where(lungs.array, -850, 0) + offset, lungs.grid)
    assert with_airways(solid, lungs, offset) is lungs
