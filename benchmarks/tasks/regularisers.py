"""The penultimate-layer regulariser against its rivals, and the error spectrum in training."""

import math
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.tasks.common import CELEBA, Run, fit_unconstrained, means, random_mask
from lipreg.budget import oracle_budget
from lipreg.nn import Gaussian
from lipreg.tasks import Field, error_spectrum, inpaint, roughness

BUMP_WIDTH = 0.1
WEIGHTS = (1e-3, 1e-2, 1e-1)
MULTIPLES = (1, 4, 16)


def comparison(run: Run) -> None:
    """Four-layer Gaussian networks on 10% of the pixels, at three strengths of each remedy."""
    pictures = run.pictures((96, 96), 25 if run.full else 4)
    width, steps = (256, 5000) if run.full else (64, 400)
    rows = []
    for name, picture in pictures.items():
        missing = random_mask(picture, 0.1)
        images = {("none", 0.0): _regularised(picture, missing, "none", 0, width, steps)}
        for kind, weight in product(("features", "tv"), WEIGHTS):
            images[kind, weight] = _regularised(picture, missing, kind, weight, width, steps)
        for multiple in MULTIPLES:
            images["budget", multiple] = inpaint(
                picture,
                missing,
                network="gaussian",
                budget=multiple * oracle_budget(picture, (1, 1)),
                refine=False,
                width=width,
                depth=4,
                steps=steps,
            ).array
        for (kind, strength), image in images.items():
            case = {"picture": name, "remedy": kind, "strength": strength}
            rows.append(case | run.score(np.where(missing[..., None], image, picture), picture))
    table = run.table(rows)
    run.plot(
        {m.upper(): means(table, m, "strength", "remedy") for m in ("psnr", "ssim")}, kind="bar"
    )


def spectrum(run: Run) -> None:
    """The default network's relative error in each band of frequency, as it trains."""
    pictures = run.pictures(CELEBA, 25) if run.full else run.pictures((96, 96), 4)
    steps = 5000 if run.full else 600
    rows = [
        {"picture": name, "step": step, "cycles per pixel": (band + 0.5) / 16, "error": error}
        for name, picture in pictures.items()
        for step, errors in _spectra(picture, steps).items()
        for band, error in enumerate(errors)
    ]
    run.plot({"relative error": means(run.table(rows), "error", "cycles per pixel", "step")})


def _spectra(picture: np.ndarray, steps: int) -> dict[int, np.ndarray]:
    pixels, spectra = np.indices(picture.shape[:2]).transpose(1, 2, 0), {}

    def watch(step: int, field: Field) -> None:
        if step in (steps // 60, steps // 30, steps // 10, steps // 3, steps - 1):
            spectra[step] = error_spectrum(field(pixels), picture)

    inpaint(picture, random_mask(picture), refine=False, steps=steps, watch=watch)
    return spectra


def _regularised(
    picture: np.ndarray, missing: np.ndarray, kind: str, weight: float, width: int, steps: int
) -> np.ndarray:
    generator = torch.manual_seed(0)
    parts: list[nn.Module] = []
    for inputs, outputs in pairwise((2, width, width, width, picture.shape[-1])):
        parts += [nn.Linear(inputs, outputs), Gaussian(1 / (BUMP_WIDTH * math.sqrt(math.e)))]
    network = nn.Sequential(*parts[:-1])
    probed = network[:-1] if kind == "features" else network

    def penalty(points: Tensor) -> Tensor:
        return weight * roughness(probed, points, step=2 / len(picture), generator=generator)

    return fit_unconstrained(
        network,
        picture,
        missing,
        steps=steps,
        learning_rate=2e-3,
        penalty=penalty if weight else None,
    )
