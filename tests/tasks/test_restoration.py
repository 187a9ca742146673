import numpy as np
import pytest
import SimpleITK as sitk
import torch
from PIL import Image
from scipy.interpolate import griddata
from skimage.transform import downscale_local_mean

from lipreg.budget import oracle_budget
from lipreg.errors import InputError
from lipreg.geometry import Volume
from lipreg.io.images import to_sitk
from lipreg.tasks import compare, inpaint, roughness, samples, upscale

TINY = {"width": 16, "steps": 5, "batch": 64}
SMALL = {"width": 48, "steps": 120, "batch": 256, "learning_rate": 0.01}


def psnr(image, truth):
    return compare(image, truth)["psnr"]


def test_inpainting_beats_linear_interpolation(picture, missing):
    known = np.argwhere(~missing), picture[~missing].astype(float), tuple(np.indices(missing.shape))
    linear = griddata(*known)
    linear = np.where(np.isnan(linear), griddata(*known, "nearest"), linear)
    assert psnr(inpaint(picture, missing, **TINY).array, picture) > psnr(linear, picture) + 1


def test_upscaling_beats_bicubic_and_keeps_the_block_means(picture):
    small = downscale_local_mean(picture, (4, 4, 1)).round().astype(np.uint8)
    bicubic = np.asarray(Image.fromarray(small).resize((80, 64), Image.Resampling.BICUBIC))
    result = upscale(small, 4, **TINY).array
    assert psnr(result, picture) > psnr(bicubic, picture) + 0.5
    assert np.abs(downscale_local_mean(result, (4, 4, 1)) - small).max() < 1


@pytest.mark.parametrize("network", ["ffn", "siren", "gaussian"])
def test_the_network_alone_learns_within_its_budget(picture, missing, network):
    result = inpaint(picture, missing, network=network, budget=600, refine=False, **SMALL)
    assert result.field.empirical_constant() <= result.field.bound <= result.budget == 600
    error = (result.array.astype(float) - picture)[missing].std()
    assert error < 0.6 * (picture - picture.mean((0, 1))).std()


def test_the_field_of_a_refined_picture_follows_it_within_its_budget(picture, missing):
    result = inpaint(picture, missing, budget=600, width=48, steps=40, batch=256)
    field = result.field(np.indices(missing.shape).transpose(1, 2, 0))
    assert (field - result.array).std() < 0.35 * (picture - picture.mean((0, 1))).std()
    assert result.field.bound <= 600


def test_a_tight_budget_flattens_the_upscaled_picture(picture):
    result = upscale(picture[::4, ::4], 2, budget=3.0, refine=False, **SMALL)
    values = result.field(np.indices((32, 40)).transpose(1, 2, 0) / 2 - 0.25)
    assert np.abs(values - result.array).max() <= 0.501
    assert 0.3 < oracle_budget(values, (0.5, 0.5)) <= 3


@pytest.mark.parametrize("budget", ["band-limit", "contrast", "oracle", "percentile"])
def test_what_the_mask_covers_is_never_used(picture, missing, budget):
    clean = picture.astype(np.float32)
    spoilt = np.where(missing[..., None], np.nan, clean)
    first, second = (inpaint(image, missing, budget=budget, **TINY) for image in (clean, spoilt))
    assert first.budget == second.budget
    assert np.array_equal(first.array, second.array)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [("oracle", 5), ("percentile", 5), ("contrast", 2 * 49), ("band-limit", np.pi * 49 * 2**0.5)],
)
def test_budgets_are_in_the_users_units(budget, expected):
    ramp = np.indices((8, 8)).T @ (3.0, 4.0)
    assert upscale(ramp, 2, budget=budget, **TINY).budget == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.float32, np.float64])
@pytest.mark.parametrize("refine", [True, False])
def test_known_pixels_and_type_are_kept(dtype, refine):
    rng = np.random.default_rng(1)
    image = (rng.random((9, 11)) * (255 if dtype is np.uint8 else 30_000)).astype(dtype)
    mask = rng.random(image.shape) < 0.5
    result = inpaint(image, mask, refine=refine, **TINY).array
    assert (result.dtype, result.shape) == (image.dtype, image.shape)
    assert np.array_equal(result[~mask], image[~mask])


def test_a_wide_hole_in_a_ramp_is_bridged():
    ramp = np.indices((60, 60)).T @ (1.0, 2.0)
    hole = np.pad(np.ones((30, 30)), 15)
    assert np.abs(inpaint(ramp, hole, **TINY).array - ramp).max() < 5


@pytest.mark.parametrize("shape", [(2, 2), (2, 9, 4), (7, 3, 1)])
def test_flat_and_tiny_pictures(shape):
    flat = np.full(shape, 7, np.uint8)
    mask = np.arange(shape[0] * shape[1]).reshape(shape[:2]) > 0
    assert np.array_equal(inpaint(flat, mask, **TINY).array, flat)
    assert (upscale(flat, 3, **TINY).array == 7).all()


