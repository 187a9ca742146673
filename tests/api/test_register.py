"""`lipreg.register` on the phantom, with the inputs that users of other tools trip over."""

import json
import random

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation

import lipreg
from lipreg import cores
from lipreg.fields.sampling import values_at
from lipreg.geometry import Grid, Volume
from lipreg.io.fields import read_field
from lipreg.io.images import to_sitk
from lipreg.phantom import breathing_phantom
from lipreg.registration.default import stages
from lipreg.registration.default.stages import fit_stages
from lipreg.registration.methods import METHODS
from lipreg.registration.problem import Fit
from tests.analytic import strain_and_least_det, tissue_strain, voxel_centres

GOOD_MM = 1.0  # a quarter of a voxel, from 10 mm of motion


def fast(fixed, moving, **options):
    return lipreg.register(fixed, moving, quality="fast", **options)


def errors(result, fixed_points, moving_points):
    return np.linalg.norm(result.to_moving(fixed_points) - moving_points, axis=1)


def assert_same(other, result, phantom, mm=1e-3):
    points = phantom.fixed_points
    np.testing.assert_allclose(other.to_moving(points), result.to_moving(points), atol=mm)


def moved(volume, matrix):
    return Volume(volume.array, Grid(volume.grid.shape, matrix @ volume.grid.affine))


def test_the_summary_is_true(phantom, result):
    summary = json.loads(json.dumps(result.summary, allow_nan=False))
    strain, least_det = (
        tissue_strain(result),
        strain_and_least_det(read_field(result.displacement_field()))[1],
    )
    assert {type(value) for value in result.summary.values()} <= {str, bool, int, float, list, dict}
    det = sitk.GetArrayFromImage(result.jacobian_determinant())
    assert summary["status"] == "ok"
    assert summary["tre"] == pytest.approx(
        errors(result, phantom.fixed_points, phantom.moving_points).mean()
    )
    assert summary["tre"] < GOOD_MM < 9 < summary["tre_before"]
    assert strain <= summary["proven_bound"] <= 2
    assert summary["max_strain"] == pytest.approx(strain, rel=0.1)
    assert (summary["det_j_min"], summary["det_j_max"]) == pytest.approx((det.min(), det.max()))
    assert summary["fold_free"] and summary["folding_ratio"] == 0 < least_det
    assert 0 < max(summary["network_bounds"]) < 1
    assert summary["similarity_before"] < 0.3 < 0.8 < summary["similarity_after"]


def test_same_run_same_result_with_no_landmarks_and_random_state_untouched(phantom, result):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    with torch.inference_mode(), torch.autocast("cpu"):
        again = fast(phantom.fixed, phantom.moving)
    assert states() == before
    assert_same(again, result, phantom, mm=0)


def test_the_other_network(phantom):
    other = lipreg.register(phantom.fixed, phantom.moving, network="siren", quality="fast")
    assert errors(other, phantom.fixed_points, phantom.moving_points).mean() < GOOD_MM


def test_the_best_is_the_mean_of_fits_that_differ(phantom, monkeypatch):
    fits, fit_once = [], stages._fit_once

    def quickly(problem, _, *options):
        fits.append(fit_once(problem, "fast", *options))
        return fits[-1]

    monkeypatch.setattr(stages, "_fit_once", quickly)
    monkeypatch.setattr(stages, "BEST_FITS", 2)
    best = lipreg.register(phantom.fixed, phantom.moving, quality="best")
    points = phantom.fixed_points[values_at(fits[0].wall.depth, phantom.fixed_points)[:, 0] > 8]
    first, second = (values_at(fit.lattice, points) for fit in fits)
    apart = np.abs(best.to_moving(points) - points - (first + second) / 2).mean(1)
    assert np.median(apart) < 0.2 * np.median(np.abs(first - second).mean(1) / 2)
    assert errors(best, phantom.fixed_points, phantom.moving_points).mean() < GOOD_MM


def test_the_cores_do_not_change_the_field(phantom, result, monkeypatch):
    before = torch.get_num_threads()
    monkeypatch.setattr(cores, "_allowed_cores", lambda: 3)
    torch.set_num_threads(3 if before == 1 else 1)
    try:
        again = lipreg.register(phantom.fixed, phantom.moving, quality="fast")
    finally:
        torch.set_num_threads(before)
    assert np.array_equal(again.deformation.lattice.array, result.deformation.lattice.array)


def test_the_inverse_needs_no_second_fit(phantom, result):
    points = np.random.default_rng(0).uniform(-400, 400, (5000, 3))
    np.testing.assert_allclose(result.to_fixed(result.to_moving(points)), points, atol=0.01)
    assert (
        np.linalg.norm(result.to_fixed(phantom.moving_points) - phantom.fixed_points, axis=1).mean()
        < GOOD_MM
    )
    assert result.to_fixed(np.empty((0, 3))).shape == (0, 3)


