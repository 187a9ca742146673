"""The options, the regularisers and the fit that the three tasks share."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypedDict, get_args

import numpy as np
import torch
from torch import Tensor

from lipreg.budget import Allocation
from lipreg.errors import InputError
from lipreg.nn import Layer, LipschitzNetwork, choose_device, train
from lipreg.nn.training import SHORT_RUN_BETAS
from lipreg.tasks.field import Field

Regulariser = Literal["features", "tv"]


class Options(TypedDict, total=False):
    """Keyword options of every task. docs/tasks.md explains them."""

    layer: Layer
    allocation: Allocation
    k_min: float | None
    width: int
    depth: int
    steps: int
    batch: int
    learning_rate: float
    regulariser: Regulariser | None
    weight: float
    seed: int
    device: str
    progress: bool
    watch: Callable[[int, Field], None] | None


_COMMON = Options(
    k_min=None, regulariser=None, weight=1e-3, seed=0, device="auto", progress=False, watch=None
)
# name: (lowest, highest)
_LIMITS = {
    "width": (2, 4096),
    "depth": (2, 64),
    "steps": (1, 10**7),
    "batch": (4, 1 << 20),
    "seed": (0, 2**63 - 1),
}


def complete(given: Options, defaults: Options) -> Options:
    """The options that were given, checked, and the defaults for the rest."""
    if unknown := sorted(set(given) - Options.__optional_keys__):
        raise InputError(f"unknown option {unknown[0]!r}")
    options = _COMMON | defaults | given
    for name, (low, high) in _LIMITS.items():
        value = options.get(name)
        if not isinstance(value, int) or not low <= value <= high:
            raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value}")
    if not (0 < options["learning_rate"] <= 1 and 0 <= options["weight"] < math.inf):
        raise InputError("the learning rate must lie in (0, 1], and the weight be finite and ≥ 0")
    if options["regulariser"] not in (None, *get_args(Regulariser)):
        raise InputError(f"unknown regulariser {options['regulariser']!r}: choose features or tv")
    if "weight" in given and options["regulariser"] is None:
        raise InputError("a weight needs a regulariser: choose features or tv")
    return options


def new_field(
    design: dict[str, Any], options: Options, *, box: np.ndarray, offset: np.ndarray, scale: float
) -> Field:
    """An untrained field. `design` holds the network's arguments that `options` does not."""
    shared = ("layer", "allocation", "k_min", "width", "depth")
    design = design | {name: options.get(name) for name in shared}
    design |= {"inputs": box.shape[1], "outputs": len(offset)}
    network = LipschitzNetwork(**design, generator=torch.Generator().manual_seed(options["seed"]))
    return Field(network.to(choose_device(options["device"])), design, box, offset, scale)


def roughness(
    function: Callable[[Tensor], Tensor], points: Tensor, *, step: float, generator: torch.Generator
) -> Tensor:
    """The mean of ‖g(x + step d) - g(x)‖ over (N, D) points x and random unit vectors d."""
    directions = torch.randn(points.shape, generator=generator).to(points.device)
    moved = points + step * torch.nn.functional.normalize(directions, dim=1)
    here, there = function(torch.cat([points, moved])).chunk(2)
    return (there - here).norm(dim=1).mean()


def fit(
    field: Field,
    data_loss: Callable[[], Tensor],
    options: Options,
    *,
    step: float,
    precondition: bool,
) -> list[float]:
    """Train in place. The regulariser probes over a distance `step`, in the user's units."""
    generator = torch.Generator().manual_seed(options["seed"])
    probed = field.network[:-1] if options["regulariser"] == "features" else field.network
    low, high = field.normalised(field.box)

    def loss(index: int) -> Tensor:
        if options["watch"]:
            options["watch"](index, field)
        if options["regulariser"] is None:
            return data_loss()
        uniform = torch.rand(options["batch"] // 4, len(low), generator=generator)
        points = low + uniform.to(field.device) * (high - low)
        penalty = roughness(probed, points, step=step / field.length, generator=generator)
        return data_loss() + options["weight"] * penalty

    return train(
        field.network,
        loss,
        steps=options["steps"],
        learning_rate=options["learning_rate"],
        betas=SHORT_RUN_BETAS if precondition else (0.9, 0.999),
        precondition=precondition,
        progress="fitting" if options["progress"] else None,
    )
