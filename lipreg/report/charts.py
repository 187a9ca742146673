"""The coordinates of line and dot charts, which the templates draw as SVG."""

import math
from dataclasses import dataclass

import numpy as np

# The plotting area, in the SVG's units.
WIDTH, HEIGHT = 360, 200


@dataclass(frozen=True)
class Chart:
    """Ticks as (position, text), and each series as a list of "x,y" texts."""

    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[list[str]]
    size: tuple[int, int] = (WIDTH, HEIGHT)


def chart(series: list[np.ndarray], *, from_zero: bool = False) -> Chart | None:
    """A chart of (N, 2) arrays on common axes, or None if they hold no finite point."""
    series = [part[np.isfinite(part).all(1)] for part in series]
    if not any(map(len, series)):
        return None
    x, y = np.concatenate(series).T
    across, up = ticks(0, x.max()), ticks(0 if from_zero else y.min(), y.max())
    origin = np.array([across[0], up[-1]])
    scale = (WIDTH, HEIGHT) / (np.array([across[-1], up[0]]) - origin)
    return Chart(
        _labelled(across, np.linspace(0, WIDTH, len(across))),
        _labelled(up, np.linspace(HEIGHT, 0, len(up))),
        [coordinates((part - origin) * scale) for part in series],
    )


def ticks(low: float, high: float) -> list[float]:
    """A few round, evenly spread numbers that enclose the range.

    >>> ticks(0.3, 17)
    [0.0, 5.0, 10.0, 15.0, 20.0]
    """
    high = max(high, low + 1e-3 * max(abs(low), 1))
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * n for n in (1, 2, 5, 10, 20) if power * n >= (high - low) / 6)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def coordinates(points: np.ndarray) -> list[str]:
    return [f"{x:.1f},{y:.1f}" for x, y in points.tolist()]


def _labelled(values: list[float], positions: np.ndarray) -> list[tuple[float, str]]:
    return [(at, f"{value:g}") for at, value in zip(positions.round(1), values, strict=True)]