def test_tiles_leave_no_seams(picture, missing, monkeypatch):
    def both():
        return inpaint(picture, missing, **TINY).array, upscale(picture[::4, ::4], 3, **TINY).array

    whole = both()
    monkeypatch.setitem(samples._TILES, 2, (45, 12))
    assert min(map(psnr, both(), whole)) > 45


def test_thick_slices_to_thin_keeps_the_geometry_and_beats_a_spline(ball):
    thick = sitk.BinShrink(sitk.Cast(to_sitk(ball), sitk.sitkFloat32), (1, 1, 4))
    result = upscale(thick, 4, **SMALL | {"steps": 60})
    assert result.grid.matches(ball.grid)
    spline = sitk.Resample(thick, to_sitk(ball), sitk.Transform(), sitk.sitkBSpline, -1000)
    assert psnr(result.image, ball) > psnr(spline, ball) + 2
    inside, outside = result.field([(30, -20, 100), (30, -20, 114)])[:, 0]
    assert inside > -300 > -700 > outside


def test_factors_follow_the_thickest_axis_or_xyz(ball):
    coronal = ball.crop((slice(6), slice(0, 12, 3), slice(5)))
    assert upscale(coronal, 2, **TINY).array.shape == (6, 8, 5)
    assert upscale(coronal, (3, 1, 2), **TINY).array.shape == (12, 4, 15)


def test_a_volume_takes_its_mask_in_any_axis_order(ball):
    mask = np.zeros(ball.grid.shape, np.uint8)
    mask[9] = 1
    flipped = Volume(mask, ball.grid).crop((slice(None, None, -1), slice(None), slice(None)))
    result = inpaint(Volume(ball.array * (1 - mask), ball.grid), flipped, **TINY)
    assert np.array_equal(result.array[mask == 0], ball.array[mask == 0])
    linear = ball.array[[8, 10]].mean(0)
    assert (result.array[9] - ball.array[9]).std() < (linear - ball.array[9]).std()
    with pytest.raises(InputError, match="another spacing, origin"):
        inpaint(ball, Volume(mask, ball.grid.subgrid((3, 0, 0), 1, mask.shape)))


def test_an_opaque_alpha_channel_marks_nothing(picture, missing):
    rgba = np.dstack([missing, missing, missing, np.ones_like(missing)]).astype(np.uint8) * 255
    assert np.array_equal(*(inpaint(picture, mask, **TINY).array for mask in (missing, rgba)))


def test_roughness_is_the_mean_change_along_random_directions():
    points, generator = torch.zeros(4000, 2), torch.Generator().manual_seed(0)
    value = roughness(lambda x: 3 * x[:, :1], points, step=0.1, generator=generator)
    assert float(value) == pytest.approx(0.3 * 2 / np.pi, rel=0.03)


def test_each_regulariser_smooths_what_it_probes(picture, missing):
    def measure(**options):
        network = inpaint(picture, missing, refine=False, **SMALL, **options).field.network
        generator = torch.Generator().manual_seed(0)
        points = torch.rand(2000, 2, generator=generator) * 1.6 - 0.8
        parts = network[:-1], network
        return [roughness(part, points, step=0.02, generator=generator).item() for part in parts]

    free = measure()
    features = measure(regulariser="features", weight=0.03)
    tv = measure(regulariser="tv", weight=0.1)
    assert features[0] < 0.7 * min(free[0], tv[0])
    assert tv[1] < 0.9 * free[1]


def test_repeatable_in_inference_mode_and_leaves_the_random_state(picture, missing):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    steps = []
    first = inpaint(picture, missing, regulariser="tv", watch=lambda n, _: steps.append(n), **TINY)
    with torch.inference_mode():
        second = inpaint(picture, missing, regulariser="tv", **TINY)
    assert np.array_equal(first.array, second.array)
    assert steps == [0, 1, 2, 3, 4]
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p, m: inpaint(p, m[1:]), "80×63 picture"),
        (lambda p, m: inpaint(p, m | True), "every pixel"),
        (lambda p, m: inpaint(p, m & False), "no pixel"),
        (lambda p, m: inpaint(p * np.nan, m), "NaN"),
        (lambda p, m: inpaint(p, m, network="wire"), "unknown network"),
        (lambda p, m: inpaint(p, m, budget=-1), "positive number"),
        (lambda p, m: inpaint(p, m, epochs=3), "unknown option"),
        (lambda p, m: inpaint(p, m, steps=0), "steps must"),
        (lambda p, m: inpaint(p, m, weight=0.1), "needs a regulariser"),
        (lambda p, m: upscale(p, 2.5), "whole number"),
        (lambda p, m: upscale(p, (2, 2, 2)), "1 or 2 factors"),
        (lambda p, m: upscale(np.zeros((9, 9, 9))), "needs its geometry"),
        (lambda p, m: upscale(np.zeros((2000, 2000), np.uint8), 16), "the limit is"),
    ],
)
def test_refusals(picture, missing, call, message):
    with pytest.raises(InputError, match=message):
        call(picture, missing)
