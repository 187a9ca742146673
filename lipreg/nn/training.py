"""The one training loop, for registration and for every other task."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector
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
    bias_rate: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    decay: bool = True,
    amsgrad: bool = False,
    progress: str | None = None,
) -> list[float]:
    """Minimise `loss(step)` by Adam, and return the loss of each step.

    Biases learn `bias_rate` times as fast as weights. With `decay`, the rate warms up over the
    first twentieth of the steps and then falls to zero along a cosine. `progress` labels a
    progress bar.
    """
    if steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    named = {name: p for name, p in network.named_parameters() if p.requires_grad}
    parameters, sizes = list(named.values()), [p.numel() for p in named.values()]
    rates = learning_rate * parameters_to_vector(
        torch.full_like(p, bias_rate if name.endswith("bias") else 1.0) for name, p in named.items()
    )
    # Adam is written out on one flat vector because `torch.optim` imports torch's compiler,
    # which takes half as long as a whole registration.
    mean, square, ceiling = rates.new_zeros(3, len(rates))
    projected = [module for module in network.modules() if isinstance(module, ProjectedLinear)]
    losses = []
    for step in trange(steps, desc=progress, leave=False) if progress else range(steps):
        value = loss(step)
        losses.append(value.detach())
        gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([part.flatten() for part in gradients])
            mean.lerp_(gradient, 1 - betas[0])
            square.lerp_(gradient.square_(), 1 - betas[1])
            spread = torch.maximum(ceiling, square, out=ceiling) if amsgrad else square
            update = mean * rates / (spread / (1 - betas[1] ** (step + 1))).sqrt_().add_(1e-8)
            factor = (_schedule(step, steps) if decay else 1.0) / (1 - betas[0] ** (step + 1))
            for parameter, part in zip(parameters, update.split_with_sizes(sizes), strict=True):
                parameter.sub_(part.view_as(parameter), alpha=factor)
        for layer in projected:
            layer.project()
    return torch.stack(losses).tolist()


def _schedule(step: int, steps: int) -> float:
    return min(1.0, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2
