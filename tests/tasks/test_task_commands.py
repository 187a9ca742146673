import json

import numpy as np
import pytest
import SimpleITK as sitk
import trimesh
from PIL import Image

from lipreg import cli
from lipreg.io.images import write_volume
from lipreg.tasks import load_field

TINY = "--width 16 --steps 5 --batch 64"


@pytest.fixture
def lipreg(tmp_path, monkeypatch, picture, missing):
    monkeypatch.setattr(cli, "COMMAND_MODULES", ("tasks",))
    monkeypatch.chdir(tmp_path)
    Image.fromarray(picture).save("cat.png")
    Image.fromarray(missing).save("mask.png")
    return lambda line: cli.main(line.split())


def test_inpaint(lipreg, picture, missing, capsys):
    line = "inpaint cat.png --mask mask.png -o new/out.png --truth cat.png --field f --budget 90"
    assert lipreg(f"{line} {TINY}") == 0
    printed = capsys.readouterr()
    assert "fitting" in printed.err
    assert float(printed.out.split("PSNR")[1].split()[0]) > 25
    assert np.array_equal(np.asarray(Image.open("new/out.png"))[~missing], picture[~missing])
    assert "budget was 90 per pixel" in printed.out
    assert load_field("f").bound <= 90


def test_upscale_a_volume(lipreg, ball, capsys):
    write_volume("thick.nii.gz", ball)
    assert lipreg(f"upscale thick.nii.gz --factor 1x1x2 -o thin.nrrd -q {TINY}") == 0
    assert capsys.readouterr().err == ""
    thick, thin = sitk.ReadImage("thick.nii.gz"), sitk.ReadImage("thin.nrrd")
    assert thin.GetPixelID() == thick.GetPixelID()
    back = sitk.BinShrink(thin, (1, 1, 2))
    assert back.IsSameImageGeometryAs(thick, 1e-4, 1e-4)
    assert np.abs(sitk.GetArrayFromImage(back) - ball.array).max() <= 1


def test_sdf(lipreg, tmp_path, capsys):
    trimesh.creation.box((2, 3, 4)).export("box.stl")
    small = "--width 16 --depth 4 --steps 80 --batch 128 --learning-rate 0.04 --cells 24"
    assert lipreg(f"sdf box.stl -o box {small}") == 0
    assert "Chamfer distance" in capsys.readouterr().out
    assert json.loads((tmp_path / "box/metrics.json").read_text())["chamfer"] < 0.15
    assert trimesh.load_mesh("box/surface.ply").volume == pytest.approx(24, rel=0.2)
    assert load_field("box/field.safetensors")([0, 0, 0])[0] < -0.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inpaint cat.png --mask mask.png -o cat.png", "one of the inputs"),
        ("inpaint cat.png --mask mask.png -o mask.png", "one of the inputs"),
        ("inpaint cat.png --mask none.png -o out.png", "does not exist"),
        ("upscale cat.png -o out.png --field cat.png", "one of the inputs"),
        ("upscale cat.png -o out.png --field out.png", "the same file"),
        ("upscale cat.png -o out.jpg", "must end in"),
        ("upscale cat.png -o out.png --budget huge", "positive number"),
        ("upscale cat.png -o out.png --lpips", "needs --truth"),
        ("sdf cat.png -o out", "no format"),
    ],
)
def test_refusals_take_one_line_and_write_nothing(lipreg, tmp_path, capsys, line, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert lipreg(line) == 1
    (error,) = capsys.readouterr().err.splitlines()
    assert message in error
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
