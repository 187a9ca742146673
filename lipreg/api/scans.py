"""From images and masks as they were given to scans, and so to what is fitted."""

from collections.abc import Iterator, Sequence

from lipreg.anatomy.lungs import Anatomy
from lipreg.errors import InputError
from lipreg.fields.resample import mask_on
from lipreg.geometry import Volume
from lipreg.io.images import ImageLike, read_volume
from lipreg.nn import choose_device, fitting
from lipreg.registration.methods import GUARANTEED
from lipreg.registration.scan import WINDOWS_HU, Scan, prepare
from lipreg.registration.settings import Settings


def load_scans(
    images: dict[str, Volume], masks: Sequence[ImageLike | None], settings: Settings
) -> Iterator[Scan]:
    """Each named image with its given mask, or with the one found in it, ready for the fit."""
    device, region = choose_device(settings.device), settings.region
    anatomies = {
        name: Anatomy(image, f"{name} image")
        for (name, image), mask in zip(images.items(), masks, strict=True)
        if mask is None and region == "body"
    }
    # The paper's methods never leave their masks.
    is_default = settings.method in GUARANTEED
    # Where nothing is given and lungs show, they lead the fit of the body.
    if (
        is_default
        and len(anatomies) == len(images)
        and all(a.has_lungs for a in anatomies.values())
    ):
        region = "auto"
    for (name, image), given in zip(images.items(), masks, strict=True):
        if given is None:
            anatomy = anatomies.pop(name, None) or Anatomy(image, f"{name} image")
            mask = anatomy.body() if region == "body" else anatomy.lungs()
        else:
            mask = _given_mask(given, image, name)
        window = WINDOWS_HU["body" if region == "body" else "lungs"]
        with fitting(device):
            scan = prepare(image, mask, name, window, device, whole=is_default and region == "auto")
        yield scan


def _given_mask(mask: ImageLike, image: Volume, name: str) -> Volume:
    given = read_volume(mask, name=f"{name} mask")
    region = mask_on(given, image.grid)
    if not region.array.any():
        cause = f"lies outside the {name} image" if given.array.any() else "is empty"
        raise InputError(f"the {name} mask {cause}")
    return region
