"""Whether a pair's inputs and settings are those of an earlier run.

The `stamp` is quick: it changes whenever a file is touched, copied or moved. Only then does a
worker read the files for their `digest`, which changes with their content alone.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lipreg.cohorts.table import Pair
from lipreg.io.dicom.files import is_dicom
from lipreg.io.images import source_files

# Raised by each release whose fits differ, so that a cohort never mixes methods.
METHOD_REVISION = 2


def stamp(pair: Pair, options: dict[str, Any]) -> str:
    facts = []
    for column, file, _ in _files(pair):
        about = file.stat()
        facts.append([column, str(file), about.st_size, about.st_mtime_ns, about.st_ctime_ns])
    return _hashed(pair, options, facts)


def digest(pair: Pair, options: dict[str, Any]) -> str:
    facts = []
    for column, file, in_folder in _files(pair):
        if not in_folder or is_dicom(file):
            with file.open("rb") as stream:
                facts.append([column, hashlib.file_digest(stream, "sha256").hexdigest()])
    return _hashed(pair, options, facts)


def _files(pair: Pair) -> Iterator[tuple[str, Path, bool]]:
    """Each file that exists, with its column and whether it lies in a DICOM folder."""
    for column, source in pair.inputs.items():
        for path in source_files(source):
            found = sorted(path.rglob("*")) if path.is_dir() else [path]
            yield from ((column, file, file != path) for file in found if file.is_file())


def _hashed(pair: Pair, options: dict[str, Any], facts: list[list[Any]]) -> str:
    series = {
        column: str(source).removeprefix(str(source_files(source)[0]))
        for column, source in pair.inputs.items()
    }
    if "fixed_points" not in pair.inputs:
        options = {key: value for key, value in options.items() if key != "point_units"}
    text = json.dumps([options, series, sorted(facts)], sort_keys=True, default=lambda x: x.item())
    return hashlib.sha256(text.encode()).hexdigest()
