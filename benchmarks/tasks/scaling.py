"""Scaling a plain SIREN's initial weights, against its layers' norms (the paper's figure 7)."""

import math
from itertools import pairwise

import numpy as np
import torch
from skimage.metrics import peak_signal_noise_ratio
from torch import nn

from benchmarks.tasks.common import CELEBA, Run, fit_unconstrained, random_mask
from lipreg.nn import Sine, component_bounds, lipschitz_bound

OMEGA = 30


def weight_scaling(run: Run) -> None:
    pictures = run.pictures(CELEBA, 10) if run.full else run.pictures((96, 96), 4)
    width, steps = (256, 5000) if run.full else (96, 400)
    rows = []
    for name, picture in pictures.items():
        missing = random_mask(picture)
        for alpha in np.linspace(1, 4, 16 if run.full else 4).round(1):
            network = _siren(width, picture.shape[-1], alpha)
            before = _norms(network, "before")
            image = fit_unconstrained(network, picture, missing, steps=steps, learning_rate=1e-4)
            scores = {
                label: peak_signal_noise_ratio(picture[part] / 255, image[part] / 255, data_range=1)
                for label, part in (("known", ~missing), ("missing", missing))
            }
            rows.append({"picture": name, "α": alpha} | scores | before | _norms(network, "after"))
    table = run.table(rows).drop(columns="picture").groupby("α").mean()
    panels = {
        "PSNR": table[["known", "missing"]],
        "spectral norm": table.filter(like="layer"),
        "Lipschitz bound": table.filter(like="network"),
    }
    run.plot(panels, marker="o")


def _siren(width: int, channels: int, alpha: float) -> nn.Sequential:
    """Three sine layers with Sitzmann's initial weights times α, and a linear output."""
    torch.manual_seed(0)
    parts: list[nn.Module] = []
    for inputs, outputs in pairwise((2, width, width, width, channels)):
        linear = nn.Linear(inputs, outputs)
        reach = math.sqrt(6 / inputs) / OMEGA if parts else 1 / inputs
        reach *= alpha if outputs == width else 1
        nn.init.uniform_(linear.weight, -reach, reach)
        parts += [linear, Sine(OMEGA)]
    return nn.Sequential(*parts[:-1])


def _norms(network: nn.Sequential, when: str) -> dict[str, float]:
    norms = list(component_bounds(network).values())[::2]
    layers = {f"layer {number} {when}": norm for number, norm in enumerate(norms, 1)}
    return layers | {f"network {when}": lipschitz_bound(network)}
