import gc
import gzip
import subprocess
import sys
import tracemalloc
import zlib

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from lipreg.geometry import Grid, Volume
from lipreg.io.images import (
    ras_affine,
    read_phases,
    read_volume,
    source_files,
    to_sitk,
    write_volume,
)
from lipreg.io.streams import Stream

SUFFIXES = [".nii", ".nii.gz", ".nrrd", ".mha", ".mhd"]
RAMP = np.arange(120, dtype=np.int16).reshape(4, 5, 6)
SHEARED = np.array([[1, 0, 0, 0], [0, 1, 0.3, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def save(image, path):
    image.to_filename(path)
    return path


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".nhdr"])
def test_reads_what_itk_wrote(any_image, suffix, tmp_path, assert_same):
    sitk.WriteImage(any_image, tmp_path / f"a{suffix}", True)
    volume = read_volume((tmp_path / f"a{suffix}").rename(tmp_path / f"Ä b{suffix.title()}"))
    assert_same(volume, any_image)
    assert volume.array.dtype == np.int16
    assert volume.array.flags.c_contiguous and volume.array.flags.writeable


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_itk_reads_what_was_written(any_image, suffix, tmp_path, assert_same):
    volume = read_volume(any_image)
    write_volume(tmp_path / f"a{suffix}", volume)
    assert_same(volume, sitk.ReadImage(tmp_path / f"a{suffix}"))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_writes_under_a_name_in_capitals(image, suffix, tmp_path, assert_same):
    path = tmp_path / f"A{suffix.upper()}"
    write_volume(path, read_volume(image).oriented(-np.eye(3)))
    assert_same(read_volume(path).oriented(read_volume(image).grid.direction), image)
    assert set(tmp_path.iterdir()) == set(source_files(path))


def test_nibabel_agrees_on_both_forms(any_image, tmp_path, assert_same):
    volume = read_volume(any_image)
    write_volume(tmp_path / "ours.nii.gz", volume)
    sitk.WriteImage(any_image, tmp_path / "itk.nii.gz")
    ours, theirs = nib.load(tmp_path / "ours.nii.gz"), nib.load(tmp_path / "itk.nii.gz")
    np.testing.assert_allclose(ras_affine(volume.grid), theirs.affine, atol=1e-4)
    np.testing.assert_allclose(ours.get_sform(), theirs.affine, atol=1e-4)
    np.testing.assert_allclose(ours.get_qform(), theirs.affine, atol=2e-3)
    assert_same(read_volume(ours), any_image)
    assert_same(read_volume((np.asarray(theirs.dataobj), theirs.affine)), any_image)
    assert_same(volume, to_sitk(volume))


def test_tensors():
    import torch

    tensor = torch.tensor(RAMP, dtype=torch.bfloat16, requires_grad=True)
    volume = read_volume((tensor[..., None], torch.eye(4)))
    np.testing.assert_array_equal(volume.array, RAMP.T)
    np.testing.assert_array_equal(volume.grid.to_world([3, 2, 1]), [-1, -2, 3])


@pytest.mark.parametrize(
    ("stored", "read"), [("?", "u1"), (">i2", "i2"), ("f2", "f4"), (">f8", "f8"), ("i8", "i8")]
)
def test_types(stored, read, tmp_path):
    array = RAMP.astype(stored)
    write_volume(tmp_path / "a.nii", Volume(array, Grid(array.shape, np.eye(4))))
    for volume in read_volume((array.T, np.eye(4))), read_volume(tmp_path / "a.nii"):
        assert volume.array.dtype == np.dtype(read)
        np.testing.assert_array_equal(volume.array, array)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("byte_order", "<>")
def test_nifti_scaling_units_extensions_and_singletons(kind, byte_order, tmp_path):
    header = kind.header_class(endianness=byte_order)
    header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"note" * 100))
    image = kind(RAMP[..., None, None], np.diag([1e-3, 2e-3, 3e-3, 1]), header, dtype=np.int16)
    image.header.set_xyzt_units("meter")
    image.header.set_slope_inter(0.5, -1024)
    path = save(image, tmp_path / "a.nii.gz")
    for volume in read_volume(path), read_volume(nib.load(path)):
        np.testing.assert_array_equal(volume.array, RAMP.T * 0.5 - 1024)
        np.testing.assert_allclose(volume.grid.spacing, [3, 2, 1], rtol=1e-6)


def test_nifti_without_orientation_lies_where_itk_puts_it(image, tmp_path, assert_same):
    bare = nib.Nifti1Image(sitk.GetArrayFromImage(image).T, None)
    bare.header.set_zooms((1, 2, 3))
    path = save(bare, tmp_path / "a.nii")
    assert_same(read_volume(path), sitk.ReadImage(path))
    assert_same(read_volume(nib.load(path)), sitk.ReadImage(path))


