"""The one training loop, for registration and for every other task."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from tqdm.auto import trange

from lipreg.errors import InputError
from lipreg.nn.layers import ProjectedLinear


def choose_device(name: str = "auto") -> torch.device:
    """The device called `name`. "auto" is CUDA when it is present, else the CPU."""
    available = ["cpu"] + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if ("cuda:0" if name == "cuda" else str(name)) not in available:
        raise InputError(f"no device {name!r} here: choose from auto, {', '.join(available)}")
    return torch.device(name)


@contextmanager
def fitting(device: torch.device) -> Iterator[None]:
    """Undo a caller's inference mode, `no_grad` and autocast, under which no fit can run."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def train(
    network: nn.Module,
    loss: Callable[[int], Tensor],
    *,
    steps: int,
    learning_rate: float,
    decay: bool = True,
    amsgrad: bool = False,
    progress: str | None = None,
) -> list[float]:
    """Minimise `loss(step)` by Adam, and return the loss of each step.

    With `decay`, the rate warms up over the first twentieth of the steps and then falls to zero
    along a cosine. `progress` labels a progress bar.
    """
    if steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    optimiser = torch.optim.Adam(network.parameters(), learning_rate, amsgrad=amsgrad, fused=True)
    projected = [module for module in network.modules() if isinstance(module, ProjectedLinear)]
    losses = []
    for step in trange(steps, desc=progress, disable=progress is None, leave=False):
        if decay:
            warm_up = min(1.0, 20 * (step + 1) / steps)
            factor = warm_up * (1 + math.cos(math.pi * step / steps)) / 2
            optimiser.param_groups[0]["lr"] = learning_rate * factor
        optimiser.zero_grad()
        value = loss(step)
        value.backward()
        optimiser.step()
        for layer in projected:
            layer.project()
        losses.append(value.detach())
    return torch.stack(losses).tolist()
