"""The scans that a user gives with a saved transform, checked to be its own."""

from lipreg.anatomy.fingerprint import LEAST_AGREEMENT, agreement, fingerprint
from lipreg.api.result import OTHER_SIDE, Result
from lipreg.errors import InputError
from lipreg.fields.sampling import values_at
from lipreg.geometry import Volume, scattered


def own_scans(result: Result, given: dict[str, Volume]) -> dict[str, Volume]:
    """By side, with the axes of the transform's grids."""
    masks, scans = {"fixed": result.fixed_mask, "moving": result.moving_mask}, {}
    for side, image in given.items():
        result.check_drawn_on(image.grid.provenance, side, f"the image given as {side}")
        scans[side] = image.oriented(masks[side].grid.direction)
        if not scans[side].grid.matches(masks[side].grid):
            raise InputError(
                f"the {side} image is not on the grid that this transform was fitted to"
            )

    def likeness(image: Volume, side: str) -> float:
        if not (result.fingerprints and image.grid.matches(masks[side].grid)):
            return 0.0
        return agreement(fingerprint(image, masks[side]), result.fingerprints[side])

    for side, image in scans.items() if result.fingerprints else ():
        own, other = likeness(image, side), likeness(image, OTHER_SIDE[side])
        if other > max(own, LEAST_AGREEMENT):
            raise InputError(f"the images are swapped: the one given as {side} is the other scan")
        if own < LEAST_AGREEMENT:
            raise InputError(f"the {side} image is not the scan that this transform was fitted to")
    if not result.fingerprints and len(scans) == 2 and _align_when_swapped(result, scans):
        raise InputError("the images are swapped: this transform aligns them the other way round")
    return scans


def _align_when_swapped(result: Result, scans: dict[str, Volume]) -> bool:
    """The only sign in a transform that was saved without fingerprints."""
    if not result.fixed_grid.matches(result.moving_grid):
        return False
    starts = scattered(result.fixed_mask)
    ends = result.deformation.forward(starts)
    given, swapped = (
        (values_at(scans[side], starts) - values_at(scans[other], ends)).std()
        for side, other in OTHER_SIDE.items()
    )
    return bool(swapped < 0.8 * given)