def test_voxels_outlive_their_source(image, tmp_path):
    expected = sitk.GetArrayFromImage(image)
    sitk.WriteImage(image, tmp_path / "a.mha")
    sitk.WriteImage(image, tmp_path / "a.nii")
    arrays = [
        read_volume(s).array for s in (image, tmp_path / "a.mha", nib.load(tmp_path / "a.nii"))
    ]
    image *= 0
    sitk.WriteImage(image, tmp_path / "a.nii")
    gc.collect()
    litter = [sitk.Image(image.GetSize(), sitk.sitkInt16) for _ in range(20)]
    assert litter and all(np.array_equal(array, expected) for array in arrays)


def test_home_folder(image, tmp_path, monkeypatch, assert_same):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_volume("~/a#1.mhd", read_volume(image))
    assert_same(read_volume("~/a#1.mhd"), image)
    assert source_files("~/a#1.mhd") == [tmp_path / "a#1.mhd", tmp_path / "a#1.raw"]
    assert source_files(image) == source_files(nib.Nifti1Image(RAMP, np.eye(4))) == []


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", [*SUFFIXES, ".nhdr"])
@pytest.mark.parametrize("kept", [0, 0.02, 0.9])
def test_truncated_files(image, suffix, compress, kept, tmp_path, refusal):
    path = tmp_path / f"a{suffix}"
    sitk.WriteImage(image, path, compress)
    data = source_files(path)[-1]
    data.write_bytes(data.read_bytes()[: int(data.stat().st_size * kept)])
    assert "truncated" in refusal(read_volume, path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_corrupt_streams(image, suffix, tmp_path, refusal):
    path = tmp_path / f"a{suffix}"
    sitk.WriteImage(image, path, True)
    data = bytearray(path.read_bytes())
    data[-500] ^= 0x10
    path.write_bytes(data)
    assert "corrupt" in refusal(read_volume, path)


@pytest.mark.parametrize(
    ("array", "affine", "cause"),
    [
        (RAMP[0], np.eye(4), "not a 3D image"),
        (RAMP[..., :1], np.eye(4), "not a 3D image"),
        (np.stack([RAMP] * 2, -1), np.eye(4), "4D image of 2"),
        (np.stack([RAMP[..., None]] * 3, -1), np.eye(4), "vector image"),
        (RAMP.astype(np.complex64), np.eye(4), "complex"),
        (np.where(RAMP < 2, np.nan, RAMP), np.eye(4), "2 NaN"),
        (np.where(RAMP < 1, -np.inf, RAMP), np.eye(4), "1 NaN or infinite"),
    ],
)
def test_unusable_niftis(array, affine, cause, tmp_path, refusal):
    image = nib.Nifti1Image(array, affine)
    image.header.set_qform(affine, "scanner")
    for source in image, save(image, tmp_path / "a.nii.gz"):
        message = refusal(read_volume, source, name="fixed mask")
        assert cause in message and message.startswith("fixed mask")


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_unusable_itk_images(image, suffix, tmp_path, refusal):
    for cause, bad in {
        "not a 3D image": image[:, :, 0],
        "vector image": sitk.Compose([image] * 3),
        "4D image": sitk.JoinSeries([image] * 2),
        "NaN": sitk.GetImageFromArray(RAMP * np.nan),
    }.items():
        sitk.WriteImage(bad, tmp_path / f"a{suffix}")
        assert cause in refusal(read_volume, bad)
        assert cause in refusal(read_volume, tmp_path / f"a{suffix}")


def test_forms_that_tools_would_read_differently(tmp_path, refusal):
    image = nib.Nifti1Image(RAMP, np.eye(4))
    image.header.set_qform(np.diag([-1, 1, 1, 1]), "scanner")
    assert "disagree by 6.0 mm" in refusal(read_volume, save(image, tmp_path / "a.nii"))


def test_other_bad_sources(image, tmp_path, refusal):
    (tmp_path / "a.png").write_bytes(b"picture")
    sitk.WriteImage(image, tmp_path / "a.mhd")
    (tmp_path / "a.raw").unlink()
    sitk.WriteImage(image, tmp_path / "cm.nrrd")
    data = (tmp_path / "cm.nrrd").read_bytes()
    (tmp_path / "cm.nrrd").write_bytes(
        data.replace(b"kinds", b'space units: "in" "in" "in"\nkinds')
    )
    for source, cause in [
        (tmp_path / "gone.nii", "does not exist"),
        ("", "does not exist"),
        (tmp_path / "a.png", "no format"),
        (tmp_path / "a.mhd", "a.raw"),
        (tmp_path / "cm.nrrd", "space units"),
        (tmp_path, "no DICOM series"),
        (RAMP, "(array, affine)"),
        ((RAMP, np.eye(3)), "4×4"),
        ((RAMP, np.diag([1, 0, 1, 1])), "spacing is 0"),
        (Volume(RAMP, Grid(RAMP.shape, SHEARED)), "sheared"),
    ]:
        assert cause in refusal(read_volume, source)
    assert "must end in" in refusal(write_volume, tmp_path / "b.png", read_volume(image))


@pytest.mark.parametrize(("slices", "cause"), [(1300, "truncated"), (2300, "too large")])
def test_size_is_judged_from_the_header(slices, cause, tmp_path, refusal):
    header = nib.Nifti1Header()
    header.set_data_shape((512, 512, slices))
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock))
    (tmp_path / "a.mha").write_text(
        f"NDims = 3\nDimSize = 512 512 {slices}\nElementType = MET_CHAR\nElementDataFile = LOCAL\n"
    )
    assert cause in refusal(read_volume, tmp_path / "a.nii.gz")
    assert cause in refusal(read_volume, tmp_path / "a.mha")


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd", ".mha"])
def test_phases(image, suffix, tmp_path, assert_same, refusal):
    phases = [image + n for n in range(3)]
    series, path = sitk.JoinSeries(phases), tmp_path / f"a{suffix}"
    sitk.WriteImage(series, path)
    for source in [series, path] + ([nib.load(path)] if "nii" in suffix else []):
        for volume, phase in zip(read_phases(source), phases, strict=True):
            assert_same(volume, phase)
    sitk.WriteImage(sitk.Compose(phases), path)
    assert "vector image" in refusal(read_phases, path)
    assert "single 3D" in refusal(read_phases, image)


