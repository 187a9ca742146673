"""Lung CT registration with Lipschitz-bounded neural deformation fields."""

from importlib import import_module
from typing import Any

from lipreg.errors import InputError, LipregError, RegistrationError

# Public names and their modules. They load on first use, so that `lipreg --help` needs no torch.
_LAZY = {
    "Result": "lipreg.result",
    "apply": "lipreg.applying",
    "cohort": "lipreg.cohorts",
    "evaluate": "lipreg.evaluation",
    "export": "lipreg.exporting",
    "load": "lipreg.result",
    "maps": "lipreg.function_maps",
    "register": "lipreg.pair",
    "register_phases": "lipreg.phases",
    "inpaint": "lipreg.tasks",
    "upscale": "lipreg.tasks",
    "sdf": "lipreg.tasks",
}

__all__ = ["InputError", "LipregError", "RegistrationError", *_LAZY]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lipreg' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return __all__
