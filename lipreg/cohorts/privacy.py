"""Paths often name the patient, so the files that people pass on get reasons without them."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from distributed import KilledWorker

from lipreg.cohorts.table import Pair
from lipreg.errors import OUT_OF_MEMORY, LipregError, is_out_of_memory
from lipreg.io.images import source_files
from lipreg.io.sources import locate

_QUOTED = re.compile(r"""(?<!\w)('[^']*'|"[^"]*")(?!\w)""")
# A list of series, with their UIDs and subfolders, and the name of one that is not there.
_SERIES = re.compile(r" as in '.*|(?<=has no series) .*?(?=; )")


def reason_of(error: BaseException) -> str:
    if isinstance(error, KilledWorker):
        return "its worker died each time, perhaps for lack of memory"
    if isinstance(error, LipregError | OSError):
        return str(error)
    return OUT_OF_MEMORY if is_out_of_memory(error) else repr(error)


def without_names(reason: str, pair: Pair, output: Path) -> str:
    """With roles in the place of paths, and nothing quoted from a file."""
    names = {str(output): "OUT"}
    for role, source in {**pair.inputs, "lobes": pair.lobes}.items():
        for name in _names(source) if source else ():
            names.setdefault(name, f"<{role}>")
            names.setdefault(repr(name)[1:-1], f"<{role}>")
    present = sorted((name for name in names if name in reason), key=len, reverse=True)
    pattern = "|".join(rf"(?<![\w<]){re.escape(name)}(?![\w>])" for name in present) or "(?!)"
    reason = re.sub(pattern, lambda found: names[found[0]], _SERIES.sub("", reason))
    return _QUOTED.sub(
        lambda found: found[0] if re.fullmatch(r".<\w+>.", found[0]) else "…", reason
    )


def _names(source: Path) -> Iterator[str]:
    """Of an input, and of every file that belongs to it."""
    path = Path(locate(source)[0])
    files = [source, path]
    with suppress(LipregError, OSError, zipfile.BadZipFile):
        files += source_files(source)
        if path.is_dir():
            files += path.rglob("*")
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                files += map(Path, archive.namelist())
    for file in files:
        yield str(file)
        # A short word or number may be one of the message's own.
        if not re.fullmatch(r"\d{1,4}|fixed|moving|CT|DICOM", file.name):
            yield file.name
