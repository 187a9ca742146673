"""Try many starts, and let the images choose."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from lipreg.cores import in_parallel
from lipreg.fields.rigid import nearest_turn
from lipreg.fields.sampling import as_tensor
from lipreg.geometry import mapped
from lipreg.registration.start.linear import LinearFit
from lipreg.registration.start.shifts import ShiftSearch
from lipreg.registration.start.sketch import Sketch


class Round(NamedTuple):
    blur_mm: float
    points: int
    steps: int
    kept: int
    affine: bool = False


ROUNDS = (
    Round(16, 300, 6, 16),
    Round(10, 500, 5, 5, affine=True),
    Round(7, 1000, 4, 2, affine=True),
    Round(4, 3000, 5, 1, affine=True),
)
FINE_ROUND = 2  # where a start that may be right already joins, so that no blur misleads it
SHIFT_PEAKS = 4
# Above these scores the search leaves out the fine shifts, then the turns, and then all shifts.
WEAK, CONVINCING, PLAIN = 0.65, 0.78, 0.92
BEYOND_MIRROR = 0.96  # no mirror image scores this well
# A start must beat a plainer one by this factor. A turn must also score the second.
CLEARLY_BETTER, LEAST_SCORE = 1.12, 0.35
SAME_MM = 20.0  # starts that end nearer than this have found the same alignment
# Steps from these reach every turn of up to 45° and every right angle.
_TILTS = Rotation.create_group("I").as_rotvec(degrees=True)
_TILTS = _TILTS[np.abs(np.linalg.norm(_TILTS, axis=1) - 72) < 1] / 2
_RIGHT_ANGLES = Rotation.create_group("O").as_matrix()
TURNS = [*Rotation.from_rotvec(_TILTS, degrees=True).as_matrix(), *_RIGHT_ANGLES]
MIRRORS = list(-_RIGHT_ANGLES)


class Start(NamedTuple):
    """An affine map from the fixed image to the moving one, as a 4 × 4 matrix in LPS mm.

    The score is a correlation of the whole images, and 0 for a start that was not searched for.
    """

    matrix: np.ndarray
    score: float = 0.0
    mirror: "Start | None" = None  # the best start that mirrors, if any was tried

    def less(self, pose: np.ndarray) -> "Start":
        """To the moving image once a rigid `pose` has been taken out of it."""
        mirror = self.mirror.less(pose) if self.mirror else None
        return Start(np.linalg.inv(pose) @ self.matrix, self.score, mirror)


class Search:
    """Carries the smaller view's points, as that view lies within the other."""

    def __init__(self, fixed: Sketch, moving: Sketch) -> None:
        self._swapped = moving.amount < fixed.amount
        self._own, self._other = (moving, fixed) if self._swapped else (fixed, moving)
        self._fits = in_parallel(
            lambda r: linear_fit(self._own, self._other, r.blur_mm, r.points), ROUNDS
        )
        self._centres = self._own.centre, self._other.centre

    def start(self) -> Start:
        """The headers' alignment, unless a shift does better, or else a turn."""
        start = self._best([np.eye(4)], FINE_ROUND)
        if start.score >= BEYOND_MIRROR:
            return start
        eye, shifts = np.eye(3), self._shifts(ROUNDS[1].blur_mm)
        if start.score < PLAIN:
            coarse = [np.eye(4), self._centred(eye), *shifts.best(eye, SHIFT_PEAKS)]
            start = self._preferred(start, self._best(coarse))
        if start.score < WEAK:
            fine = self._shifts(ROUNDS[FINE_ROUND].blur_mm).best(eye, 4 * SHIFT_PEAKS)
            start = self._preferred(start, self._best(fine, FINE_ROUND))

        def best_turned(turns: list[np.ndarray]) -> Start:
            shifted = in_parallel(lambda turn: shifts.best(turn, 1)[0], turns)
            return self._best([*map(self._centred, turns), *shifted])

        if start.score < CONVINCING:
            start = self._preferred(start, best_turned(TURNS), LEAST_SCORE)
        if start.score >= BEYOND_MIRROR:
            return start
        # A body is nearly symmetric, so even a convincing start may be a mirror image's.
        turn = nearest_turn(start.matrix)
        turn = turn.T if self._swapped else turn
        flips = [turn * signs for signs in 1 - 2 * eye]
        mirrored = best_turned(flips + (MIRRORS if start.score < WEAK else []))
        return start._replace(mirror=mirrored)

    def _shifts(self, blur_mm: float) -> ShiftSearch:
        images = self._own.features(blur_mm), self._other.features(blur_mm)
        return ShiftSearch(self._own.points(blur_mm, 2000), *images, blur_mm)

    def _centred(self, turn: np.ndarray) -> np.ndarray:
        own, other = self._centres
        return np.block([[turn, (other - turn @ own)[:, None]], [np.eye(4)[3]]])

    def _best(self, starts: list[np.ndarray], first_round: int = 0) -> Start:
        maps = as_tensor(np.stack(starts), self._own.image.device)
        for stage, fit in zip(ROUNDS[first_round:], self._fits[first_round:], strict=True):
            maps = fit.refined(maps, stage.steps, affine=stage.affine)
            scores = fit.scores(maps).nan_to_num(-1)
            maps = maps[scores.argsort(descending=True, stable=True)[: stage.kept]]
        matrix = maps[0].double().cpu().numpy()
        return Start(np.linalg.inv(matrix) if self._swapped else matrix, float(scores.max()))

    def _preferred(self, plain: Start, other: Start, least: float = 0.0) -> Start:
        """The plainer start, unless the other is only a better form of it, or is clearly better."""
        points = (self._other if self._swapped else self._own).points(ROUNDS[0].blur_mm, 100)
        apart = mapped(plain.matrix - other.matrix, points.cpu().numpy())
        is_same = np.linalg.norm(apart, axis=1).mean() < SAME_MM
        needed = plain.score if is_same else max(CLEARLY_BETTER * plain.score, least)
        return other if other.score > needed else plain


def linear_fit(own: Sketch, other: Sketch, blur_mm: float, count: int) -> LinearFit:
    return LinearFit(own.points(blur_mm, count), own.features(blur_mm), other.features(blur_mm))
