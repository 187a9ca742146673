import os

import pytest

from lipreg.io.atomic import staged_file, staged_folder


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def enter(manager):
    with manager:
        pytest.fail("the block must not start")


def test_success_replaces_only_the_named_files(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "notes").write_text("mine")
    with staged_folder(tmp_path, ["a", "b"]) as stage:
        for name in "a", "b", "scratch":
            (stage / name).write_text("new")
        (stage / "b").chmod(0o600)
        assert (tmp_path / "a").read_text() == "old"
    assert contents(tmp_path) == {"a": "new", "b": "new", "notes": "mine"}
    assert (tmp_path / "b").stat().st_mode == (tmp_path / "notes").stat().st_mode


def test_folders_are_made_only_on_success(tmp_path):
    target = tmp_path / "new" / "deep" / "a"
    with pytest.raises(KeyboardInterrupt), staged_file(target) as staged:
        staged.write_text("half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    with staged_file(target) as staged:
        staged.write_text("whole")
    assert contents(target.parent) == {"a": "whole"}


def test_an_incomplete_set_replaces_nothing(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(FileNotFoundError), staged_folder(tmp_path, ["a", "b"]) as stage:
        (stage / "a").write_text("new")
    assert contents(tmp_path) == {"a": "old"}


def test_the_last_name_never_stands_beside_a_mixed_set(tmp_path, monkeypatch):
    def move_only_a(source, target, move=os.replace):
        if target.name != "a":
            raise KeyboardInterrupt
        move(source, target)

    names = ["a", "b", "summary"]
    for name in names:
        (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "replace", move_only_a)
    with pytest.raises(KeyboardInterrupt), staged_folder(tmp_path, names) as stage:
        for name in names:
            (stage / name).write_text("new")
    assert contents(tmp_path) == {"a": "new", "b": "old"}


@pytest.mark.parametrize("name", ["ct.raw", "soft", "hard", "new/../ct.raw", "ct.mhd"])
def test_inputs_are_refused_under_any_name(name, tmp_path, refusal):
    source = tmp_path / "ct.raw"
    source.write_text("voxels")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    for given in source, tmp_path / "soft":
        assert "one of the inputs" in refusal(enter, staged_file(tmp_path / name, inputs=[given]))


def test_impossible_targets_are_refused_on_entry(tmp_path, refusal):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for target, cause in [
        ("folder", "is a folder"),
        ("pipe", "not a regular file"),
        ("file/a", "not a folder"),
        ("n" * 300, "too long"),
    ]:
        assert cause in refusal(enter, staged_file(tmp_path / target))
    assert len(list(tmp_path.iterdir())) == 3
