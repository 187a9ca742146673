"""Morphology on boolean arrays, by shifted slices. SciPy's would add a tenth to a command."""

import numpy as np
from scipy import ndimage


def components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels and the voxel count of each, which is 0 for the background."""
    labels, count = ndimage.label(mask, output=np.intp)
    return labels, np.bincount(labels[mask], minlength=count + 1)


def box_sums(mask: np.ndarray, window: np.ndarray) -> np.ndarray:
    """How many voxels are set in an odd `window` round each one. Edges repeat outwards."""
    sums = np.pad(mask, [(n // 2, n // 2) for n in window], "edge").astype(np.int16)
    for axis, (size, width) in enumerate(zip(mask.shape, window, strict=True)):
        rows = sums.swapaxes(0, axis)
        total = rows[:size].copy("K")
        for shift in range(1, width):
            total += rows[shift : shift + size]
        sums = total.swapaxes(0, axis)
    return sums


def filled(mask: np.ndarray) -> np.ndarray:
    """`mask` with its holes, several times faster than `ndimage.binary_fill_holes`."""
    result = mask.copy()
    if mask.any():
        axes = set(range(mask.ndim))
        hits = (np.flatnonzero(mask.any(tuple(axes - {axis}))) for axis in sorted(axes))
        box = tuple(slice(hit[0], hit[-1] + 1) for hit in hits)
        labels, _ = ndimage.label(np.pad(~mask[box], 1, constant_values=True))
        result[box] = labels[(slice(1, -1),) * mask.ndim] != labels.flat[0]
    return result


def brightest_near(values: np.ndarray) -> np.ndarray:
    """The largest value in the cube of three voxels round each."""
    for axis in range(values.ndim):
        before, values = values.swapaxes(0, axis), values.copy()
        after = values.swapaxes(0, axis)
        np.maximum(after[1:], before[:-1], out=after[1:])
        np.maximum(after[:-1], before[1:], out=after[:-1])
    return values


def dilate(mask: np.ndarray, steps: np.ndarray, *, within: np.ndarray | None = None) -> np.ndarray:
    """Grow by `steps` voxels along each axis, never across a voxel that is not `within`."""
    grown, allowed = mask.copy(), None if within is None else within | mask
    for step in range(steps.max()):
        # A cube between every two crosses makes a fair ball.
        start = grown.copy()
        for axis in np.flatnonzero(steps > step):
            source = grown.copy() if step % 3 == 1 else start
            before, after = source.swapaxes(0, axis), grown.swapaxes(0, axis)
            after[1:] |= before[:-1]
            after[:-1] |= before[1:]
            if allowed is not None:
                grown &= allowed
    return grown


def erode(mask: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Shrink, but not from the image's border."""
    return ~dilate(~mask, steps)


def closed(mask: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """`mask` with its grooves filled. What touches the border is taken to continue past it."""
    padded = np.pad(mask, [(n, n) for n in steps], "edge")
    return erode(dilate(padded, steps), steps)[tuple(slice(n, -n) for n in steps)]


def spanned(mask: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """`mask`, and all that lies between two parts of it along any of `axes`."""
    found = mask.copy()
    for axis in axes:
        before = np.logical_or.accumulate(mask, axis)
        found |= before & np.flip(np.logical_or.accumulate(np.flip(mask, axis), axis), axis)
    return found
