"""Estimates of a Lipschitz budget K from the domain, from data and from signal theory.

Each is in the signal's own units per unit of `spacing`, which has one entry for each spatial axis.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from lipreg.errors import InputError

_SLAB_VALUES = 1 << 20


def strain_budget(*, stretch: float = 3.0, compression: float = 1.0) -> float:
    """The bound on ‖∇u‖₂ that lets lengths grow `stretch`-fold and shrink `compression`-fold.

    Rotation uses up budget too. The default is the strain of 2 at which lung tissue fails.

    >>> strain_budget(), strain_budget(stretch=1.2, compression=2)
    (2.0, 0.5)
    """
    if not (1 <= stretch < math.inf and 1 <= compression < math.inf):
        raise InputError("stretch and compression are ratios of lengths, and at least 1")
    return max(stretch - 1.0, 1 - 1 / compression)


def contrast_budget(contrast: ArrayLike, spacing: ArrayLike) -> float:
    """The slope of a step of `contrast`, one number for each channel, across the finest spacing.

    >>> contrast_budget(1000, (2.5, 0.8, 0.8))  # air to tissue, in HU per mm
    1250.0
    """
    return _magnitude(contrast) / float(_spacing(spacing).min())


def band_limit_budget(value_range: ArrayLike, spacing: ArrayLike) -> float:
    """(π/2) ‖R‖ √Σ 1/s², the steepest that a signal with no frequency above Nyquist's can be.

    `value_range` R holds the peak-to-peak range of each channel.

    >>> round(band_limit_budget([1, 1, 1], (1, 1)), 3)
    3.848
    """
    return math.pi / 2 * _magnitude(value_range) * float(np.linalg.norm(1 / _spacing(spacing)))


def oracle_budget(signal: ArrayLike, spacing: ArrayLike, *, percentile: float = 100) -> float:
    """A percentile of `gradient_norms`: by default the largest, and 99.9 or so for noisy data."""
    if not 0 < percentile <= 100:
        raise InputError(f"the percentile must lie in (0, 100], not {percentile}")
    return float(np.percentile(gradient_norms(signal, spacing), percentile, overwrite_input=True))


def gradient_norms(signal: ArrayLike, spacing: ArrayLike) -> np.ndarray:
    """‖Jacobian‖₂ by central differences at each sample of a (*shape) or (*shape, C) signal."""
    signal, steps = np.asarray(signal), _spacing(spacing)
    shape = signal.shape[: len(steps)]
    if signal.ndim - len(steps) not in (0, 1) or min(shape) < 2 or not signal.size:
        raise InputError(f"a signal of shape {signal.shape} has no slopes along {len(steps)} axes")
    signal = signal.reshape(*shape, -1)
    norms = np.empty(shape, np.float32)
    rows = max(_SLAB_VALUES // signal[0].size, 8)
    for first in range(0, len(signal), rows):
        margin = min(first, 1)
        slab = signal[first - margin : first + rows + 1].astype(np.float64)
        if not np.isfinite(slab).all():
            raise InputError("the signal holds NaN or infinite values")
        slopes = [np.gradient(slab, step, axis=axis) for axis, step in enumerate(steps)]
        jacobians = np.stack(slopes, -1)[margin : margin + rows]
        if signal.shape[-1] == 1:
            squares = np.square(jacobians).sum((-2, -1))
        else:
            squares = np.linalg.eigvalsh(jacobians.mT @ jacobians)[..., -1]
        norms[first : first + rows] = np.sqrt(squares)
    return norms


def _spacing(spacing: ArrayLike) -> np.ndarray:
    steps = np.asarray(spacing, float)
    if steps.ndim != 1 or not steps.size or not (np.isfinite(steps) & (steps > 0)).all():
        raise InputError(f"the spacing needs one positive number for each axis, not {spacing!r}")
    return steps


def _magnitude(ranges: ArrayLike) -> float:
    values = np.asarray(ranges, float)
    if not (np.isfinite(values) & (values >= 0)).all():
        raise InputError(f"a range of values must be finite and not negative, not {ranges!r}")
    return float(np.linalg.norm(values))
