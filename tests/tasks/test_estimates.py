import numpy as np
import pytest

from lipreg.budget import (
    band_limit_budget,
    contrast_budget,
    estimates,
    gradient_norms,
    oracle_budget,
    strain_budget,
)
from lipreg.errors import InputError


def lattice(shape, spacing):
    return np.moveaxis(np.indices(shape), 0, -1) * spacing


@pytest.mark.parametrize("spacing", [(0.5, 2.0), (2.5, 0.7, 0.9)])
@pytest.mark.parametrize("channels", [1, 2, 3, 7])
def test_oracle_of_a_linear_map_is_its_spectral_norm(spacing, channels):
    matrix = np.random.default_rng(channels).normal(size=(len(spacing), channels))
    signal = lattice((5, 6, 4)[: len(spacing)], spacing) @ matrix
    assert gradient_norms(signal, spacing) == pytest.approx(np.linalg.norm(matrix, 2), rel=1e-6)


def test_oracle_of_a_sine_across_slabs(monkeypatch):
    phase = lattice((97, 60), (0.01, 0.02)) @ (3, 4)
    whole = gradient_norms(2 * np.sin(phase), (0.01, 0.02))
    assert whole.max() == pytest.approx(10, rel=2e-3)
    monkeypatch.setattr(estimates, "_SLAB_VALUES", 1)
    assert np.array_equal(gradient_norms(2 * np.sin(phase), (0.01, 0.02)), whole)


def test_unsigned_pixels_do_not_wrap():
    assert oracle_budget(np.array([[200, 100, 0]] * 2, np.uint8), (1, 1)) == 100


def test_percentile_ignores_a_hot_pixel():
    ramp = lattice((100, 100), 1) @ (3.0, 4.0)
    ramp[50, 50] += 1000
    assert oracle_budget(ramp, (1, 1)) > 500
    assert oracle_budget(ramp, (1, 1), percentile=99.9) == pytest.approx(5)


@pytest.mark.parametrize("spacing", [(0.5, 2.0), (2.5, 0.7, 0.9)])
def test_band_limit_is_the_slope_of_the_nyquist_wave(spacing):
    ranges, fine = np.array([2.0, 5.0]), np.array(spacing) / 200
    phase = lattice((5,) * len(spacing), fine) @ (np.pi / np.array(spacing))
    wave = np.sin(phase)[..., None] * ranges / 2
    assert band_limit_budget(ranges, spacing) == pytest.approx(oracle_budget(wave, fine), rel=1e-3)


def test_contrast_is_the_slope_of_a_step_a_voxel():
    steps = np.arange(4)[None, :, None, None] * np.ones((3, 4, 3, 1)) * (300, 400)
    assert contrast_budget((300, 400), (2, 0.5, 1)) == oracle_budget(steps, (2, 0.5, 1)) == 1000


@pytest.mark.parametrize(("stretch", "compression"), [(3, 1), (1.2, 2)])
def test_strain_is_the_slope_of_that_deformation(stretch, compression):
    displacement = lattice((3, 3, 3), 1) * (stretch - 1, 1 / compression - 1, 0)
    budget = strain_budget(stretch=stretch, compression=compression)
    assert budget == pytest.approx(oracle_budget(displacement, (1, 1, 1)))


@pytest.mark.parametrize(
    "call",
    [
        lambda: oracle_budget(np.ones((4, 4)), (1, 0)),
        lambda: oracle_budget(np.ones((4, 4)), (1, 1, 1)),
        lambda: oracle_budget(np.ones((1, 4)), (1, 1)),
        lambda: oracle_budget(np.full((4, 4), np.nan), (1, 1)),
        lambda: oracle_budget(np.ones((4, 4)), (1, 1), percentile=101),
        lambda: band_limit_budget(-1, (1, 1)),
        lambda: contrast_budget(1, 1),
        lambda: strain_budget(stretch=0.5),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(InputError):
        call()