def test_slicer_sequence(image, tmp_path, assert_same):
    phases, path = [image + n for n in range(4)], tmp_path / "a.seq.nrrd"
    sitk.WriteImage(sitk.Compose(phases), path)
    path.write_bytes(path.read_bytes().replace(b"kinds: vector", b"kinds: list"))
    for volume, phase in zip(read_phases(path), phases, strict=True):
        assert_same(volume, phase)


def test_gzip_is_streamed(tmp_path):
    array = np.ones((160, 128, 128, 3), np.float32)
    tracemalloc.start()
    write_volume(tmp_path / "a.nii.gz", Volume(array, Grid(array.shape[:3], np.eye(4))))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.8 * array.nbytes
    assert np.asarray(nib.load(tmp_path / "a.nii.gz").dataobj).sum(dtype=float) == array.size


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd", ".mha", ".mhd"])
def test_a_full_disk_is_an_error_and_leaves_nothing(suffix, tmp_path):
    resource = pytest.importorskip("resource", reason="needs POSIX file size limits")
    array = np.random.default_rng(0).random((64, 256, 256), np.float32)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 21, limits[1]))
    try:
        with pytest.raises(OSError):
            write_volume(tmp_path / f"a{suffix}", Volume(array, Grid(array.shape, np.eye(4))))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_import_is_light():
    code = (
        "import sys, lipreg.io.fields, lipreg.io.points;"
        "print([m for m in ('torch', 'nibabel', 'pydicom') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_a_name_that_itk_cannot_take(image, tmp_path, refusal):
    sitk.WriteImage(image, tmp_path / "a.mha")
    path = (tmp_path / "a.mha").rename(tmp_path / "M\udcfcller.mha")
    assert "not UTF-8" in refusal(read_volume, path)
    assert "not UTF-8" in refusal(write_volume, path, read_volume(image))


def test_a_tiny_file_that_claims_to_be_huge_is_never_given_memory(tmp_path, refusal, monkeypatch):
    header = "NRRD0004\ntype: double\ndimension: 3\nsizes: 840 840 840\nendian: little\n"
    (tmp_path / "a.nrrd").write_text(header + "encoding: raw\n\n0")
    monkeypatch.delattr(sitk.ImageFileReader, "Execute")
    assert "truncated" in refusal(read_volume, tmp_path / "a.nrrd")


def test_stored_and_compressed_slabs_join_to_one_gzip_stream(tmp_path):
    array = np.random.default_rng(0).standard_normal((6, 40, 50), np.float32)
    array[1::2] = 0
    grid = read_volume((array.T, np.eye(4))).grid
    write_volume(path := tmp_path / "a.nii.gz", Stream(grid, [array.__getitem__], slab_voxels=1))
    unpacker = zlib.decompressobj(31)
    assert unpacker.decompress(path.read_bytes()).endswith(array.tobytes())
    assert unpacker.eof and not unpacker.unused_data
    assert 0.5 < path.stat().st_size / array.nbytes < 0.55
