"""The paper's methods and its baselines, on schedules cut short."""

import numpy as np
import pytest
import torch

import lipreg
from lipreg.fields.deformation import Deformation
from lipreg.registration.paper import setup, siren
from tests.analytic import linear_field, oblique_grid


def fitted(phantom, **options):
    points = {"fixed_points": phantom.fixed_points, "moving_points": phantom.moving_points}
    return lipreg.register(phantom.fixed, phantom.moving, **points, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lipschitz-ffn"},
        {"method": "lipschitz-siren", "layer": "sll", "allocation": "cosine", "k_min": 0.75},
    ],
)
def test_one_network_holds_the_whole_budget(phantom, options):
    summary = fitted(phantom, steps=112, **options).summary
    assert summary["tre"] < 0.75
    assert summary["max_strain"] <= summary["network_bounds"][0] <= 2


@pytest.mark.parametrize(
    ("options", "worst_tre"),
    [
        ({"method": "siren", "penalty": "bending", "steps": 25}, 4.2),
        ({"method": "lipschitz-ffn", "literal": True, "steps": 40}, 3.8),
        ({"method": "nodeo", "steps": 25}, 3.5),
        ({"method": "nodeo", "integrator": "rk4", "steps": 20}, 3.5),
    ],
)
def test_baselines_beat_their_start(phantom, monkeypatch, options, worst_tre):
    """Each starts with the centroids together, which leaves about 5 mm. So short a run of NODEO
    ends 1.7 to 3.4 mm off, by the seed and the rounding.
    """
    monkeypatch.setattr(setup, "POINTS", 2000)
    summary = fitted(phantom, **options).summary
    assert summary["tre"] < worst_tre
    assert summary["method"] == options["method"]


def test_penalties_of_analytic_fields():
    points = torch.rand(50, 3, generator=torch.Generator().manual_seed(0))
    assert siren.jacobian_penalty(lambda x: x, points).item() == pytest.approx(0.05 * 7)
    assert siren.bending_penalty(lambda x: x**2, points).item() == pytest.approx(1e-3 * 4)
    hyperelastic = 0.25 * (3 / 2 + 3 * 15**2 + 7**4 / 64)
    assert siren.hyperelastic_penalty(lambda x: x, points).item() == pytest.approx(hyperelastic)


def test_an_inverse_that_does_not_converge_says_so(result):
    grid = oblique_grid((30, 30, 30), (4, 4, 4))
    field = linear_field(grid, np.zeros((3, 3)))
    field.array[:] = np.random.default_rng(0).normal(0, 20, field.array.shape)
    folded = lipreg.Result(Deformation(field), result.fixed_mask, result.moving_mask, {}, [])
    with pytest.raises(lipreg.RegistrationError, match="did not converge"):
        folded.to_fixed(grid.to_world(np.random.default_rng(1).uniform(5, 25, (200, 3))))
