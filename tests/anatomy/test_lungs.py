import numpy as np
import pytest
from scipy import ndimage

from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.anatomy.reading import Reading
from lipreg.anatomy.view import padding
from lipreg.errors import InputError
from lipreg.geometry import Grid, Volume, bounding_box
from lipreg.io.images import ras_affine, to_sitk, write_volume
from lipreg.phantom import breathing_phantom
from lipreg.registration.lungs import find_body, find_lungs

PAIR = breathing_phantom(spacing=4)
CT, GRID, TRUTH = PAIR.fixed.array, PAIR.fixed.grid, PAIR.fixed_mask.array > 0
X, Y, Z = np.moveaxis(GRID.to_world(np.moveaxis(np.indices(GRID.shape), 0, -1)), -1, 0)
RADIUS = np.hypot(X, Y)
DEEP = ndimage.binary_erosion(TRUTH, iterations=2)


def on_grid(array):
    return Volume(array, GRID)


def lungs_of(array):
    return find_lungs(on_grid(array)).array


def ball(x, y, z, radius):
    return (X - x) ** 2 + (Y - y) ** 2 + (Z - z) ** 2 < radius**2


def noise(sigma):
    return np.random.default_rng(0).normal(0, sigma, GRID.shape)


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


@pytest.fixture(scope="module")
def clean():
    return lungs_of(CT)


@pytest.mark.parametrize("spacing", [(1.5, 1.5, 3), 4, (5, 5, 6)])
def test_boundary_follows_the_pleura(spacing):
    pair = breathing_phantom(spacing=spacing, seed=1)
    for image, mask in ((pair.fixed, pair.fixed_mask), (pair.moving, pair.moving_mask)):
        found, truth = find_lungs(image), mask.array > 0
        assert found.array.dtype == bool and found.grid is image.grid
        assert dice(found.array, truth) > 0.985
        assert found.array[ndimage.binary_erosion(truth)].mean() > 0.998
        assert ndimage.binary_dilation(truth)[found.array].mean() > 0.998


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_orientation_changes_nothing(order):
    fine = Volume(CT.repeat(3, 1)[:, 1:], GRID.subgrid((0, 0, 0), (1, 1 / 3, 1), (70, 185, 82)))
    grid = Grid(tuple(fine.grid.shape[a] for a in order), fine.grid.affine[:, [*order, 3]])
    turned = Volume(fine.array.transpose(order), grid).crop(np.s_[::-1, ::-1, :])
    np.testing.assert_array_equal(find_lungs(turned).oriented().array, find_lungs(fine).array)


@pytest.mark.parametrize("offset", [0, 1024])
@pytest.mark.parametrize("fill", [-2000, -2048, -3024])
def test_storage_and_padding_change_nothing(clean, offset, fill):
    outside = RADIUS > 165
    stored = on_grid(np.where(outside, fill, CT + offset).astype(np.int16))
    assert hounsfield_offset(stored) == offset
    np.testing.assert_array_equal(padding(stored, offset), outside)
    np.testing.assert_array_equal(find_lungs(stored).array, clean)


def test_unsigned_storage_and_outliers(clean):
    stored = (CT + 1024).clip(0).astype(np.uint16)
    stored[ball(0, 60, 0, 8)] = 30_000
    assert hounsfield_offset(on_grid(stored)) == 1024
    np.testing.assert_array_equal(lungs_of(stored), clean)


@pytest.mark.parametrize("offset", [0, 1024])
def test_blank_end_slices_are_padding(offset):
    blank = Z < -40
    stored = on_grid(np.where(blank, 0, CT + offset))
    np.testing.assert_array_equal(padding(stored, offset), blank)
    assert dice(find_lungs(stored).array, TRUTH & ~blank) > 0.98


@pytest.mark.parametrize("floor", [-1024, -1000, -944])
def test_clipped_air_is_not_padding(floor):
    head = np.where(ball(0, 0, 0, 90), 30, floor)
    assert padding(on_grid(CT.clip(floor)), 0) is None
    assert padding(on_grid(head), 0) is None


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("pad", [-1000, -1024])
def test_a_round_view_that_cuts_the_patient_is_padding(axis, pad):
    along, a, b = np.roll([Z, Y, X - 30], -axis, 0)
    depth = np.minimum(90 - np.hypot(a, b), 60 - np.abs(along))
    missing = padding(on_grid(np.where(depth > 0, CT, pad)), 0)
    assert missing[depth < 0].mean() > 0.999 and not missing[depth > 6].any()


def test_a_shaded_cone_beam_and_a_crop_without_gas_are_ct():
    shaded = np.where(RADIUS < 110, (CT + 1000) * (0.65 - Y / 500) - 1000 + noise(40), -1000)
    reading = Reading.of(on_grid(shaded))
    muscle = ndimage.binary_erosion(np.abs(CT - 20) < 70) & (RADIUS < 100)
    assert np.abs(shaded - CT)[muscle].mean() > 300
    assert reading.is_shaded and np.abs(reading.values.array - CT)[muscle].mean() < 90
    assert not Reading.of(PAIR.fixed).is_shaded
    assert hounsfield_offset(on_grid(np.where(CT < -150, -90 + noise(15), CT))) == 0


def test_trachea_is_dropped_even_when_open_to_the_room(clean):
    found = lungs_of(np.where((Z > 128) | ((Z > 115) & (RADIUS < 12)), -1000 + noise(15), CT))
    assert not found[(RADIUS < 10) & (Z > 50)].any()
    assert dice(found, clean) > 0.995


