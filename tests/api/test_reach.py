"""A fit of the lungs alone refuses to carry what lies outside them."""

import numpy as np
import pytest
import SimpleITK as sitk
from monai.data import MetaTensor
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import lipreg
from lipreg.cli import main
from lipreg.geometry import Volume
from lipreg.io.images import write_volume
from lipreg.io.stored import ras_affine
from lipreg.monai import Registerd
from tests.analytic import voxel_centres

IN_LUNG, IN_SPINE = np.array([-65.0, 10.0, 10.0]), np.array([0.0, 62.0, -20.0])
REMEDY = 'without region="lungs"'


@pytest.fixture(scope="module")
def lungs(phantom):
    return lipreg.register(phantom.fixed, phantom.moving, region="lungs", quality="fast")


def dose(phantom, centre):
    squares = ((voxel_centres(phantom.moving.grid) - centre) ** 2).sum(-1)
    return Volume(60 * np.exp(-squares / 200).astype("f4"), phantom.moving.grid)


def contours(phantom, *centres):
    labels = sum(n * (dose(phantom, c).array > 30) for n, c in enumerate(centres, 1))
    return Volume(labels.astype("u1"), phantom.moving.grid)


def test_what_lies_in_the_lungs_is_carried_and_so_is_the_ct(phantom, lungs):
    assert lungs.summary["fitted"] == "lungs"
    assert np.abs(lungs.to_fixed(phantom.moving_points) - phantom.fixed_points).mean() < 0.5
    assert sitk.GetArrayFromImage(lungs.warp(dose(phantom, IN_LUNG))).max() > 50
    assert sitk.GetArrayFromImage(lungs.warp(contours(phantom, IN_LUNG))).max() == 1
    assert sitk.GetArrayFromImage(lungs.warp(phantom.moving)).max() > 400


def test_what_lies_outside_is_refused_and_the_default_carries_it(phantom, lungs, result):
    far = np.vstack([phantom.fixed_points, [0, 0, -135]])
    for cause, call in {
        "% of the image lies": lambda r: r.warp(dose(phantom, IN_SPINE)),
        "% of label 2 ": lambda r: r.warp(contours(phantom, IN_LUNG, IN_SPINE), to="moving"),
        "1 of the 1 points": lambda r: r.to_fixed([IN_SPINE]),
        "point 301 lies": lambda r: lipreg.apply(r, far, to="moving"),
    }.items():
        with pytest.raises(lipreg.InputError, match=f"{cause}.*{REMEDY}"):
            call(lungs)
        call(result)


def test_the_command_and_monai_refuse_too(phantom, lungs, tmp_path, capsys):
    lungs.save(tmp_path / "transform.safetensors")
    write_volume(tmp_path / "dose.nii", dose(phantom, IN_SPINE))
    assert (
        main(["apply", str(tmp_path), str(tmp_path / "dose.nii"), "-o", str(tmp_path / "o.nii")])
        == 1
    )
    assert "--region lungs" in capsys.readouterr().err
    assert not (tmp_path / "o.nii").exists()

    volumes = {"fixed": phantom.fixed, "moving": phantom.moving, "dose": dose(phantom, IN_SPINE)}
    sample = {k: MetaTensor(v.array.T[None].copy(), ras_affine(v.grid)) for k, v in volumes.items()}
    with pytest.raises(lipreg.InputError, match=f"'dose' lies.*{REMEDY}"):
        Registerd(warp_keys="dose", region="lungs", quality="fast")(sample)


def test_a_file_of_version_1_gives_its_values_and_warns(lungs, tmp_path):
    path = tmp_path / "t.safetensors"
    lungs.save(path)
    with safe_open(path, "numpy") as file:
        header = file.metadata()
    header |= {"version": "1", "summary": header["summary"].replace('"fitted": "lungs", ', "")}
    save_file(load_file(path), path, header)
    old = lipreg.load(path)
    with pytest.warns(UserWarning, match=REMEDY):
        carried = old.to_moving([IN_SPINE])
    assert np.array_equal(carried, lungs.deformation.forward(IN_SPINE[None]))
    old.save_report(tmp_path / "report.html")
    assert "inside the mask only" in (tmp_path / "report.html").read_text("utf-8")
