"""The paper's methods and its baselines, on schedules cut short."""

import numpy as np
import pytest
import torch

import lipreg
from lipreg.registration.deformation import Deformation
from lipreg.registration.methods import siren
from tests.fields import linear_field, oblique_grid


def attempt(phantom, **options):
    """The result, even of a fit too short to pass."""
    points = {"fixed_points": phantom.fixed_points, "moving_points": phantom.moving_points}
    try:
        return lipreg.register(phantom.fixed, phantom.moving, **points, **options)
    except lipreg.RegistrationError as error:
        return error.result


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lipschitz-ffn"},
        {"method": "lipschitz-siren", "layer": "sll", "allocation": "cosine", "k_min": 0.75},
    ],
)
def test_one_network_holds_the_whole_budget(phantom, options):
    summary = attempt(phantom, steps=80, **options).summary
    assert summary["status"] == "ok"
    assert summary["tre"] < 1.5
    assert summary["max_strain"] <= summary["network_bounds"][0] <= 2


@pytest.mark.parametrize(
    "options",
    [
        {"method": "siren", "penalty": "hyperelastic", "steps": 6},
        {"method": "lipschitz-ffn", "literal": True, "steps": 6},
        {"method": "nodeo", "integrator": "rk4", "steps": 4},
    ],
)
def test_baselines_descend(phantom, options):
    result = attempt(phantom, **options)
    (losses,) = result.losses
    assert losses[-1] < losses[0]
    assert result.summary["tre"] < 2 * result.summary["tre_before"]
    assert result.summary["method"] == options["method"]


def test_penalties_of_analytic_fields():
    points = torch.rand(50, 3, generator=torch.Generator().manual_seed(0))
    assert siren.jacobian_penalty(lambda x: x, points).item() == pytest.approx(0.05 * 7)
    assert siren.bending_penalty(lambda x: x**2, points).item() == pytest.approx(1e-3 * 4)
    hyperelastic = 0.25 * (3 + 3 * 15**2 + 7**4 / 64)
    assert siren.hyperelastic_penalty(lambda x: x, points).item() == pytest.approx(hyperelastic)


def test_an_inverse_that_does_not_converge_says_so(result):
    grid = oblique_grid((30, 30, 30), (4, 4, 4))
    field = linear_field(grid, np.zeros((3, 3)))
    field.array[:] = np.random.default_rng(0).normal(0, 20, field.array.shape)
    folded = lipreg.Result(Deformation(field), result.fixed_mask, result.moving_mask, {}, [])
    with pytest.raises(lipreg.RegistrationError, match="did not converge"):
        folded.to_fixed(grid.to_world(np.random.default_rng(1).uniform(5, 25, (200, 3))))
