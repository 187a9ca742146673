"""The one training loop, for registration and for every other task."""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lipreg.errors import InputError
from lipreg.nn.layers import ProjectedLinear
from lipreg.nn.optimiser import Adam
from lipreg.nn.replay import replay

# Adam's usual memory of a thousand steps is longer than most fits here.
SHORT_RUN_BETAS = (0.9, 0.99)
_PRECISION_LOCK = threading.Lock()
_CALLERS_PRECISION: dict[str, list[str]] = {}  # by type of device, once for each open block


def choose_device(name: str = "auto") -> torch.device:
    """The device called `name`. "auto" is CUDA when it is present, else the CPU."""
    available = ["cpu"] + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if ("cuda:0" if name == "cuda" else str(name)) not in available:
        raise InputError(f"no device {name!r} here: choose from auto, {', '.join(available)}")
    return torch.device(name)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Undo a caller's autocast and TF32, which would round 300 mm to the nearest quarter."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    products = backend.matmul
    # The flag is the process's, so only the first thread in and the last one out may touch it.
    with _PRECISION_LOCK:
        callers = _CALLERS_PRECISION.setdefault(device.type, [])
        callers.append(callers[0] if callers else products.fp32_precision)
        products.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        with _PRECISION_LOCK:
            precision = callers.pop()
            if not callers:
                products.fp32_precision = precision


@contextmanager
def fitting(device: torch.device) -> Iterator[None]:
    """Undo a caller's inference mode, `no_grad` and reduced precision."""
    with torch.inference_mode(False), torch.enable_grad(), full_precision(device):
        if device.type == "cuda":  # torch loads these on first use, which two threads cannot share
            torch.ones(1, 1, device=device).inverse()
        yield


def train(
    network: nn.Module,
    loss: Callable[[Any], Tensor],
    *,
    steps: int,
    learning_rate: float,
    bias_rate: float = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    decay: bool = True,
    amsgrad: bool = False,
    precondition: bool = False,
    batches: Tensor | None = None,
    progress: str | None = None,
) -> list[float]:
    """Minimise `loss(step)` by Adam, and return the loss of each step.

    Biases learn `bias_rate` times as fast as weights. With `decay`, the rate warms up over the
    first twentieth of the steps and then falls to zero along a cosine. `progress` labels a
    progress bar.

    With `precondition`, Adam works in the eigenbases of each matrix's gradients, and projected
    layers move only along their constraint. Small networks then need several times fewer steps.

    Given `batches`, the loss gets `batches[step]` instead of the step. It must then be made of
    tensor operations alone, since on CUDA it is recorded once and replayed, unless preconditioned.
    """
    if steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}")
    named = {name: p for name, p in network.named_parameters() if p.requires_grad}
    parameters = list[Tensor](named.values())
    rates = [learning_rate * (bias_rate if name.endswith("bias") else 1.0) for name in named]
    optimiser = Adam(parameters, rates, betas=betas, amsgrad=amsgrad, precondition=precondition)
    projected = [module for module in network.modules() if isinstance(module, ProjectedLinear)]
    tangents: dict[Tensor, Callable[[Tensor], Tensor]] = {m.weight: m.tangent for m in projected}

    def update(batch: Any, factor: Tensor) -> Tensor:
        value = loss(batch)
        gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
        if precondition:
            pairs = zip(parameters, gradients, strict=True)
            gradients = tuple(tangents[p](g) if p in tangents else g for p, g in pairs)
        optimiser.step(gradients, factor)
        for layer in projected:
            layer.project()
        return value.detach()

    factors = parameters[0].new_tensor([_schedule(n, steps) if decay else 1 for n in range(steps)])
    calls = zip(range(steps) if batches is None else batches, factors, strict=True)
    is_replayed = batches is not None and batches.is_cuda and not precondition
    losses = (replay if is_replayed else starmap)(update, calls)
    return torch.stack(
        list(tqdm(losses, progress, steps, leave=False) if progress else losses)
    ).tolist()


def _schedule(step: int, steps: int) -> float:
    return min(1.0, 20 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2
