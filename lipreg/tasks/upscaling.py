"""Super-resolution of a picture, or of a volume's thick slices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np

from lipreg.cores import sharing_cores
from lipreg.errors import InputError
from lipreg.tasks.interpolation import Prior
from lipreg.tasks.raster import Raster, Source, read_raster
from lipreg.tasks.restoration import DEFAULTS, REFINED_DEFAULTS, Network, Restoration, restore
from lipreg.tasks.samples import Estimate, Samples
from lipreg.tasks.training import Options, complete

MAX_FACTOR = 16
PICTURE_PRIOR = Prior(
    edge=0.02, power=1.6, diagonal=1, passes=2, tension=0.3, rounds=5, iterations=20
)
VOLUME_PRIOR = replace(PICTURE_PRIOR, rounds=2, iterations=6)


@sharing_cores()
def upscale(
    image: Source,
    factor: int | Sequence[int] = 4,
    *,
    network: Network = "ffn",
    budget: float | Estimate = "band-limit",
    refine: bool = True,
    **options: Unpack[Options],
) -> Restoration:
    """Split each pixel into a block of finer ones that have its value as their mean.

    Args:
        factor: one number enlarges both axes of a picture, or the coarsest axis of a volume.
            Otherwise one for each axis of the stored image, in x, y, z order.

    The other arguments are those of `inpaint`.
    """
    options = complete(options, REFINED_DEFAULTS if refine else DEFAULTS)
    raster = read_raster(image, "image")
    samples = Samples(raster, np.ones(raster.shape, bool), _factors(factor, raster))
    prior = (VOLUME_PRIOR if raster.grid else PICTURE_PRIOR) if refine else None
    return restore(samples, network=network, budget=budget, prior=prior, options=options)


def _factors(factor: int | Sequence[int], image: Raster) -> tuple[int, ...]:
    """One for each array axis."""
    factors = np.asarray(factor)
    if factors.shape not in ((), image.spacing.shape):
        raise InputError(f"{image.describe()} takes 1 or {len(image.shape)} factors, not {factor}")
    if not np.isin(factors, range(1, MAX_FACTOR + 1)).all() or factors.max() == 1:
        raise InputError(f"the factor must be a whole number from 2 to {MAX_FACTOR}, not {factor}")
    if image.grid and not factors.ndim:
        coarsest = np.argmax(image.spacing > 0.999 * image.spacing.max())
        return tuple(int(factors) if axis == coarsest else 1 for axis in range(3))
    return tuple(map(int, np.broadcast_to(factors, image.spacing.shape)[::-1]))
