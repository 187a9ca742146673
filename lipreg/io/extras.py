"""Optional dependencies."""

from importlib import import_module
from typing import Any

from lipreg.errors import LipregError


def require(module: str, extra: str) -> Any:
    """Import a module that lipreg's `extra` provides, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        missing = error.name or module
        raise LipregError(
            f"{missing} is needed: in lipreg's folder, run pip install '.[{extra}]'"
        ) from None
