"""The default on the phantom, whose organs slide along its ribs by a known motion."""

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

import lipreg
from lipreg.cli import main
from lipreg.geometry import Grid, Volume
from lipreg.io.fields import read_field
from lipreg.io.images import to_sitk
from lipreg.phantom import breathing_phantom
from lipreg.registration.lungs import find_body
from tests.analytic import forward_gradients, strain_and_least_det, tissue_strain, voxel_centres

EVERY_POINT = np.random.default_rng(0).uniform(-150, 150, (60_000, 3))


@pytest.fixture(scope="module")
def pair():
    return breathing_phantom(spacing=(2.0, 2.0, 3.0))


@pytest.fixture(scope="module")
def body(pair):
    return lipreg.register(pair.fixed, pair.moving)


def error(result, fixed, moving):
    return np.linalg.norm(result.deformation.forward(fixed) - moving, axis=1).mean()


def test_lungs_bones_liver_and_skin_are_all_right(pair, body):
    assert error(body, pair.fixed_points, pair.moving_points) < 0.35
    assert error(body, *pair.bone_points) < 0.8
    fixed = pair.to_fixed(EVERY_POINT)
    in_view = np.abs(fixed[:, 2]) < 125
    for distances, limit in [
        (np.abs(pair.thorax.liver(*fixed.T)) - 4, 1.3),
        (np.abs(pair.thorax.heart(*fixed.T)) - 4, 1.3),
        (np.abs(pair.thorax.skin(*fixed.T) + 3) - 2, 1.5),
    ]:
        chosen = in_view & (distances < 0)
        assert error(body, fixed[chosen], EVERY_POINT[chosen]) < limit
    assert body.summary["fitted"] == "body"
    assert body.summary["residual_hu_after"] < 0.25 * body.summary["residual_hu_before"]


def test_the_couch_is_not_dragged_by_the_lungs(pair, body):
    centres = voxel_centres(pair.fixed.grid)
    couch = centres[
        (pair.fixed.array > -300) & (pair.thorax.skin(*np.moveaxis(centres, -1, 0)) > 5)
    ]
    assert len(couch) > 1000
    # It follows the nearest skin, and the lungs move by 10 mm towards the head.
    assert np.abs(body.to_moving(couch) - couch)[:, 2].mean() < 1.5
    assert error(body, couch, couch) < 3.5


def test_only_a_thin_layer_along_the_wall_is_beyond_the_budget(pair, body):
    field, summary = read_field(body.displacement_field()), body.summary
    steepest, least_det = strain_and_least_det(field)
    assert least_det > 0 and summary["fold_free"]
    assert tissue_strain(body) <= summary["proven_bound"] < 1 < 2 < steepest
    layer = sitk.GetArrayFromImage(body.slip_layer()) > 0
    inside = pair.to_fixed(voxel_centres(field.grid)[layer])
    assert np.median(np.abs(pair.thorax.organs(*inside.T))) < 5
    # The wall's area is about 1,500 cm², so this is less than a centimetre.
    assert 500 < summary["slip_layer_ml"] < 1500
    assert 18 < summary["max_slip_mm"] < 32

    figures = lipreg.evaluate(body)
    assert figures["max_strain"] == pytest.approx(summary["max_strain"])
    assert figures["max_gradient"] >= steepest - 1e-3


def test_the_inverse_holds_in_the_slip_layer_and_its_export_does_not_fold(pair, body, tmp_path):
    cells, rng = body.slip_cells, np.random.default_rng(0)
    chosen = rng.choice(np.argwhere(cells.array), 50_000)
    points = cells.grid.to_world(chosen + rng.uniform(-0.5, 0.5, chosen.shape))
    np.testing.assert_allclose(body.to_fixed(body.to_moving(points)), points, atol=0.01)

    lipreg.export(body, tmp_path / "back.nii", inverse=True)
    back = read_field(tmp_path / "back.nii")
    assert np.linalg.det(np.eye(3) + forward_gradients(back)).min() > 0
    voxels = np.argwhere(pair.moving_mask.array)[::20]
    starts = back.grid.to_world(voxels)
    apart = starts + back.array[tuple(voxels.T)] - body.to_fixed(starts)
    assert np.percentile(np.linalg.norm(apart, axis=1), 99.9) < 0.05


def test_maps_do_not_count_slip_as_strain(pair, body):
    found = lipreg.maps(body)
    # The phantom's lungs stretch by under 0.2 and gain under 0.8, and its slip is a shear of 5.
    assert found.volumes["strain_1"].array.max() < 0.4
    assert found.volumes["ventilation"].array.max() < 1.5
    true_ratio = pair.moving_mask.array.sum() / pair.fixed_mask.array.sum()
    assert found.table[0]["moving_ml"] / found.table[0]["fixed_ml"] == pytest.approx(
        true_ratio, abs=0.02
    )


def test_a_saved_body_is_whole_and_brief(body, tmp_path):
    body.save(tmp_path / "t.safetensors")
    loaded = lipreg.load(tmp_path / "t.safetensors")
    assert np.array_equal(loaded.deformation.lattice.array, body.deformation.lattice.array)
    assert np.array_equal(loaded.slip_cells.array, body.slip_cells.array)
    assert np.array_equal(loaded.body.array, body.body.array)
    assert lipreg.evaluate(loaded) == lipreg.evaluate(body)
    assert (tmp_path / "t.safetensors").stat().st_size < 0.6 * body.deformation.lattice.array.nbytes


