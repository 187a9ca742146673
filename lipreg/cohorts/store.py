"""The output folder. Only the one run that holds its lock changes it."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from lipreg.cohorts.fingerprints import METHOD_REVISION
from lipreg.cohorts.table import INDEX, RESULTS, Pair
from lipreg.errors import InputError
from lipreg.io.atomic import staged_file, staged_folder
from lipreg.io.folders import clear, set_aside
from lipreg.io.images import source_files
from lipreg.io.paths import first_free

SUMMARY = "summary.json"
OUTDATED = "outdated"
_MARKS = {RESULTS: b"id,status,reason", INDEX: b"<title>lipreg cohort"}


class Outcome(NamedTuple):
    summary: dict[str, Any]
    # Where it came from ("stamp", "digest", "revision") and what it holds ("dense", "files").
    record: dict[str, Any]
    folder: Path | None  # where those files lie

    @classmethod
    def of_error(cls, reason: str) -> "Outcome":
        """A failure that matches no inputs, so that the next run tries again."""
        summary = {
            "status": "failed",
            "reason": " ".join(reason.split()),
            "version": version("lipreg"),
        }
        return cls(summary, {"stamp": None, "digest": None, "dense": True, "files": {}}, None)

    @property
    def is_of_this_method(self) -> bool:
        return self.record.get("revision") == METHOD_REVISION

    def is_whole(self) -> bool:
        try:
            return all(
                Path(self.folder or "", name).stat().st_size == size
                for name, size in self.record["files"].items()
            )
        except OSError:
            return False


class Store:
    def __init__(self, root: Path, table: Path, pairs: list[Pair]) -> None:
        self.root, self.scratch = root, root / ".lipreg-scratch"
        self._inputs = {_identity(file) for file in (table, *_input_files(pairs))} - {None}
        self._check_not_inputs(root, (RESULTS, INDEX))
        for pair in pairs:
            if Path(os.path.realpath(root / pair.id)).parent != Path(os.path.realpath(root)):
                raise InputError(f"the id {pair.id!r} is a link that leads out of {root}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder, with an empty scratch. The system frees the lock if the process dies."""
        with ExitStack() as stack:
            try:
                self.root.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.root / ".lipreg-lock", timeout=0))
            except Timeout:
                raise InputError(f"another run is writing to {self.root}") from None
            except OSError as error:
                raise InputError(f"cannot write to {self.root}: {error.strerror}") from None
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(exist_ok=True)
            stack.callback(shutil.rmtree, self.scratch, ignore_errors=True)
            set_aside(self.root, [name for name in _MARKS if not _is_own(self.root / name)])
            yield

    def earlier(self, name: str, *, dense: bool) -> list[Outcome]:
        """The whole outcomes of earlier runs that hold all the files wanted, the current first."""
        found = (_read(self.root / name), _read(self.root / name / OUTDATED))
        return [
            outcome
            for outcome in found
            if outcome
            and outcome.is_of_this_method
            and outcome.is_whole()
            and (outcome.record["dense"] or not dense)
        ]

    def summary(self, name: str) -> dict[str, Any]:
        """Of a pair as it is, whatever release made it."""
        outcome = _read(self.root / name) or Outcome.of_error("it has not been registered")
        if outcome.summary["status"] == "ok" or outcome.record["digest"] is not None:
            return outcome.summary
        # Earlier releases wrote paths into the reasons for such failures.
        return {"status": "failed", "reason": "it was not registered: see results.csv"}

    def publish(self, name: str, outcome: Outcome) -> None:
        """Make `outcome` the current one. After a failure, the last good one is set aside."""
        folder, aside = self.root / name, self.root / name / OUTDATED
        had_files = (before := _read(folder)) and before.record["files"]
        if outcome.folder != folder and (outcome.folder or had_files):
            clear(self.root, "study")
            self._keep_older(folder)
            clear(folder, "maps")
        current = _read(folder)
        if outcome.summary["status"] != "ok" and current and current.record["files"]:
            if current.is_whole():
                self._place(current, aside)
            self._remove(current)
        self._place(outcome, folder)
        if outcome.summary["status"] == "ok" and (outdated := _read(aside)):
            self._remove(outdated)
            with suppress(OSError):
                aside.rmdir()
        if outcome.folder and outcome.folder.parent == self.scratch:
            shutil.rmtree(outcome.folder)

    def _keep_older(self, folder: Path) -> None:
        """The outputs of an older method move to a subfolder, and its maps are set aside."""
        for older in (_read(folder), _read(folder / OUTDATED)):
            if older and older.record["files"] and older.is_whole() and not older.is_of_this_method:
                clear(folder, "maps", keep=True)
                self._place(older, _release_folder(folder, older))
                self._remove(older)

    def _place(self, outcome: Outcome, folder: Path) -> None:
        """Move the files into `folder`. The summary, which vouches for them, arrives last."""
        text = json.dumps({**outcome.summary, "cohort": outcome.record}, indent=2) + "\n"
        names = [] if outcome.folder == folder else list(outcome.record["files"])
        self._check_not_inputs(folder, [*names, SUMMARY])
        with staged_file(folder / SUMMARY) as summary:
            summary.write_text(text)
            if outcome.folder != folder:
                with staged_folder(folder, names) as stage:
                    for file in names:
                        shutil.move(Path(outcome.folder or "", file), stage)
                    if replaced := _read(folder):
                        self._remove(replaced)
                    set_aside(folder, [file for file in names if (folder / file).exists()])

    def _remove(self, outcome: Outcome) -> None:
        """Delete what a run wrote, and none of the user's files beside it."""
        assert outcome.folder
        names = [SUMMARY, *outcome.record["files"]]
        self._check_not_inputs(outcome.folder, names)
        for name in names:
            (outcome.folder / name).unlink(missing_ok=True)

    def _check_not_inputs(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            if _identity(folder / name) in self._inputs:
                raise InputError(f"cannot write {folder / name}: it is one of the inputs")


def _read(folder: Path) -> Outcome | None:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    record = summary.pop("cohort", None) if isinstance(summary, dict) else None
    is_record = isinstance(record, dict) and record.keys() >= {"stamp", "digest", "dense", "files"}
    if not (record and is_record and all(Path(name).name == name for name in record["files"])):
        raise InputError(f"{folder / SUMMARY} was not written by a cohort run; move it away")
    return Outcome(summary, record, folder)


def _is_own(path: Path) -> bool:
    """Whether a listing is absent, or as a run wrote it and a spreadsheet may have saved it."""
    with suppress(OSError), path.open("rb") as file:
        return _MARKS[path.name] in file.read(1000).replace(b";", b",")
    return True


def _input_files(pairs: list[Pair]) -> Iterator[Path]:
    for pair in pairs:
        for source in filter(None, (*pair.inputs.values(), pair.lobes)):
            yield source
            with suppress(InputError, OSError):  # the pair's own turn will report it
                yield from source_files(source)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        about = path.stat()
    except OSError:
        return None
    return about.st_dev, about.st_ino


def _release_folder(folder: Path, older: Outcome) -> Path:
    release = re.sub(r"[^\w.]", "", str(older.summary.get("version", "earlier")))
    return first_free(lambda n: folder / f"release-{release}{f'-{n}' if n else ''}", 0)
