"""The voxels of a CT that hold no data."""

import numpy as np

from lipreg.anatomy.hounsfield import NO_DATA_HU
from lipreg.anatomy.morphology import erode, spanned
from lipreg.geometry import Volume, voxels_in

# An image starts abruptly if this share of its first slice differs so much from the blank ones.
ABRUPT_SHARE, ABRUPT_HU = 0.1, 700
# A round view cuts the patient if this share of its surface is that far from the padding.
CUT_SHARE, CUT_HU = 0.04, 500
# Tissue beyond a view can make its edge glare. If this share of the edge is that far above the
# padding, a rim of this width is no data, and nor is the dark into which the tissue then fades.
GLARE_SHARE, GLARE_HU, GLARE_MM = 0.15, 1300, 14.0
STREAK_MM = 3.0  # what is thinner than twice this is no tissue
SLICES = 16  # enough to outline a view
# A view is round if this share of its outline lies within so many voxels of a circle.
ON_CIRCLE, OFF_CIRCLE_VOXELS, LEAST_OUTLINE = 0.5, 0.7, 60
IN_CIRCLE = 0.99  # and if the circle holds this share of the data
ON_CYLINDER = 0.5  # the share of its length for which its side runs; a head is round but tapers
EDGE_MM = 1.2  # resampling blurs the edge by this
TRIALS = 60  # circles through three points of the outline


def padding(volume: Volume, offset: float) -> np.ndarray | None:
    """The voxels that hold no data, or None if there are none.

    These are values far below air, the constant surround of a round view that cuts the patient,
    and constant slices at an end of the array that do so. Other air that was clipped is data.
    """
    if (missing := _beyond_round_view(volume, offset)) is None:
        missing = np.zeros(volume.array.shape, bool)
    if not volume.array.min() > offset + NO_DATA_HU:
        # Against a whole number, an array of integers is compared without a conversion.
        missing |= ~(volume.array > round(offset + NO_DATA_HU))
    for axis in range(3):
        for step in (1, -1):
            slices, flags = (np.moveaxis(a, axis, 0)[::step] for a in (volume.array, missing))
            flags[: _blank_slices(slices, flags)] = True
    return missing if missing.any() else None


def _beyond_round_view(volume: Volume, offset: float) -> np.ndarray | None:
    array = volume.array
    corners, counts = np.unique(array[np.ix_(*[(0, -1)] * 3)], return_counts=True)
    pad = corners[counts.argmax()]
    if counts.max() < 4 or not NO_DATA_HU < pad - offset < -ABRUPT_HU:
        return None
    for axis in range(3):
        slices, spacing = np.moveaxis(array, axis, 0), np.delete(volume.grid.spacing, axis)
        disc = _disc(slices, pad, spacing)
        if (
            disc is not None
            and (beyond := _beyond_cylinder(slices, pad, disc, spacing)) is not None
        ):
            return np.moveaxis(beyond, 0, axis)
    return None


def _disc(slices: np.ndarray, pad: float, spacing: np.ndarray) -> np.ndarray | None:
    """The pixels in the circle at which the slices' data end, if they end at one."""
    shadow = (slices[:: max(len(slices) // SLICES, 1)] != pad).any(0)
    ends = []
    for lines, order in ((shadow, [0, 1]), (shadow.T, [1, 0])):
        first, last = lines.argmax(0), len(lines) - 1 - lines[::-1].argmax(0)
        for end, free in ((first - 0.5, ~lines[0]), (last + 0.5, ~lines[-1])):
            (hit,) = (lines.any(0) & free).nonzero()
            ends.append(np.c_[end[hit], hit][:, order])
    if len(outline := np.concatenate(ends) * spacing) < LEAST_OUTLINE:
        return None
    terms, squares = np.c_[2 * outline, np.ones(len(outline))], (outline**2).sum(1)

    def circle(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Which of the outline lies on the circle nearest to some of it; its centre and radius."""
        solution = np.linalg.lstsq(terms[rows], squares[rows])[0]
        centre, radius = solution[:2], max(solution[2] + solution[:2] @ solution[:2], 0) ** 0.5
        off = np.abs(np.linalg.norm(outline - centre, axis=1) - radius)
        return off < OFF_CIRCLE_VOXELS * spacing.max(), centre, radius

    triples = np.random.default_rng(0).integers(len(outline), size=(TRIALS, 3))
    on, centre, radius = circle(max((circle(rows)[0] for rows in triples), key=np.count_nonzero))
    # A straight edge is a circle too, but one far larger than the image.
    if on.mean() < ON_CIRCLE or radius > max(shadow.shape * spacing):
        return None
    pixels = np.moveaxis(np.indices(shadow.shape), 0, -1) * spacing
    beyond = np.linalg.norm(pixels - centre, axis=-1) - radius
    return beyond < -EDGE_MM if np.mean(beyond[shadow] < 0) > IN_CIRCLE else None


def _beyond_cylinder(
    slices: np.ndarray, pad: float, disc: np.ndarray, spacing: np.ndarray
) -> np.ndarray | None:
    """What lies outside the `disc`, or before the data start abruptly along the axis."""
    data, size, one = slices != pad, len(slices), np.ones(2, int)
    # Resampling leaves one voxel that is half padding, so the next one tells.
    inner = erode(disc, one)
    ring = slices[:, inner > erode(inner, one)][data.any((1, 2))]
    heights = np.count_nonzero(ring != pad, 0)
    if not heights.any() or np.median(heights[heights > 0]) < ON_CYLINDER * len(ring):
        return None
    cuts = [ring.ravel() > pad + CUT_HU]
    beyond = np.repeat(~disc[None], size, 0)
    for step in (1, -1):
        first = data[::step].argmax(0)
        second = np.take_along_axis(slices[::step], np.minimum(first + 1, size - 1)[None], 0)[0]
        cuts.append((second > pad + CUT_HU)[first > 0])
        blank = np.where(
            (second > pad + CUT_HU) & (first > 0), first + 1, data[::step].any((1, 2)).argmax()
        )
        beyond[::step] |= np.arange(size)[:, None, None] < blank
    if np.concatenate(cuts).mean() < CUT_SHARE:
        return None
    if np.mean(ring > pad + GLARE_HU) > GLARE_SHARE:
        solid = erode(slices > pad + CUT_HU, np.array([0, *voxels_in(STREAK_MM, spacing)]))
        beyond |= ~(erode(disc, voxels_in(GLARE_MM, spacing)) & spanned(solid, (1, 2)))
    return beyond


def _blank_slices(slices: np.ndarray, missing: np.ndarray) -> int:
    """How many constant slices come first, if the image then starts abruptly."""
    blank = None
    for count, (plane, absent) in enumerate(zip(slices, missing, strict=True)):
        values = plane[~absent].astype(np.float32)
        if not values.size:
            continue
        blank = values[0] if blank is None else blank
        if (values != blank).any():
            return count if np.mean(np.abs(values - blank) > ABRUPT_HU) > ABRUPT_SHARE else 0
    return 0
