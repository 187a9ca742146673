import sys

import numpy as np
import pytest
import safetensors.torch
import SimpleITK as sitk
import torch
import trimesh
from PIL import Image

from lipreg.errors import InputError, LipregError
from lipreg.io.meshes import MESH_SUFFIXES, Mesh, read_mesh, write_mesh
from lipreg.io.pictures import read_picture, write_picture
from lipreg.tasks import field, load_field, upscale


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("channels", [(), (3,), (4,)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_pictures_agree_with_simpleitk(tmp_path, suffix, channels, dtype):
    picture = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(5, 7, *channels))
    ours, theirs = tmp_path / f"größe{suffix}", tmp_path / f"theirs{suffix}"
    write_picture(ours, picture.astype(dtype))
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(ours)), picture)
    sitk.WriteImage(sitk.GetImageFromArray(picture.astype(dtype), bool(channels)), theirs)
    for path in (ours, theirs):
        assert read_picture(path).dtype == dtype
        assert np.array_equal(read_picture(path), picture)


def test_a_jpeg_is_read_upright(tmp_path, picture):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(picture).save(tmp_path / "phone.JPG", exif=exif, quality=98)
    upright = np.rot90(picture, -1).astype(int)
    assert np.abs(read_picture(tmp_path / "phone.JPG") - upright).mean() < 3


def test_unusable_pictures_are_refused_without_noise(tmp_path, picture, capfd):
    page = Image.fromarray(picture)
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page])
    with pytest.raises(InputError, match="several pages"):
        read_picture(tmp_path / "stack.tif")
    for name in ("cut.png", "cut.tif", "cut.jpg"):
        page.save(tmp_path / name)
        whole = (tmp_path / name).read_bytes()
        for size in (0, len(whole) // 2):
            (tmp_path / name).write_bytes(whole[:size])
            with pytest.raises(InputError, match="truncated"):
                read_picture(tmp_path / name)
    page.save(tmp_path / "rotten.png")
    whole = (tmp_path / "rotten.png").read_bytes()
    (tmp_path / "rotten.png").write_bytes(whole[:200] + bytes(10) + whole[210:])
    with pytest.raises(InputError, match="corrupt"):
        read_picture(tmp_path / "rotten.png")
    for name, array in (("lossy.jpg", picture), ("float.png", picture / 2)):
        with pytest.raises(InputError, match="must end in"):
            write_picture(tmp_path / name, array)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", MESH_SUFFIXES)
def test_meshes_keep_their_triangles(tmp_path, suffix):
    box, path = trimesh.creation.box((1, 2, 3)), tmp_path / f"box{suffix.upper()}"
    write_mesh(path, Mesh(box.vertices, box.faces))
    mesh = read_mesh(path)
    assert np.allclose(mesh.vertices[mesh.faces], box.triangles)
    path.write_bytes(b"not a mesh\n")
    with pytest.raises(InputError):
        read_mesh(path)


def test_an_obj_of_quads_saved_on_windows(tmp_path):
    text = "# créé\nv 0 0 0\nv 2 0 0\nv 2 3 0\nv 0 3 0\nv 9 9 9\nf 1 2 3 4\n"
    (tmp_path / "quad.obj").write_text(text, "cp1252", newline="\r\n")
    mesh = read_mesh(tmp_path / "quad.obj")
    assert len(mesh.vertices) == 4
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).area == 6


@pytest.mark.parametrize(
    ("network", "layer"), [("ffn", "sll"), ("siren", "bjorck"), ("gaussian", "projected")]
)
def test_a_saved_field_gives_the_same_values(tmp_path, picture, network, layer):
    fitted = upscale(picture[:8, :8], 2, network=network, layer=layer, width=8, steps=3).field
    fitted.save(tmp_path / "field")
    loaded, points = load_field(tmp_path / "field"), np.random.default_rng(0).random((4, 5, 2)) * 8
    assert np.array_equal(loaded(points), fitted(points))
    assert loaded.bound == fitted.bound


def test_foreign_and_newer_fields_are_refused(tmp_path, picture, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(field, "FORMAT_VERSION", "2")
        upscale(picture[:8, :8], 2, width=8, steps=1).field.save(tmp_path / "newer")
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "foreign")
    (tmp_path / "cut").write_bytes((tmp_path / "newer").read_bytes()[:200])
    for name, message in [("newer", "version 2"), ("foreign", "not a lipreg"), ("cut", "trunc")]:
        with pytest.raises(InputError, match=message):
            load_field(tmp_path / name)


def test_a_missing_extra_names_its_install_command(tmp_path, picture, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(LipregError, match=r"pip install '\.\[tasks\]'"):
        write_picture(tmp_path / "a.png", picture)
