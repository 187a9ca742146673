"""The default method's stages and levels, for each quality."""

from typing import Literal, NamedTuple

from lipreg.registration.default.layers import LayerLevels
from lipreg.registration.default.lungless import LunglessLevels
from lipreg.registration.default.networks import Stage
from lipreg.registration.default.refinement import Level

# The pleura seems to move as the lung gets denser, so in the end the vessels alone decide.
RIM = 0.01

Quality = Literal["fast", "default", "best"]
type Effort = Literal["fast", "default"]
# The best is the mean of so many default fits. Its error is at most the mean of theirs, whereas a
# longer or finer schedule fits the noise of some pairs.
BEST_FITS = 3


class Schedule(NamedTuple):
    stages: list[Stage]
    coarse: list[Level]  # in a whole body, those of the cage take their place
    levels: list[Level]


def _levels(*rows: tuple[float, float, int, float, float]) -> list[Level]:
    """For layers, from each one's blur, spacing, steps, mm³ a point, and rigidity."""
    return [Level(*row[:4], rigidity=row[4], outside=0.25) for row in rows]


# For a fit inside the masks.
SCHEDULES: dict[Effort, Schedule] = {
    "fast": Schedule(
        [Stage(8, 4, 60, 512), Stage(5, 8, 70, 512), Stage(3, 14, 70, 512)],
        [Level(3, 14, 3, 200)],
        [Level(2, 12, 4, 60), Level(1, 9, 2, 40)],
    ),
    "default": Schedule(
        [Stage(8, 4, 60, 512), Stage(5, 8, 80, 512), Stage(3, 14, 120, 1024)],
        [Level(3, 12, 4, 100)],
        [Level(2, 12, 4, 40), Level(1, 8, 3, 20), Level(1, 5, 2, 8, RIM)],
    ),
}
# In a whole body, the levels of the cage take the place of the later networks.
# The wall holds the bones, so it is stiffer.
LAYER_LEVELS: dict[Effort, LayerLevels] = {
    "fast": LayerLevels(
        networks=1,
        cage=_levels((6, 28, 3, 900, 4), *[(4, 20, 3, 400, 4)] * 2, (3, 14, 3, 150, 2)),
        wall_start=_levels((12, 50, 3, 7000, 20), (6, 30, 3, 1500, 8)),
        wall=_levels((3, 18, 4, 250, 4)),
        organs=_levels((3, 14, 3, 100, 1)),
    ),
    "default": LayerLevels(
        networks=1,
        cage=_levels(
            (6, 28, 3, 900, 4),
            *[(4, 20, 3, 300, 4)] * 4,
            *[(3, 16, 3, 150, 3)] * 2,
            (2, 12, 3, 80, 1.5),
        ),
        wall_start=_levels((12, 50, 3, 7000, 20), (6, 30, 3, 1500, 8)),
        wall=_levels((3, 20, 3, 250, 6), (1.5, 14, 3, 80, 5)),
        organs=_levels((3, 14, 3, 100, 1), (1.5, 10, 3, 50, 1)),
    ),
}
# Without lungs. Each round has the levels of the organs and of the wall.
_ROUND = (
    _levels((3, 16, 3, 150, 0.4), (2, 12, 3, 80, 0.3)),
    _levels((3, 20, 3, 250, 6), (2, 16, 3, 100, 5)),
)
_LUNGLESS = LunglessLevels(
    chains=8,
    networks=[
        Stage(8, 4, 80, 384),
        Stage(5, 8, 150, 384),
        Stage(4, 12, 150, 384),
        Stage(3, 16, 150, 384),
    ],
    whole=_levels((3, 12, 6, 100, 0.5), (2, 10, 5, 40, 0.5)),
    alone=_levels((2, 12, 3, 80, 0.6), (1.5, 9, 3, 30, 0.42)),
    wall_start=_levels((6, 40, 3, 1500, 10), (4, 28, 3, 500, 8)),
    rounds=[
        *[_ROUND] * 4,
        (
            _levels((2, 12, 3, 80, 0.3), (1.5, 8, 3, 30, 0.12), (1, 6, 4, 10, 0.05)),
            _levels((1.5, 12, 3, 40, 3), (1, 10, 3, 20, 2)),
        ),
    ],
)
LUNGLESS_LEVELS: dict[Effort, LunglessLevels] = {
    "fast": _LUNGLESS._replace(chains=2, rounds=[_ROUND] * 3),
    "default": _LUNGLESS,
}