def test_where_nothing_slides_there_is_no_seam():
    stuck = breathing_phantom(spacing=3.0, sliding=False)
    result = lipreg.register(stuck.fixed, stuck.moving)
    assert error(result, *stuck.bone_points) < 1.0
    # The sliding phantom has over 1,000 ml and 20 mm.
    assert result.summary["slip_layer_ml"] < 280 and result.summary["max_slip_mm"] < 7
    level = read_field(result.displacement_field()).crop(np.s_[25:80, :, :])
    assert strain_and_least_det(level)[0] < 1  # and a gradient of 5


def test_without_sliding_the_budget_holds_everywhere(pair_folder, phantom, tmp_path):
    images = [str(pair_folder / f"{side}.nii.gz") for side in ("fixed", "moving")]
    assert (
        main(["register", *images, "--no-sliding", "--budget", "1", "-q", "-o", str(tmp_path)]) == 0
    )
    smooth = lipreg.load(tmp_path)
    assert smooth.summary["slip_layer_ml"] == 0 == sitk.GetArrayFromImage(smooth.slip_layer()).max()
    assert tissue_strain(smooth) <= smooth.summary["proven_bound"] <= 1
    assert error(smooth, phantom.fixed_points, phantom.moving_points) < 0.6


def test_the_patients_turn_is_no_strain(phantom):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("z", 10, degrees=True).as_matrix()
    still = breathing_phantom(spacing=4.0, motion=0).moving
    turned = Volume(still.array, Grid(still.grid.shape, turn @ still.grid.affine))
    # The turn alone would be a strain of 0.17.
    result = lipreg.register(phantom.fixed, turned, budget=0.08)
    assert result.summary["turn_degrees"] == pytest.approx(10, abs=0.5)
    assert tissue_strain(result) <= result.summary["proven_bound"] <= 0.08
    assert error(result, phantom.fixed_points, phantom.fixed_points @ turn[:3, :3].T) < 0.4


def test_what_masks_mean(phantom, result):
    def fitted(images=(phantom.fixed, phantom.moving), **options):
        return lipreg.register(*images, quality="fast", **options)

    lungs = {"fixed_mask": phantom.fixed_mask, "moving_mask": phantom.moving_mask}
    given = fitted(**lungs)
    assert given.summary["fitted"] == "body"
    assert error(given, *phantom.bone_points) < 1.5
    assert np.array_equal(given.fixed_mask.array, phantom.fixed_mask.array)

    assert fitted(**lungs, region="body").summary["fitted"] == "masks"
    assert np.array_equal(
        fitted(region="body").deformation.lattice.array, result.deformation.lattice.array
    )
    scaled = [Volume(image.array * 1e-3, image.grid) for image in (phantom.fixed, phantom.moving)]
    assert fitted(scaled, **lungs).summary["fitted"] == "masks"
    # A mask that is mostly solid cannot be the lungs.
    solid = {f"{side}_mask": find_body(getattr(phantom, side)) for side in ("fixed", "moving")}
    assert fitted(**solid).summary["fitted"] == "masks"


def test_a_scan_that_is_clipped_below_bone_still_slides(phantom):
    fixed, moving = (Volume(v.array.clip(max=100), v.grid) for v in (phantom.fixed, phantom.moving))
    result = lipreg.register(fixed, moving, quality="fast")
    assert error(result, phantom.fixed_points, phantom.moving_points) < 0.6
    assert result.summary["slip_layer_ml"] > 0


def test_a_thin_slab_does_not_settle_on_the_wrong_rib(pair):
    fixed, moving = pair.fixed.crop(np.s_[30:40, :, :]), pair.moving.crop(np.s_[27:47, :, :])
    start, truth = pair.bone_points
    seen = fixed.grid.contains(start)
    assert error(lipreg.register(fixed, moving), start[seen], truth[seen]) < 1.5


def test_a_smooth_field_keeps_the_lungs_right_in_the_deepest_breath():
    deep = breathing_phantom(spacing=3.0, motion=3)
    smooth = lipreg.register(deep.fixed, deep.moving, sliding=False)
    assert error(smooth, deep.fixed_points, deep.moving_points) < 0.5
    assert tissue_strain(smooth) <= 2 and smooth.summary["fold_free"]


def test_a_flipped_and_permuted_file_keeps_its_layer_through_saving(pair, body, tmp_path):
    lipreg.register(sitk.DICOMOrient(to_sitk(pair.fixed), "IRP"), pair.moving).save(tmp_path / "t")
    other = lipreg.load(tmp_path / "t")
    assert error(other, pair.fixed_points, body.to_moving(pair.fixed_points)) < 0.02
    assert lipreg.evaluate(other)["max_strain"] == pytest.approx(other.summary["max_strain"])
    layers = (sitk.DICOMOrient(r.slip_layer(), "LPS") for r in (other, body))
    first, second = map(sitk.GetArrayFromImage, layers)
    assert (first != second).sum() < 0.02 * second.sum()
