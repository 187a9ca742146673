import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from lipreg.geometry import Volume
from lipreg.io.fields import read_field, write_field
from lipreg.io.images import read_volume, to_sitk


def random_field(image):
    grid = read_volume(image).grid
    return Volume(np.random.default_rng(1).standard_normal((*grid.shape, 3), np.float32), grid)


@pytest.mark.parametrize("convention", ["itk", "slicer"])
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_itk_moves_points_by_the_written_vectors(any_image, suffix, convention, tmp_path):
    field, path = random_field(any_image), tmp_path / f"u{suffix}"
    write_field(path, field, convention=convention)
    transform = sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
    point = field.grid.to_world([3, 5, 8])
    moved = transform.TransformPoint(point.tolist())
    np.testing.assert_allclose(moved, point + field.array[3, 5, 8], atol=1e-3)
    for source in [path, sitk.ReadImage(path)] + ([nib.load(path)] if "nii" in suffix else []):
        again = read_field(source)
        np.testing.assert_array_equal(again.array, field.array, strict=True)
        assert again.grid.matches(field.grid)


@pytest.mark.parametrize(
    ("convention", "intent", "signs"), [("itk", 1007, [1, 1, 1]), ("slicer", 1006, [-1, -1, 1])]
)
def test_nifti_layout(image, convention, intent, signs, tmp_path):
    field = random_field(image)
    write_field(tmp_path / "u.nii", field, convention=convention)
    written = nib.load(tmp_path / "u.nii")
    assert (written.shape, written.header["intent_code"]) == ((14, 12, 10, 1, 3), intent)
    np.testing.assert_array_equal(written.dataobj[8, 5, 3, 0], field.array[3, 5, 8] * signs)


def test_reads_itks_doubles(image, tmp_path):
    field = random_field(image)
    sitk.WriteImage(sitk.Cast(to_sitk(field), sitk.sitkVectorFloat64), tmp_path / "u.nii.gz")
    np.testing.assert_array_equal(read_field(tmp_path / "u.nii.gz").array, field.array, strict=True)


@pytest.mark.parametrize(
    ("tail", "intent", "name"),
    [((3,), 0, ""), ((1, 3), 0, ""), ((3,), 2006, ""), ((1, 3), 1007, "NREG_TRANS")],
)
def test_vectors_of_unknown_meaning(tail, intent, name, refusal):
    image = nib.Nifti1Image(np.zeros((4, 5, 6, *tail), np.float32), np.eye(4))
    image.header["intent_code"], image.header["intent_name"] = intent, name
    assert "intent 1007" in refusal(read_field, image)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"left-posterior-superior", b"right-anterior-superior"),
        (b"kinds", b"measurement frame: (-1,0,0) (0,-1,0) (0,0,1)\nkinds"),
    ],
)
def test_nrrd_vectors_in_another_frame(image, old, new, tmp_path, refusal):
    path = tmp_path / "u.nrrd"
    write_field(path, random_field(image))
    path.write_bytes(path.read_bytes().replace(old, new))
    assert "does not say" in refusal(read_field, path)


def test_what_is_no_field(image, tmp_path, refusal):
    field = random_field(image)
    assert "three components" in refusal(read_field, image)
    assert "no field" in refusal(write_field, tmp_path / "u.nii", read_volume(image))
    assert "convention" in refusal(write_field, tmp_path / "u.nii", field, convention="fsl")
    field.array[1, 2, 3, 0] = np.nan
    assert "NaN" in refusal(read_field, field)
