"""Output folders that hold one run, and that never lose a file which lipreg did not write."""

import json
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from isal import isal_zlib

from lipreg.errors import InputError
from lipreg.io.atomic import staged_file, staged_folder
from lipreg.io.paths import PathLike, as_path, first_free

# For each file that lipreg wrote: its job, its size and its checksum.
RECORD, ASIDE = ".outputs.json", "set-aside"

type Job = Literal["registration", "maps", "dose", "study"]
type Record = dict[str, list[Any]]

# Release 0.2.0 kept no record, so its files are known by their names, beside one of its marks.
_MARKS = ("transform.safetensors", "phases.csv", "ventilation.nii.gz")
_UNRECORDED = {
    "maps": r"(ventilation(_density)?|strain_[123]|prm)\.nii\.gz|regions\.csv",
    "registration": r"(warped|displacement|jacobian|phase\d+_contours)\.nii\.gz|report\.html"
    r"|(transform|phase\d+)\.safetensors|summary\.json|phase(s|\d+_points)\.csv",
}


@contextmanager
def owned_folder(
    folder: PathLike, names: Iterable[str], job: Job, *, inputs: Iterable[PathLike] = ()
) -> Iterator[Path]:
    """`staged_folder`, which also takes away what this job's new files outdate."""
    folder, names, sources = as_path(folder), list(names), list(map(as_path, inputs))
    jobs = ("registration", "maps", "dose") if job == "registration" else (job,)
    with staged_folder(folder, [RECORD, *names], inputs=sources) as stage:
        for name in _outdated(folder, jobs):
            if any(path.exists() and path.samefile(folder / name) for path in sources):
                raise InputError(
                    f"{folder / name} is one of the inputs, but of an earlier run in the output "
                    "folder; choose another folder"
                )
        yield stage
        record = _clear(folder, jobs, names, (job, "maps"))
        record |= {name: [job, *_signature(stage / name)] for name in names}
        (stage / RECORD).write_text(json.dumps(record))


def clear(folder: Path, job: Job, *, keep: bool = False) -> None:
    """Take a job's files away. With `keep`, all are set aside."""
    if _outdated(folder, [job]):
        record = _clear(folder, [job], [], () if keep else (job,))
        with staged_file(folder / RECORD) as stage:
            stage.write_text(json.dumps(record))


def set_aside(folder: Path, names: Collection[str]) -> None:
    """Move files into a new subfolder, and say so."""
    if names:
        aside = first_free(lambda number: folder / ASIDE / str(number), 1)
        aside.mkdir(parents=True)
        for name in names:
            (folder / name).rename(aside / name)
        warnings.warn(f"moved {', '.join(sorted(names))} to {aside}", stacklevel=2)


def _clear(
    folder: Path, jobs: Collection[str], targets: list[str], spare: Collection[str]
) -> Record:
    """Delete the outdated files of the `spare` jobs, and set aside what may be someone's own.

    Returns the record of the rest. A target that is lipreg's stays, until it is replaced.
    """
    record, outdated = _read(folder), _outdated(folder, jobs)
    present = {*outdated, *(name for name in targets if (folder / name).is_file())}
    own = {
        name
        for name in present & record.keys()
        if record[name][0] in spare and record[name][1:] == _signature(folder / name)
    }
    set_aside(folder, present - own)
    for name in own - set(targets):
        (folder / name).unlink()
    return {name: entry for name, entry in record.items() if entry[0] not in jobs}


def _outdated(folder: Path, jobs: Collection[str]) -> list[str]:
    if not folder.is_dir():
        return []
    record, names = _read(folder), [path.name for path in folder.iterdir() if path.is_file()]
    is_older = any(mark in names and mark not in record for mark in _MARKS)
    patterns = [pattern for job, pattern in _UNRECORDED.items() if is_older and job in jobs]
    return [
        name
        for name in names
        if (
            record[name][0] in jobs
            if name in record
            else any(re.fullmatch(p, name) for p in patterns)
        )
    ]


def _read(folder: Path) -> Record:
    try:
        return {
            name: [job, *rest]
            for name, (job, *rest) in json.loads((folder / RECORD).read_bytes()).items()
        }
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _signature(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = isal_zlib.crc32(block, checksum)
    return [path.stat().st_size, checksum]
