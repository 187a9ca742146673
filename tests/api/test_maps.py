import numpy as np
import pytest
import SimpleITK as sitk

import lipreg
from lipreg.anatomy.function import density_ventilation, parametric_response
from lipreg.cli import main
from lipreg.fields.deformation import Deformation
from lipreg.geometry import Volume
from lipreg.io.tables import read_table
from tests.analytic import linear_field, oblique_grid

GRID = oblique_grid()
EVERYWHERE = Volume(np.ones(GRID.shape, bool), GRID)
EXHALING = np.array([[0.9, 0.2, 0.0], [0.0, 0.8, 0.1], [-0.1, 0.0, 0.75]])


def analytic(jacobian):
    deformation = Deformation(linear_field(GRID, jacobian - np.eye(3)))
    return lipreg.Result(deformation, EVERYWHERE, EVERYWHERE, {"status": "ok"}, [])


@pytest.mark.parametrize(
    ("jacobian", "inhale"), [(EXHALING, "fixed"), (np.linalg.inv(EXHALING), "moving")]
)
def test_linear_field_whichever_phase_is_fixed(jacobian, inhale):
    found = lipreg.maps(analytic(jacobian))
    expected = {"ventilation": 1 / np.linalg.det(EXHALING) - 1}
    expected |= {f"strain_{n}": s - 1 for n, s in enumerate(np.linalg.svdvals(jacobian), 1)}
    (row,) = found.table
    assert row["inhale"] == inhale
    assert row["moving_ml"] / row["fixed_ml"] == pytest.approx(np.linalg.det(jacobian), rel=1e-4)
    for name, value in expected.items():
        np.testing.assert_allclose(sitk.GetArrayFromImage(found[name]), value, atol=1e-4)
        assert row[name] == pytest.approx(value, abs=1e-4)


def test_density_ventilation_is_the_gain_in_air():
    # 0.2 ml of tissue holds 0.6 ml of air at exhale and 0.9 ml at inhale.
    exhale, inhale = (np.full(GRID.shape, -1000 * air / (air + 0.2)) for air in (0.6, 0.9))
    np.testing.assert_allclose(density_ventilation(inhale, exhale, EVERYWHERE), 0.5, atol=1e-3)


def test_parametric_response_thresholds():
    inhale, exhale = np.array([[-950, -950, -951, -951], [-856, -857, -857, -856]])
    assert parametric_response(inhale, exhale).tolist() == [1, 2, 3, 4]


def test_phantom_volumes_and_regions(phantom, result):
    (lungs,) = lipreg.maps(result).table
    true_ratio = phantom.moving_mask.array.sum() / phantom.fixed_mask.array.sum()
    assert lungs["moving_ml"] / lungs["fixed_ml"] == pytest.approx(true_ratio, rel=0.02)
    assert lungs["ventilation_density"] == pytest.approx(lungs["ventilation"], rel=0.4)
    assert sum(value for name, value in lungs.items() if "prm" in name) == pytest.approx(100)

    sides = result.fixed_mask.array * np.where(np.arange(result.fixed_grid.shape[2]) < 45, 3, 7)
    halves = lipreg.maps(result, labels=Volume(sides, result.fixed_grid)).table
    assert [row["region"] for row in halves] == [3, 7]
    assert sum(row["moving_ml"] for row in halves) == pytest.approx(lungs["moving_ml"])


def test_command(result, pair_folder, tmp_path):
    result.save(tmp_path / "transform.safetensors")
    images = [f"--{side}={pair_folder}/{side}.nii.gz" for side in ("fixed", "moving")]
    assert main(["maps", str(tmp_path), *images, "-o", str(tmp_path)]) == 0
    (row,) = read_table(tmp_path / "regions.csv")
    classes = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "prm.nii.gz"))
    assert float(row["prm_normal_percent"]) == pytest.approx(
        100 * np.mean(classes[classes > 0] == 1)
    )


def test_refusals(phantom):
    for cause, result, options in [
        ("folds", analytic(np.diag([-0.5, 1, 1])), {}),
        ("not on the grid", analytic(EXHALING), {"fixed": phantom.fixed}),
        ("both", analytic(EXHALING), {"fixed": EVERYWHERE}),
        ("empty", analytic(EXHALING), {"labels": Volume(~EVERYWHERE.array, GRID)}),
        ("whole numbers", analytic(EXHALING), {"labels": Volume(EVERYWHERE.array * 0.5, GRID)}),
    ]:
        with pytest.raises(lipreg.InputError, match=cause):
            lipreg.maps(result, **options)
