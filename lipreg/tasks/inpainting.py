"""Fills the missing pixels of a picture or a volume."""

from dataclasses import replace
from typing import Unpack

import numpy as np

from lipreg.cores import sharing_cores
from lipreg.errors import InputError
from lipreg.tasks.interpolation import Prior
from lipreg.tasks.raster import Raster, Source, read_matching, read_raster
from lipreg.tasks.restoration import DEFAULTS, REFINED_DEFAULTS, Network, Restoration, restore
from lipreg.tasks.samples import Estimate, Samples
from lipreg.tasks.training import Options, complete

PICTURE_PRIOR = Prior(
    edge=0.02, power=2.5, diagonal=0.3, passes=10, tension=0.03, rounds=6, iterations=20
)
VOLUME_PRIOR = replace(PICTURE_PRIOR, passes=4, rounds=3, iterations=12)


@sharing_cores()
def inpaint(
    image: Source,
    mask: Source,
    *,
    network: Network = "ffn",
    budget: float | Estimate = "band-limit",
    refine: bool = True,
    **options: Unpack[Options],
) -> Restoration:
    """Fill `image` where `mask` is nonzero. The other pixels come back unchanged.

    Args:
        image: a (rows, columns[, channels]) array, a picture file, or a volume in any form that
            `lipreg.register` takes. What lies under the mask is never used.
        budget: K in the image's values per pixel or per mm, or the estimate to take it from.
        refine: False gives the network's own values, without the edge-aware refinement.
    """
    options = complete(options, REFINED_DEFAULTS if refine else DEFAULTS)
    raster = read_raster(image, "image")
    missing = _marked(read_matching(mask, raster, "mask"))
    if not missing.any() or missing.all():
        amount = "every" if missing.any() else "no"
        raise InputError(f"the mask marks {amount} pixel as missing: nonzero means missing")
    samples = Samples(raster, ~missing, (1,) * missing.ndim)
    prior = (VOLUME_PRIOR if raster.grid else PICTURE_PRIOR) if refine else None
    return restore(samples, network=network, budget=budget, prior=prior, options=options)


def _marked(mask: Raster) -> np.ndarray:
    """Where the mask is nonzero. With an alpha channel, where it is also not transparent."""
    nonzero = mask.values != 0
    if nonzero.shape[-1] in (2, 4):
        return nonzero[..., :-1].any(-1) & nonzero[..., -1]
    return np.asarray(nonzero.any(-1))
