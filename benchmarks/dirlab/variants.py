"""Methods with options, written `siren:penalty=bending:steps=500`, and the sweep over them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from typing import Any

from benchmarks.dirlab.peers import PEERS
from lipreg.budget import ALLOCATIONS
from lipreg.errors import InputError, check_choice
from lipreg.registration.methods import METHODS
from lipreg.registration.settings import Settings

NETWORKS = ("lipschitz-siren", "lipschitz-ffn")


@dataclass(frozen=True)
class Variant:
    method: str
    options: dict[str, Any]

    @classmethod
    def parse(cls, text: str) -> "Variant":
        method, *settings = text.split(":")
        pairs = (setting.partition("=") for setting in settings)
        return cls(method.lower(), {name: _value(value) for name, _, value in pairs})

    def __str__(self) -> str:
        return ":".join([self.method, *(f"{k}={v}" for k, v in sorted(self.options.items()))])

    def with_options(self, **options: Any) -> "Variant":
        return Variant(self.method, self.options | options)

    def check(self) -> None:
        check_choice("method", self.method, [*METHODS, *PEERS])
        if self.method not in PEERS:
            Settings.of(method=self.method, **self.options)
        elif self.options:
            raise InputError(f"{self.method} takes no options")
        elif find_spec(PEERS[self.method][1]) is None:
            raise InputError(f'{self.method} is not installed: pip install ".[peers]"')


def sweep(
    bases: Sequence[Variant], layers: Sequence[str], k_mins: Sequence[float]
) -> list[Variant]:
    """Each base with every allocation and K_min, and with every layer unless it names its own."""
    shares: list[dict[str, Any]] = [{"allocation": name} for name in ALLOCATIONS[:2]]
    shares += [{"allocation": name, "k_min": k} for name, k in product(ALLOCATIONS[2:], k_mins)]
    return [
        base.with_options(layer=layer, **share)
        for base in bases
        for layer in ([base.options["layer"]] if "layer" in base.options else layers)
        for share in shares
    ]


def _value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