@pytest.mark.parametrize("contents", [-1000 + noise(15), -900 + noise(15), -600 + noise(120)])
def test_stomach_under_the_diaphragm_is_dropped(contents):
    stomach = ball(62, -10, -112, 34) & ~ndimage.binary_dilation(TRUTH, iterations=2)
    found = lungs_of(np.where(stomach, contents, CT))
    assert not found[stomach].any()
    assert dice(found, TRUTH) > 0.98


def test_foam_couch_is_dropped(clean):
    foam = (Y > 60) & (CT < -900) & ~ndimage.binary_dilation(find_body(PAIR.fixed).array)
    assert dice(lungs_of(np.where(foam, -880 + noise(15), CT)), clean) > 0.999


def test_tumour_is_filled():
    tumour = ball(-70, 10, 10, 22)
    assert lungs_of(np.where(tumour, 30, CT))[tumour].all()


DAMAGED = {
    "emphysema": np.where(DEEP, -1000 + 0.3 * (CT + 1000) + noise(10), CT),
    "dense exhale": np.where(TRUTH, CT * np.interp(Y, (-80, 80), (0.8, 0.4)), CT),
    "noise": CT + noise(80),
    "lung window": CT.clip(-944, -124),
}


@pytest.mark.parametrize("fault", DAMAGED)
def test_other_densities(fault):
    assert dice(lungs_of(DAMAGED[fault]), TRUTH) > 0.96


def test_one_lung():
    assert dice(lungs_of(np.where(TRUTH & (X > 0), 20, CT)), TRUTH & (X < 0)) > 0.97


@pytest.mark.parametrize("fill", [-2000, -1024, np.nan])
def test_lungs_cut_by_the_reconstruction_circle(fill):
    found = lungs_of(np.where(RADIUS > 105, fill, CT))
    assert not found[RADIUS > 105].any()
    assert dice(found, TRUTH & (RADIUS <= 105)) > 0.97


TIGHT = tuple(slice(part.start + 3, part.stop - 3) for part in bounding_box(PAIR.fixed_mask))


@pytest.mark.parametrize("box", [TIGHT, np.s_[30:36, :, :], np.s_[35:, :, :], np.s_[:, :, :30]])
def test_lungs_cut_by_the_border(box):
    assert dice(find_lungs(PAIR.fixed.crop(box)).array, TRUTH[box]) > 0.98


def head():
    image = np.select(
        [ball(0, 0, 0, 80), ball(0, 0, 0, 87), ball(0, 0, 0, 93)], [30, 1000, 0], -1000
    )
    return np.where(ball(-22, -50, -20, 19) | ball(22, -50, -20, 19), -980, image) + noise(15)


def abdomen():
    gas = ball(60, 0, 0, 45) | (np.hypot(X + 70, Y) < 25)
    return np.where(gas, -970, np.where(ndimage.binary_dilation(TRUTH), 30, CT)) + noise(15)


NOT_CT = {
    "constant": np.zeros(GRID.shape),
    "air": np.full(GRID.shape, -1000),
    "noise": noise(600),
    "clouds": ndimage.gaussian_filter(noise(5000), 2) - 100,
    "mri": np.abs(CT + 1000) * 0.3,
    "normalised": (CT + 1000) / 2000,
    "nan": np.full(GRID.shape, np.nan),
}


@pytest.mark.parametrize("kind", NOT_CT)
def test_other_images_are_not_ct(kind):
    assert hounsfield_offset(on_grid(NOT_CT[kind])) is None
    with pytest.raises(InputError, match=r"no lungs in the moving image: .* CT .*pass masks"):
        find_lungs(on_grid(NOT_CT[kind]), name="moving image")


@pytest.mark.parametrize("kind", ["constant", "air", "nan"])
def test_a_blank_image_has_no_body(kind):
    with pytest.raises(InputError, match="no body"):
        find_body(on_grid(NOT_CT[kind]))


def test_the_body_in_an_mr_scan_holds_its_dark_lungs():
    body = find_body(PAIR.fixed).array
    found = find_body(on_grid(np.abs(np.where(body, CT + 900, 0) * 0.3 + noise(5)))).array
    assert found[TRUTH].all() and dice(found, body) > 0.95


@pytest.mark.parametrize("make", [head, abdomen])
def test_ct_without_lungs_is_refused(make):
    assert hounsfield_offset(on_grid(make())) == 0
    with pytest.raises(InputError, match=r"texture of lung.*pass masks"):
        lungs_of(make())


def test_body_is_filled_and_leaves_the_couch():
    labels, count = ndimage.label(CT > -500)
    patient = labels == np.argmax(np.bincount(labels[labels > 0]))
    couch = (CT > -500) & ~patient & (Y > 90)
    body = find_body(PAIR.fixed).array
    assert count > 1 and couch.any() and not body[couch].any()
    assert dice(body, np.array([ndimage.binary_fill_holes(plane) for plane in patient])) > 0.995
    assert find_body(PAIR.fixed.crop(TIGHT)).array[TRUTH[TIGHT]].mean() > 0.999


@pytest.mark.parametrize("find", [find_lungs, find_body])
def test_masks_are_found_in_whatever_register_takes(find, tmp_path):
    write_volume(path := tmp_path / "ct.nrrd", PAIR.fixed)
    for image in (path, str(path), to_sitk(PAIR.fixed), (CT.T, ras_affine(GRID))):
        assert np.array_equal(find(image).array, find(PAIR.fixed).array)
