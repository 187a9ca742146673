"""An image from its `Samples`, and a network that describes it under a budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from tqdm.auto import tqdm

from lipreg.cores import in_parallel
from lipreg.errors import InputError
from lipreg.fields.sampling import as_tensor
from lipreg.geometry import Box
from lipreg.nn import LipschitzNetwork, choose_device, fitting
from lipreg.nn.layers import ConstrainedLinear
from lipreg.tasks.field import Field, half_length
from lipreg.tasks.interpolation import Prior, interpolate_along_edges
from lipreg.tasks.raster import Raster
from lipreg.tasks.samples import Estimate, Samples
from lipreg.tasks.training import Options, fit, new_field

Network = Literal["ffn", "siren", "gaussian"]

DEFAULTS = Options(
    layer="projected",
    allocation="all-first",
    width=128,
    depth=3,
    steps=1200,
    batch=1024,
    learning_rate=0.005,
)
# A refined image gives every pixel a value. With no gaps to ring in, the fit can be hurried.
REFINED_DEFAULTS = DEFAULTS | Options(steps=180, learning_rate=0.02)
_POOL = 1 << 21


@dataclass(frozen=True, eq=False)
class Restoration(Raster):
    """`array` has the input's type, and lies on `grid` if it is a volume.

    `field` is the fitted network, and `budget` its K, in the image's values per input pixel or
    per mm. K bounds the field, and not the refined `array`.
    """

    field: Field
    budget: float
    losses: list[float]


def restore(
    samples: Samples,
    *,
    network: Network,
    budget: float | Estimate,
    prior: Prior | None,
    options: Options,
) -> Restoration:
    """With a `prior`, the network is fitted to the refined image. Else its values are the image."""
    image, box = samples.image, samples.box()
    resolution = samples.resolution(capacity=options["width"] ** 2)
    slope_unit = samples.scale / half_length(box)
    # A flat image has no slope to allow, but a network needs some budget.
    limit = samples.budget(budget) or slope_unit
    with fitting(choose_device(options["device"])):
        design = _design(network, box.shape[1], half_length(box) / resolution, options)
        design["budget"] = limit / slope_unit
        field = new_field(design, options, box=box, offset=samples.offset, scale=samples.scale)
        if prior:
            values = _assemble(partial(_refined, samples, prior, field.device), samples, options)
            losses = _fit(field, samples, values, resolution, options)
        else:
            losses = _fit(field, samples, None, resolution, options)
            values = _assemble(partial(_evaluated, samples, field), samples, options)
    array = values.reshape(samples.shape + image.array.shape[len(samples.shape) :])
    step = 1 / np.array(samples.factors)
    grid = image.grid and image.grid.subgrid((step - 1) / 2, step, samples.shape)
    return Restoration(array, grid, field, limit, losses)


def _design(network: Network, axes: int, samples: float, options: Options) -> dict[str, Any]:
    """Frequencies, for a network that resolves `samples` along a unit of its input."""
    # Amplitudes grow as frequencies fall, so a wider range than this trains poorly.
    cycles = samples * torch.logspace(-0.75, 0, options["width"])
    rates = 2 * math.pi * 0.15 * cycles
    match network:
        case "ffn":
            generator = torch.Generator().manual_seed(options["seed"])
            directions = torch.randn(options["width"], axes, generator=generator)
            lengths = 0.24 * cycles / directions.norm(dim=1)
            return {"activation": "relu", "fourier": directions * lengths[:, None]}
        case "siren":
            return {"activation": "sine", "frequency": rates, "hidden_frequency": 5.0}
        case "gaussian":
            return {"activation": "gaussian", "frequency": rates, "hidden_frequency": 10.0}
    raise InputError(f"unknown network {network!r}: choose from {', '.join(get_args(Network))}")


def _fit(
    field: Field, samples: Samples, refined: np.ndarray | None, resolution: float, options: Options
) -> list[float]:
    """Minimise the squared error of the field's block means, or of its pixels in `refined`."""
    rng, known = np.random.default_rng(options["seed"]), samples.known
    if refined is None:
        # Deep in a hole the first guess stands in for data, or the network would ring there.
        usable = known if known.all() else known | ~ndimage.maximum_filter(known, 7)
        pool = np.flatnonzero(usable)
        pool = pool if len(pool) <= _POOL else rng.choice(pool, _POOL)
        pixels = np.stack(np.unravel_index(pool, known.shape), 1)
        targets = samples.filled[tuple(pixels.T)] * (samples.bulk / samples.scale)
        pixels, block = pixels * samples.factors, np.argwhere(np.ones(samples.factors))
    else:
        count = min(options["steps"] * options["batch"] * 4, _POOL)
        pixels = rng.integers(samples.shape, size=(count, known.ndim))
        targets = (refined[tuple(pixels.T)] - samples.offset) / samples.scale
        block = np.zeros((1, known.ndim), int)
    points = field.normalised(samples.positions(pixels))
    places = field.normalised(samples.positions(block))
    places, values = places - places[0], as_tensor(targets, field.device)
    blocks = max(options["batch"] // len(block), 1)

    def loss() -> Tensor:
        chosen = torch.from_numpy(rng.integers(len(points), size=blocks))
        means = field.network(points[chosen, None] + places).mean(1)
        return (means - values[chosen]).square().mean()

    centres = torch.from_numpy(rng.integers(len(points), size=options["width"]))
    _initialise(field.network, points[centres])
    return fit(field, loss, options, step=resolution / 2, precondition=refined is not None)


@torch.no_grad()
def _initialise(network: LipschitzNetwork, points: Tensor) -> None:
    """Centre each first unit on one of the points, and start the output near the image's mean."""
    first, *_, last = network
    if isinstance(first, ConstrainedLinear):
        first.bias.sub_((first.matrix() * points).sum(1))
    assert isinstance(last, ConstrainedLinear)
    last.weight.mul_(0.1)
    last.bias.sub_(network(points).mean(0))


def _assemble(
    estimate: Callable[[Box, Box], np.ndarray], samples: Samples, options: Options
) -> np.ndarray:
    """The (*shape, C) result in the input's type, tile by tile so that memory stays small."""
    source = samples.image.values
    inpainting = samples.shape == samples.image.shape
    result = (
        source.copy() if inpainting else np.empty(samples.shape + source.shape[-1:], source.dtype)
    )
    tiles = list(samples.tiles())

    def fill(boxes: tuple[Box, Box]) -> None:
        core, tile = boxes
        if not inpainting:
            result[samples.enlarged(core)] = _cast(estimate(core, tile), source.dtype)
        elif not samples.known[core].all():
            values = _cast(estimate(core, tile).clip(samples.low, samples.high), source.dtype)
            np.copyto(result[core], values, where=~samples.known[core][..., None])
        bar.update()

    with tqdm(None, "refining", len(tiles), leave=False, disable=not options["progress"]) as bar:
        in_parallel(fill, tiles)
    return result


def _evaluated(samples: Samples, field: Field, core: Box, _: Box) -> np.ndarray:
    return field(samples.positions(np.moveaxis(np.mgrid[samples.enlarged(core)], 0, -1)))


def _refined(
    samples: Samples, prior: Prior, device: torch.device, core: Box, tile: Box
) -> np.ndarray:
    coarse, known = (
        as_tensor(np.moveaxis(values, -1, 0), device)
        for values in (samples.filled[tile], samples.known[tile][..., None])
    )
    values = interpolate_along_edges(
        coarse, known, samples.factors, spacing=samples.image.spacing / samples.factors, prior=prior
    )
    inner = values.movedim(0, -1)[samples.enlarged(core, tile)]
    return inner.cpu().numpy() * samples.bulk + samples.offset


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind != "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)
