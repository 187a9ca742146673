import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lipreg.fields import filters
from lipreg.fields.sampling import CPU, Sampler
from lipreg.geometry import Grid, Volume


def slanted(shape):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_rotvec((0.3, -0.2, 0.5)).as_matrix() * (2.5, 1, 1.5)
    affine[:3, 3] = 40, -90, 7
    return Grid(shape, affine)


@pytest.mark.parametrize("shape", [(9, 12, 7), (5, 1, 2)])
@pytest.mark.parametrize("count", [50, 70_000])
def test_few_and_many_points_are_looked_up_as_scipy_does(shape, count):
    rng, grid = np.random.default_rng(0), slanted(shape)
    values, indices = rng.normal(size=(2, *shape)), rng.uniform(-2, np.add(shape, 1), (count, 3))
    found = Sampler(torch.tensor(values), grid)(torch.tensor(grid.to_world(indices)))
    for channel, column in zip(values, found.T, strict=True):
        expected = ndimage.map_coordinates(channel, indices.T, order=1, mode="nearest")
        np.testing.assert_allclose(column, expected, atol=1e-9)


def test_slopes_are_those_of_autograd():
    rng, grid = np.random.default_rng(1), slanted((9, 12, 7))
    sampler = Sampler(torch.tensor(rng.normal(size=(1, *grid.shape))), grid)
    points = torch.tensor(grid.to_world(rng.uniform(-2, 13, (500, 3))))
    values, slopes = sampler.with_slopes(points)
    expected = sampler(points.requires_grad_())[:, 0]
    torch.testing.assert_close(values, expected)
    torch.testing.assert_close(slopes.T, torch.autograd.grad(expected.sum(), points)[0])


def test_a_blur_in_slabs_is_scipys(monkeypatch):
    monkeypatch.setattr(filters, "SLAB_VOXELS", 1)
    array, grid = (
        np.random.default_rng(2).integers(-900, 900, (31, 71, 69), "i2"),
        slanted((31, 71, 69)),
    )
    found = filters.shrunk(Volume(array, grid), 3.0, grid, CPU, (-500, 500))
    blurred, weights = (
        ndimage.gaussian_filter(part, 3 / grid.spacing, mode="constant", truncate=3)
        for part in (array.clip(-500, 500).astype(float), np.ones(grid.shape))
    )
    np.testing.assert_allclose(found, blurred / weights, atol=0.01)
