"""The ways to fit a field. Each takes a `Problem` and keyword options, and returns a `Fit`."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial

from lipreg.errors import InputError, check_choice
from lipreg.registration.methods.nodeo import fit_nodeo
from lipreg.registration.methods.single import fit_single
from lipreg.registration.methods.siren import fit_siren
from lipreg.registration.methods.stages import fit_stages
from lipreg.registration.problem import Fit

METHODS: dict[str, Callable[..., Fit]] = {
    "lipreg": fit_stages,
    "lipschitz-siren": partial(fit_single, "siren"),
    "lipschitz-ffn": partial(fit_single, "ffn"),
    "siren": fit_siren,
    "nodeo": fit_nodeo,
}
# The others are returned as they were fitted, folds and all, so that they can be studied.
GUARANTEED = {"lipreg"}


def check_options(method: str, options: Iterable[str]) -> None:
    check_choice("method", method, METHODS)
    known = list(inspect.signature(METHODS[method]).parameters)[1:]
    for option in options:
        if option not in known:
            raise InputError(f"method {method} has no option {option}: it takes {', '.join(known)}")
