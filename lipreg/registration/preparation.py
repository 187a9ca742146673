"""From an image and its mask to a scan."""

import numpy as np
import torch

from lipreg.anatomy.airways import with_airways
from lipreg.anatomy.hounsfield import GAS_HU
from lipreg.anatomy.reading import Reading
from lipreg.errors import InputError
from lipreg.fields.filters import blur, coarsened, filled_in, shrunk, upsample
from lipreg.fields.sampling import Sampler
from lipreg.geometry import AXIAL, Grid, Volume, bounding_box
from lipreg.registration.body import MAX_SPACING_MM, see_body, subdivided_to
from lipreg.registration.scan import FINEST_BLUR_MM, FINEST_SPACING_MM, WINDOWS_HU, Scan
from lipreg.registration.tones import Tones, quantile_window

MARGIN_MM = 12.0  # round the mask, for the reach of the coarsest blur
MIN_MASK_ML = 50  # less can be made to match anything
MAX_BOX_LITRES = 600  # a whole adult needs about 400


def prepare(
    reading: Reading,
    region: Volume,
    name: str,
    device: torch.device,
    *,
    axes: np.ndarray = AXIAL,
    window: str = "lungs",
    whole: bool = False,
    more_lung: Volume | None = None,
) -> Scan:
    """A scan of an image and its boolean mask, whose patient lies along `axes`.

    A CT gets the named `window`, and other images their own. With `whole` the scan gets a body,
    if the mask is that body, or is mostly air and so can be its lungs.
    """
    image, offset, missing = reading.source, reading.offset, reading.missing
    if missing:
        region = Volume(region.array > missing.array, region.grid)
        if not region.array.any():
            raise InputError(f"the {name} mask covers only padding, where the image has no data")
    # One orientation for all, so that flipped or permuted files give the very same fit.
    axial, fitted = reading.values.oriented(axes), region.oriented(axes)
    absent = missing and missing.oriented(axes)
    if more_lung and region.marked_ml >= MIN_MASK_ML:  # a smaller mask is a mistake
        fitted = Volume(fitted.array | more_lung.oriented(axes).array, fitted.grid)
    if offset is not None and window == "lungs":
        fitted = with_airways(axial, fitted, offset)
    # A cone beam may show a strip of the other lung, too thin to be found.
    reach = Volume(~absent.array, absent.grid) if absent and reading.is_shaded else fitted
    box = bounding_box(reach, MARGIN_MM)
    values, inside = axial.crop(box), fitted.array[box]
    _check_size(inside, values.grid, name)
    is_lungs = False
    if offset is None:
        low, high = quantile_window(values.array[inside], f"the {name} image inside its mask")
    else:
        low, high = (end + offset for end in WINDOWS_HU[window])
    if offset is not None and window == "lungs":
        sample = values.array[::2, ::3, ::3][inside[::2, ::3, ::3]]
        is_lungs = bool(2 * np.count_nonzero(sample < GAS_HU + offset) > sample.size)
    grid = coarsened(values.grid, FINEST_SPACING_MM)
    windowed = shrunk(values, FINEST_BLUR_MM, grid, device, (low, high)).sub_(low).div_(high - low)
    soft = shrunk(fitted.crop(box), FINEST_BLUR_MM, grid, device)
    if absent and absent.array[box].any():
        share = 1 - shrunk(absent.crop(box), FINEST_BLUR_MM, grid, device)
        windowed = filled_in(windowed / share.clamp(min=0.1), share > 0.5, grid)
    if (fine := subdivided_to(grid, MAX_SPACING_MM)) is not grid:
        windowed, soft, grid = upsample(windowed, grid, fine), blur(soft, grid, 0.0, fine), fine
    body = None
    if whole and (is_lungs or window == "body"):
        mask = Sampler(soft[None], grid)
        body = see_body(axial, absent, Tones.of(reading, name), mask, is_lungs=is_lungs)
    return Scan(
        image,
        region,
        absent.array if absent else None,
        axial.grid,
        values.grid,
        windowed,
        soft,
        grid,
        reading.is_ct,
        reading.is_shaded,
        is_lungs,
        body,
    )


def _check_size(mask: np.ndarray, grid: Grid, name: str) -> None:
    if (millilitres := Volume(mask, grid).marked_ml) < MIN_MASK_ML:
        raise InputError(
            f"the {name} mask holds {millilitres:.2g} ml, and {MIN_MASK_ML} are needed: "
            "is too little in view or in the mask, or is the image's spacing not in mm?"
        )
    if (litres := mask.size * grid.voxel_volume / 1e6) > MAX_BOX_LITRES:
        raise InputError(
            f"the {name} mask spans {litres:.0f} litres, and the limit is {MAX_BOX_LITRES}: "
            "is the image's spacing in mm?"
        )
