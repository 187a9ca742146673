"""Paths as users type them."""

import os
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path

from lipreg.errors import InputError

type PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))


def existing_path(path: PathLike, name: str) -> Path:
    found = as_path(path)
    if not os.fspath(path) or not os.path.exists(found):
        raise InputError(f"{name} {os.fspath(path)!r} does not exist")
    if not os.access(found, os.R_OK):
        raise InputError(f"{name} {found} cannot be read: permission denied")
    return found


def suffix_of(path: PathLike, known: Iterable[str]) -> str | None:
    """The one of the lower-case suffixes `known` that the path ends with, in any letter case."""
    return next((suffix for suffix in known if os.fspath(path).lower().endswith(suffix)), None)


def output_suffix(path: PathLike, known: tuple[str, ...]) -> str:
    suffix = suffix_of(path, known)
    if suffix is None:
        raise InputError(f"cannot write {path}: the name must end in {', '.join(known)}")
    return suffix


def first_free(numbered: Callable[[int], Path], start: int) -> Path:
    """The first of the paths, counted from `start`, at which there is nothing."""
    return next(path for path in map(numbered, count(start)) if not path.exists())
