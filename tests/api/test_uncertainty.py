"""The map of the error to expect, and every door by which it leaves."""

import csv
import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.stats import mannwhitneyu

import lipreg
from benchmarks.faults import coordinates, flooded
from lipreg.cli import main
from lipreg.geometry import Volume
from lipreg.io.images import write_volume
from lipreg.io.points import read_points
from tests.clinic import errors
from tests.io.test_saved_transform import VERSION_1


@pytest.fixture(scope="module")
def sick(phantom):
    moving = flooded(phantom.moving, phantom.moving_mask, lambda x, y, z: (x < 0) & (z < 30))
    return lipreg.register(phantom.fixed, moving, quality="fast", region="lungs")


def test_it_tells_large_errors_from_small_ones_and_has_their_size(phantom, sick):
    moving = np.random.default_rng(0).uniform(-130, 130, (20_000, 3))
    fixed = phantom.to_fixed(moving)
    inside = (phantom.thorax.skin(*fixed.T) < 0) & (np.abs(fixed[:, 2]) < 130)
    true, expected = errors(sick, fixed[inside], moving[inside]), sick.uncertainty_at(fixed[inside])
    far, near = expected[true > 3], expected[true < 1.5]
    assert min(len(far), len(near)) > 1000
    assert mannwhitneyu(far, near).statistic / (len(far) * len(near)) > 0.85
    assert 0.5 < expected.mean() / true.mean() < 2


def test_the_image_is_the_one_that_points_get_and_survives_saving(phantom, sick, tmp_path):
    sick.save(tmp_path / "t.safetensors")
    image = lipreg.load(tmp_path / "t.safetensors").uncertainty()
    assert np.array_equal(*map(sitk.GetArrayFromImage, (image, sick.uncertainty())))
    voxels = np.random.default_rng(0).integers(image.GetSize(), size=(200, 3)).tolist()
    points = [image.TransformIndexToPhysicalPoint(voxel) for voxel in voxels]
    np.testing.assert_allclose([image[v] for v in voxels], sick.uncertainty_at(points), atol=0.02)
    assert image.GetSize() == phantom.fixed.grid.shape[::-1]


def test_carried_points_get_it_in_both_directions(phantom, result, tmp_path):
    expected = result.uncertainty_at(phantom.fixed_points)
    there, mm = lipreg.apply(
        result, phantom.fixed_points, tmp_path / "p.csv", to="moving", return_uncertainty=True
    )
    np.testing.assert_array_equal(mm, expected)
    with open(tmp_path / "p.csv", encoding="utf-8-sig") as file:
        column = [float(row["uncertainty_mm"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(column, expected, atol=0.006)
    np.testing.assert_allclose(
        read_points(tmp_path / "p.csv", result.moving_grid), there, atol=1e-5
    )

    _, back = lipreg.apply(
        result, tmp_path / "p.csv", tmp_path / "p.mrk.json", to="fixed", return_uncertainty=True
    )
    np.testing.assert_allclose(back, expected, atol=1e-3)
    (markup,) = json.loads((tmp_path / "p.mrk.json").read_text())["markups"]
    assert markup["controlPoints"][0]["description"] == f"uncertainty {back[0].round(2)} mm"


def test_each_carried_contour_gets_it(phantom, sick, tmp_path, capsys):
    x, y, z = coordinates(phantom.fixed)
    balls = [(x - side) ** 2 + y**2 + (z + 20) ** 2 < 15**2 for side in (-70, 85)]
    labels = Volume((3 * balls[0] + 7 * balls[1]).astype("u1"), phantom.fixed.grid)
    _, figures = lipreg.apply(sick, labels, to="moving", return_uncertainty=True)
    dense = sitk.GetArrayFromImage(sick.uncertainty())
    assert figures[3]["mean"] == pytest.approx(dense[balls[0]].mean(), abs=0.02)
    assert figures[3]["p95"] >= figures[3]["mean"] > 3 > figures[7]["p95"]

    sick.save(saved := tmp_path / "t.safetensors")
    write_volume(source := tmp_path / "labels.nii", labels)
    assert (
        main(list(map(str, ["apply", saved, source, "--to=moving", "-o", tmp_path / "o.nii"]))) == 0
    )
    assert f"label 3      uncertain by {figures[3]['mean']:.1f} mm" in capsys.readouterr().out
    with pytest.raises(lipreg.InputError, match="not a label map"):
        lipreg.apply(sick, phantom.moving, return_uncertainty=True)


def test_an_older_transform_has_none_and_carries_as_before(tmp_path):
    old = lipreg.load(VERSION_1.with_name("transform-v2.safetensors"))
    lipreg.apply(old, [[2, 2, 2]], tmp_path / "p.csv", to="moving")
    assert (tmp_path / "p.csv").read_text("utf-8-sig").split() == ["x,y,z", "2.2,2.0,3.0"]
    with pytest.raises(lipreg.InputError, match="without its uncertainty"):
        old.uncertainty()
