import json
import re
import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

from lipreg.cli import main


def test_register_writes_fields_that_itk_reads(pair_folder, phantom, tmp_path, capsys):
    images = [str(pair_folder / f"{side}.nii.gz") for side in ("fixed", "moving")]
    points = [f"--{side}-points={pair_folder}/{side}_points.csv" for side in ("fixed", "moving")]
    assert main(["register", *images, *points, "--quality", "fast", "-o", str(tmp_path)]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {
        "warped.nii.gz", "displacement.nii.gz", "jacobian.nii.gz", "transform.safetensors",
        "uncertainty.nii.gz", "summary.json", "report.html",
    }  # fmt: skip
    field = sitk.ReadImage(tmp_path / "displacement.nii.gz", sitk.sitkVectorFloat64)
    transform = sitk.DisplacementFieldTransform(field)
    mapped = np.array([transform.TransformPoint(point) for point in phantom.fixed_points.tolist()])
    tre = np.linalg.norm(mapped - phantom.moving_points, axis=1).mean()
    assert json.loads((tmp_path / "summary.json").read_text())["tre"] == pytest.approx(
        tre, abs=1e-3
    )
    printed = capsys.readouterr()
    assert f"{tre:.2f} mm after" in printed.out
    assert "stage" in printed.err


def test_demo_prints_the_error_before_and_after(capsys):
    assert main(["demo", "--quality", "fast", "--quiet"]) == 0
    before, after = re.search(
        r"([\d.]+) mm before, ([\d.]+) mm after", capsys.readouterr().out
    ).groups()
    assert float(after) < 0.5 < 9 < float(before)


@pytest.mark.parametrize(
    ("moving", "extra", "cause"),
    [
        ("absent.nii.gz", [], "absent"),
        ("moving_mask.nii.gz", [], "CT against MR"),
        ("moving.nii.gz", ["--budget=-1"], "budget"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(pair_folder, tmp_path, capfd, moving, extra, cause):
    images = [str(pair_folder / name) for name in ("fixed.nii.gz", moving)]
    assert main(["register", *images, *extra, "-o", str(tmp_path / "out")]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_an_input_is_never_overwritten(pair_folder, tmp_path, capsys):
    original = (pair_folder / "moving.nii.gz").read_bytes()
    (moving := tmp_path / "warped.nii.gz").write_bytes(original)
    assert (
        main(["register", str(pair_folder / "fixed.nii.gz"), str(moving), "-o", str(tmp_path)]) == 1
    )
    assert "one of the inputs" in capsys.readouterr().err
    assert moving.read_bytes() == original


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "lipreg", "--help"]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "register" in run.stdout
    assert "lipreg.cli" in run.stderr
    assert "torch" not in run.stderr