def test_flipped_and_permuted_files_get_the_same_answer(phantom, result, pair_folder):
    fixed = sitk.DICOMOrient(to_sitk(phantom.fixed), "IRP")
    moving = nibabel.as_closest_canonical(nibabel.load(pair_folder / "moving.nii.gz"))
    other = fast(fixed, moving)
    assert_same(other, result, phantom, mm=0.05)
    field = other.displacement_field()
    assert (field.GetSize(), field.GetDirection()) == (fixed.GetSize(), fixed.GetDirection())
    np.testing.assert_allclose(
        sitk.GetArrayFromImage(sitk.DICOMOrient(other.jacobian_determinant(), "LPS")),
        sitk.GetArrayFromImage(result.jacobian_determinant()),
        atol=0.01,
    )


def test_oblique_distant_and_different_grids_agree_with_simpleitk(phantom):
    turn, away = np.eye(4), np.eye(4)
    turn[:3, :3] = away[:3, :3] = Rotation.from_euler(
        "xyz", (15, -20, 25), degrees=True
    ).as_matrix()
    away[:3, 3] = (700, -300, -1500)
    fixed = moved(phantom.fixed, turn)
    moving = moved(breathing_phantom(spacing=(3.5, 3.5, 5)).moving, away)
    other = fast(fixed, moving)
    truth = phantom.moving_points @ away[:3, :3].T + away[:3, 3]
    assert errors(other, phantom.fixed_points @ turn[:3, :3].T, truth).mean() < GOOD_MM

    transform = sitk.DisplacementFieldTransform(
        sitk.Cast(other.displacement_field(), sitk.sitkVectorFloat64)
    )
    expected = sitk.Resample(
        to_sitk(moving), to_sitk(fixed), transform, sitk.sitkLinear, -1000, sitk.sitkFloat32
    )
    difference = np.abs(sitk.GetArrayFromImage(other.warp(moving) - expected))
    assert np.percentile(difference, 99.99) < 0.5


@pytest.mark.parametrize(
    ("fixed_rows", "moving_rows"), [((0, 1), (0.45, 1)), ((0, 0.6), (0, 1)), ((0.3, 1), (0, 0.7))]
)
def test_what_is_out_of_view_pulls_on_nothing(phantom, fixed_rows, moving_rows):
    def cut(volume, rows):
        start, stop = (round(part * volume.grid.shape[0]) for part in rows)
        return volume.crop((slice(start, stop), slice(None), slice(None)))

    fixed, moving = cut(phantom.fixed, fixed_rows), cut(phantom.moving, moving_rows)
    seen = fixed.grid.contains(phantom.fixed_points) & moving.grid.contains(phantom.moving_points)
    assert (
        errors(fast(fixed, moving), phantom.fixed_points[seen], phantom.moving_points[seen]).mean()
        < GOOD_MM
    )


def test_padding_through_the_lungs_pulls_on_nothing(phantom):
    edge = np.percentile(phantom.moving_points[:, 0], 80)
    padded = np.where(
        voxel_centres(phantom.moving.grid)[..., 0] > edge, -2000, phantom.moving.array
    )
    seen = phantom.moving_points[:, 0] < edge - 4
    other = fast(phantom.fixed, Volume(padded, phantom.moving.grid))
    assert errors(other, phantom.fixed_points[seen], phantom.moving_points[seen]).mean() < GOOD_MM


def test_unsigned_storage_and_padding_give_the_clean_result(phantom, result):
    def stored(volume, offset, padding):
        array = volume.array + offset
        for corner in (np.s_[:, :4, :4], np.s_[:, :4, -4:]):
            array[corner] = padding
        return Volume(array, volume.grid)

    other = fast(stored(phantom.fixed, 1024, -2000), stored(phantom.moving, 0, -3024))
    assert_same(other, result, phantom, mm=0.1)


def test_any_nonzero_mask_on_any_grid(phantom, result):
    nudge = np.eye(4)
    nudge[:3, 3] = 1e-5
    values = np.random.default_rng(0).choice([1, 2, 3, 255], result.fixed_grid.shape)
    labelled = moved(
        Volume((result.fixed_mask.array * values).astype("u1"), result.fixed_grid), nudge
    )
    finer = sitk.Expand(
        to_sitk(Volume(result.moving_mask.array.astype("u1"), result.moving_grid)),
        (3, 1, 3),
        sitk.sitkNearestNeighbor,
    )
    other = fast(phantom.fixed, phantom.moving, fixed_mask=labelled, moving_mask=finer)
    assert_same(other, result, phantom)


def test_with_masks_any_intensities_will_do(phantom):
    fixed, moving = (Volume(3 - v.array * 1e-4, v.grid) for v in (phantom.fixed, phantom.moving))
    other = fast(fixed, moving, fixed_mask=phantom.fixed_mask, moving_mask=phantom.moving_mask)
    assert errors(other, phantom.fixed_points, phantom.moving_points).mean() < GOOD_MM


