"""Edge-aware interpolation of known block means, on (C, *shape) tensors in 2D or 3D."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from lipreg.fields.solver import conjugate_gradients

type Window = tuple[slice, ...]


@dataclass(frozen=True)
class Prior:
    """The energy Σ w (bend² + `tension` slope²), over pixels and their 4 or 9 grid directions.

    A direction's weight is w = (1 + (slope / `edge`)²)^-`power` / length², times `diagonal` off the
    axes, with the squared slope averaged by `passes` box filters. So values spread along edges and
    not across them.
    """

    edge: float
    power: float
    diagonal: float
    passes: int
    tension: float
    rounds: int
    iterations: int


def resize(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    return interpolate(values[None], shape, mode=mode)[0]


def fill(values: Tensor, known: Tensor) -> Tensor:
    """A smooth first guess, coarse to fine, wherever the (1, *shape) weights `known` are 0."""
    if known.all():
        return values
    half = [(size + 1) // 2 for size in known.shape[1:]]
    weights = interpolate(known[None], half, mode="area")[0]
    means = interpolate((values * known)[None], half, mode="area")[0] / weights.clamp(min=1e-30)
    guess = resize(fill(means, weights), tuple(known.shape[1:]))
    for _ in range(3):
        guess = _blur(values.where(known > 0, guess), 1)
    return values.where(known > 0, guess)


def interpolate_along_edges(
    coarse: Tensor, known: Tensor, factors: tuple[int, ...], *, spacing: np.ndarray, prior: Prior
) -> Tensor:
    """The image u of least energy whose block means are `coarse` where `known`.

    u has `factors` times the pixels, `spacing` apart. Each round takes the weights from the
    present image, then conjugate-gradient steps that leave the known means alone.
    """
    shape = tuple(coarse.shape[1:])
    blocks = _Blocks(shape, tuple(n * factor for n, factor in zip(shape, factors, strict=True)))
    image = resize(coarse, blocks.fine)
    blocks.split(image).add_(blocks.spread(coarse) - blocks.mean(image))
    fixed = blocks.spread(known)
    for _ in range(prior.rounds):
        image += _descent(_Energy(image, spacing, prior), image, fixed, blocks)
    return image


def _descent(energy: "_Energy", image: Tensor, fixed: Tensor, blocks: "_Blocks") -> Tensor:
    """The change of `image` that lowers the energy most, and leaves the `fixed` means alone."""
    freedom = 1 / energy.stiffness
    pinned = fixed / blocks.mean(freedom)

    def precondition(residual: Tensor) -> Tensor:
        # Dropping the part that the known means hold keeps rounding errors from growing.
        blocks.split(residual).sub_(blocks.mean(residual * freedom) * pinned)
        return residual * freedom

    residual = -energy.gradient(image)
    return conjugate_gradients(energy.gradient, residual, precondition, energy.prior.iterations)


@dataclass(frozen=True)
class _Blocks:
    """Views in which each axis is split into (block, place in the block)."""

    coarse: tuple[int, ...]
    fine: tuple[int, ...]

    def split(self, fine: Tensor) -> Tensor:
        pairs = zip(self.coarse, self.fine, strict=True)
        return fine.view(-1, *(size for few, many in pairs for size in (few, many // few)))

    def spread(self, coarse: Tensor) -> Tensor:
        return coarse.reshape(-1, *(size for few in self.coarse for size in (few, 1)))

    def mean(self, fine: Tensor) -> Tensor:
        return self.split(fine).mean(tuple(range(2, 2 * len(self.fine) + 1, 2)), keepdim=True)


class _Energy:
    """A `Prior` with the weights that one image gives it."""

    def __init__(self, image: Tensor, spacing: np.ndarray, prior: Prior) -> None:
        self.prior = prior
        self.links: list[tuple[Window, Window, Tensor, Tensor]] = []
        self.stiffness = torch.full_like(image[:1], 1e-12)
        offsets = [o for o in product((-1, 0, 1), repeat=len(spacing)) if np.abs(o).sum() < 3]
        for offset in offsets[: len(offsets) // 2]:
            here, there = _window(offset), _window(tuple(-step for step in offset))
            squared_length = float(np.square(offset * spacing / spacing.min()).sum())
            jumps = (image[here] - image[there]).square_().mean(0, keepdim=True)
            slopes = _blur(jumps, prior.passes) / (squared_length * prior.edge**2)
            weight = slopes.log1p_().mul_(-prior.power).exp_()
            weight *= prior.diagonal ** (np.count_nonzero(offset) - 1) / squared_length
            bend_weight = (weight[here] * weight[there]).sqrt_()
            self.links.append((here, there, prior.tension * weight, bend_weight))
            self.stiffness[here].add_(weight)
            self.stiffness[there].add_(weight)

    def gradient(self, image: Tensor) -> Tensor:
        """Half the gradient of the energy."""
        total = torch.zeros_like(image)
        for here, there, slope_weight, bend_weight in self.links:
            slope = image[here] - image[there]
            bend = slope[here] - slope[there]
            force = slope.mul_(slope_weight)
            force[here].addcmul_(bend, bend_weight)
            force[there].addcmul_(bend, bend_weight, value=-1)
            total[here].add_(force)
            total[there].sub_(force)
        return total


def _window(offset: tuple[int, ...]) -> Window:
    return (slice(None), *(slice(max(step, 0), -1 if step < 0 else None) for step in offset))


def _blur(values: Tensor, passes: int) -> Tensor:
    """Box filters three pixels wide, with the border repeated."""
    for _, axis in product(range(passes), range(1, values.ndim)):
        rows = values.movedim(axis, 0)
        sums = rows.clone()
        sums[1:].add_(rows[:-1])
        sums[:-1].add_(rows[1:])
        sums[0].add_(rows[0])
        sums[-1].add_(rows[-1])
        values = sums.movedim(0, axis)
    return values / 3 ** (passes * (values.ndim - 1))
