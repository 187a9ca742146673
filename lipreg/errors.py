"""The errors that lipreg raises on purpose. Each message names the cause in one line."""

from collections.abc import Iterable
from typing import Any


class LipregError(Exception):
    """Base of every error below."""


class InputError(LipregError, ValueError):
    """A file, image or option that cannot be used as given."""


class RegistrationError(LipregError, RuntimeError):
    """The fit ran but did not align the images. `result` is the attempt's `Result`, or None."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (choices := list(choices)):
        raise InputError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")