def test_labels_keep_their_values_and_only_ct_is_padded_with_air(phantom, result):
    half = (slice(0, phantom.moving.grid.shape[0] // 2), slice(None), slice(None))
    mask, ct = phantom.moving_mask.crop(half), phantom.moving.crop(half)
    labels = sitk.GetArrayFromImage(
        result.warp(Volume(mask.array * np.int64(2**40 + 1), mask.grid), labels=True)
    )
    assert labels.dtype == np.int64
    assert set(np.unique(labels)) == {0, 2**40 + 1}
    dose = Volume((ct.array + 1100) / 37, ct.grid)
    assert (sitk.GetArrayFromImage(result.warp(ct))[-1] == -1000).all()
    assert (sitk.GetArrayFromImage(result.warp(dose))[-1] == 0).all()


def assert_held(held, budget):
    strain, least_det = strain_and_least_det(read_field(held.displacement_field()))
    strain = tissue_strain(held) if held.body else strain
    assert held.summary["budget_limited"]
    assert strain <= held.summary["proven_bound"] <= budget
    assert held.summary["max_strain"] > 0.9 * budget
    assert least_det > 0


@pytest.mark.parametrize(("region", "limit_mm"), [("auto", 0.9), ("lungs", 0.5)])
def test_a_tight_budget_is_held_and_still_aligns(phantom, region, limit_mm):
    """The true strain reaches 0.2 in the lungs, and more in the belly."""
    held = fast(phantom.fixed, phantom.moving, budget=0.15, region=region)
    assert_held(held, 0.15)
    assert errors(held, phantom.fixed_points, phantom.moving_points).mean() < limit_mm


def test_a_budget_too_tight_to_align_is_held_and_fails(phantom):
    with pytest.raises(lipreg.RegistrationError, match=r"budget of 0\.01 is too tight") as caught:
        fast(phantom.fixed, phantom.moving, budget=0.01, region="lungs")
    assert_held(caught.value.result, 0.01)


def test_a_default_fit_that_is_not_proven_fold_free_fails(phantom, result, monkeypatch):
    lattice = Volume(result.deformation.lattice.array.copy(), result.deformation.lattice.grid)
    lattice.array[0, 0, 0] = np.nan
    monkeypatch.setitem(METHODS, "lipreg", lambda problem: Fit(lattice, [], []))
    with pytest.raises(lipreg.RegistrationError, match="proven free of folds") as caught:
        lipreg.register(phantom.fixed, phantom.moving, region="lungs")
    assert not caught.value.result.summary["fold_free"]


@pytest.mark.parametrize("region", ["lungs", "auto"])
def test_another_patient_is_a_failure(phantom, region):
    with pytest.raises(lipreg.RegistrationError, match="same patient") as caught:
        fast(phantom.fixed, breathing_phantom(spacing=4.0, seed=1).moving, region=region)
    assert caught.value.result.summary["status"] == "failed"
    assert caught.value.result.summary["fold_free"]


def test_a_body_fit_that_diverges_fails_as_cleanly(phantom, monkeypatch):
    def diverged(problem):
        fit = fit_stages(problem, quality="fast")
        fit.lattice.array[20, 20, 20] = np.nan
        return fit

    monkeypatch.setitem(METHODS, "lipreg", diverged)
    with pytest.raises(lipreg.RegistrationError, match="proven free of folds"):
        lipreg.register(phantom.fixed, phantom.moving)


def test_bad_input_names_its_cause(phantom):
    grid, far = phantom.fixed.grid, np.eye(4)
    far[:3, 3] = 5000
    huge = np.diag([10, 10, 10, 1])
    blank = Volume(np.zeros(grid.shape, "i2"), grid)
    thin = (slice(30, 32), slice(None), slice(None))
    for cause, options in {
        "fixed mask is empty": {"fixed_mask": blank},
        "fixed mask lies outside": {"fixed_mask": moved(phantom.fixed_mask, far)},
        "fixed image is constant, so": {"fixed": blank},
        "no lungs": {"fixed": Volume(phantom.fixed.array.clip(-100), grid), "region": "lungs"},
        "CT against MR or PET is unsupported": {
            "moving": Volume(np.abs(phantom.moving.array // 4), grid)
        },
        "constant": {"fixed": blank, "fixed_mask": phantom.fixed_mask},
        "2 voxels thick": {"fixed": phantom.fixed.crop(thin), "fixed_mask": phantom.fixed_mask},
        "spacing in mm": {
            "fixed": moved(phantom.fixed, huge),
            "fixed_mask": moved(phantom.fixed_mask, huge),
        },
        "50 are needed": {
            "fixed_mask": Volume(np.ones((3, 3, 3), "u1"), grid.crop((slice(30, 33),) * 3))
        },
        "budget": {"budget": float("nan")},
        "seed": {"seed": 1.5},
        "method 'demons'": {"method": "demons"},
        "quality 'perfect'": {"quality": "perfect"},
        "no option penalty": {"penalty": "bending"},
        "sliding must be of type bool": {"sliding": "no"},
        "no device": {"device": "cuda:99"},
        "together": {"fixed_points": phantom.fixed_points},
    }.items():
        with pytest.raises(lipreg.InputError, match=cause):
            lipreg.register(**{"fixed": phantom.fixed, "moving": phantom.moving} | options)
