import numpy as np
import pytest

from benchmarks.dirlab import tables
from benchmarks.dirlab.__main__ import main
from benchmarks.dirlab.cases import find_cases
from benchmarks.dirlab.published import FACTS
from benchmarks.dirlab.runner import FIGURES
from benchmarks.dirlab.variants import Variant, sweep
from lipreg import InputError
from lipreg.io.tables import read_table


def official_names(name):
    """(image, landmarks) of inhale and exhale, as in the downloads."""
    if name.startswith("copd"):
        return [
            (f"{name}/{name}_{p}CT.img", f"{name}/{name}_300_{p}_xyz_r1.txt")
            for p in ("iBH", "eBH")
        ]
    n = int(name[4:])
    folder = "Case8Deploy" if n == 8 else f"Case{n}Pack"
    suffix = "_s" if n == 1 else "-ssm" if n <= 5 else ""
    points = f"ExtremePhases/Case{n}_300" if n <= 5 else f"extremePhases/case{n}_dirLab300"
    return [
        (f"{folder}/Images/case{n}_{p}{suffix}.img", f"{folder}/{points}_{p}_xyz.txt")
        for p in ("T00", "T50")
    ]


def write_case(root, name):
    """Sparse images with one marked voxel, and landmarks that have the published TRE."""
    facts = FACTS[name]
    shifts = (0, facts.initial_tre / facts.pixel_mm)
    for (image, points), mark, shift in zip(
        official_names(name), (1124, 1224), shifts, strict=True
    ):
        for path in (image, points):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
        voxels = np.memmap(
            root / image, "<i2", "w+", shape=(facts.slices, facts.pixels, facts.pixels)
        )
        voxels[9, 19, 29] = mark
        np.savetxt(root / points, [[30 + shift, 20, 10]] * 300, "%.4f", "\t")


def test_all_twenty_official_cases(tmp_path):
    for name in FACTS:
        write_case(tmp_path / "nested", name)
    cases = find_cases([tmp_path])
    assert [case.name for case in cases] == list(FACTS)
    for case in cases:
        (inhale, exhale), _, (points, _) = case.read()
        voxel = tuple(inhale.grid.to_index(points[0]).round().astype(int))
        assert (inhale.array[voxel], exhale.array[voxel], inhale.array[0, 0, 0]) == (
            100,
            200,
            -1024,
        )
        pixel = FACTS[case.name].pixel_mm
        assert points[0] == pytest.approx([29 * pixel, 19 * pixel, -22.5])
    assert [case.name for case in find_cases([tmp_path], ["10", "COPD1"])] == ["4dct10", "copd1"]


def test_wrong_or_missing_files_are_named(tmp_path):
    write_case(tmp_path, "4dct1")
    (image, points), _ = official_names("4dct1")
    with pytest.raises(InputError, match=r"4dct2 .* on request"):
        find_cases([tmp_path], ["1", "2"])
    np.savetxt(tmp_path / points, [[3, 20, 10]] * 300, "%d", "\t")
    with pytest.raises(InputError, match=r"3\.89 is published"):
        find_cases([tmp_path])
    (tmp_path / image).write_bytes(b"short")
    with pytest.raises(InputError, match="has 5 bytes"):
        find_cases([tmp_path])


def test_a_run_writes_its_tables_and_resumes(pair_folder, result, tmp_path, capsys):
    command = [str(pair_folder), "--methods", "lipreg:quality=fast", "-o", str(tmp_path)]
    assert main(command) == 0
    (row,) = read_table(tmp_path / "results.csv")
    assert float(row["tre"]) == pytest.approx(result.summary["tre"], abs=0.05)
    assert float(row["peak_memory_mb"]) > 100
    assert (
        f"| unregistered | {result.summary['tre_before']:.2f} |"
        in (tmp_path / "results.md").read_text()
    )
    assert float(row["residual_hu"]) < 0.6 * float(row["residual_hu_before"])
    assert "0.78 ± 0.93" in (tmp_path / "table1.md").read_text("utf-8")
    assert (tmp_path / "tre_folding.png").read_bytes().startswith(b"\x89PNG")
    assert main(command) == 0
    assert read_table(tmp_path / "results.csv") == [row]
    assert main([*command, "--masks", "given"]) == 1
    assert "--masks own" in capsys.readouterr().err


def test_the_sweep_tests_each_allocation_against_uniform():
    variants = sweep([Variant.parse("lipschitz-ffn:steps=9")], ["sll"], [0.5, 0.75])
    assert len(variants) == 8
    rows = [
        dict.fromkeys(FIGURES, 0.0)
        | {"method": str(variant), "case": case, "tre": 2 + case - ("cosine" in str(variant))}
        for variant in variants
        for case in range(6)
    ]
    lines = tables.allocation_tests(tables.means_over_seeds(rows)).splitlines()
    assert [("0.016" in line) for line in lines[-8:]] == [False] * 6 + [True] * 2
