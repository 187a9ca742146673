"""The options of a registration."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from lipreg.errors import InputError, check_choice
from lipreg.registration.methods import check_options

REGIONS = ("auto", "lungs", "body")


@dataclass(frozen=True)
class Settings:
    """The options of `register` that do not depend on the pair, checked before any work."""

    method: str = "lipreg"
    budget: float = 2.0
    device: str = "auto"
    seed: int = 0
    region: str = "auto"
    progress: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **keywords: Any) -> "Settings":
        """From keywords as `register` takes them."""
        own = {f.name: keywords.pop(f.name) for f in fields(cls) if f.name in keywords}
        return cls(**own, options=keywords)

    def __post_init__(self) -> None:
        check_options(self.method, self.options)
        check_choice("region", self.region, REGIONS)
        if not (isinstance(self.budget, Real) and 0 < self.budget < math.inf):
            raise InputError(f"the budget must be a positive number, not {self.budget!r}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**63):
            raise InputError(f"the seed must be a whole number, 0 or more, not {self.seed!r}")
