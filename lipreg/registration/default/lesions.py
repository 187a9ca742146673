"""The lesions of both scans, in the fixed one. Those that have changed must pull on nothing."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipreg.anatomy.lesions import Balls, solid_shares
from lipreg.budget.tissues import LESION
from lipreg.cores import in_parallel
from lipreg.fields.sampling import Sampler, as_tensor
from lipreg.geometry import Grid
from lipreg.registration.default.refinement import Field
from lipreg.registration.problem import Problem
from lipreg.registration.scan import Scan

# A lesion has changed if the other scan has less than the first share of its solid tissue there.
CHANGED, PLAINLY_CHANGED = 0.85, 0.75
# Many balls are forks of vessels, which score low and do not change. A ball counts from the first
# score on, and from the second if it has changed. If it has plainly changed, its score times its
# radius in mm need only reach the third.
PLAIN_SCORE, CHANGED_SCORE, LEAST_WEIGHT = 0.1, 0.065, 0.17
# Round a lesion: its partly filled voxels, and the reach of its edge in the features.
RIM_MM, HALO_MM = 0.5, 1.5
INVERSE_STEPS, INVERSE_DAMPING = 20, 0.7


class Lesions(NamedTuple):
    """Each has its own size, whatever the field makes of it. Masks lie on the `cells`."""

    balls: Balls
    changed: Tensor
    cells: Grid

    def all_cells(self) -> np.ndarray:
        return _touched(self.balls, self.cells, RIM_MM)

    def changed_cells(self) -> np.ndarray:
        return _touched(self.balls.only(self.changed), self.cells, RIM_MM)

    def left_out(self) -> Sampler | None:
        """A soft mask of what must not be compared."""
        if not self.changed.any():
            return None
        marks = _touched(self.balls.only(self.changed), self.cells, HALO_MM)
        return Sampler(as_tensor(marks, self.changed.device)[None], self.cells)


def own_lesions(problem: Problem) -> list[Balls]:
    """Of the fixed and the moving scan, or nothing if lesions have no budget of their own."""
    fixed, moving, tissues = problem.fixed, problem.moving, problem.tissues
    if not (fixed.is_lungs and moving.is_lungs and tissues and LESION in tissues.tight):
        return []
    return in_parallel(lambda scan: scan.lesions, (fixed, moving))


def pair_lesions(problem: Problem, field: Field) -> Lesions | None:
    """None if there are none to hold."""
    fixed, moving, tissues = problem.fixed, problem.moving, problem.tissues
    if not (tissues and (found := own_lesions(problem))):
        return None
    (here, there), lookup = found, Sampler(*field)
    origins = there.centres
    for _ in range(INVERSE_STEPS):
        origins = origins.lerp(there.centres - lookup(origins), INVERSE_DAMPING)
    went = here._replace(centres=here.centres + lookup(here.centres))
    came = there._replace(centres=origins)
    kept = torch.cat([_kept(fixed, here, moving, went), _kept(moving, there, fixed, came)])
    balls = Balls(*map(torch.cat, zip(here, came, strict=True)))
    chosen = balls.scores > torch.where(kept < CHANGED, CHANGED_SCORE, PLAIN_SCORE)
    chosen |= (kept < PLAINLY_CHANGED) & (balls.scores * balls.radii > LEAST_WEIGHT)
    if not chosen.any():
        return None
    return Lesions(balls.only(chosen), kept[chosen] < CHANGED, tissues.labels.grid)


def _kept(scan: Scan, balls: Balls, other: Scan, carried: Balls) -> Tensor:
    """The share of each ball's solid tissue that the other scan has too, and 1 out of its view."""
    own, theirs = (
        solid_shares(Sampler(s.image[None], s.grid), b)
        for s, b in ((scan, balls), (other, carried))
    )
    return (theirs / own).where(other.sees(carried.centres), 1.0)


def _touched(balls: Balls, cells: Grid, margin_mm: float) -> np.ndarray:
    marks = np.zeros(cells.shape, bool)
    centres, radii = (part.cpu().numpy() for part in balls[:2])
    for centre, radius in zip(cells.to_index(centres), radii + margin_mm, strict=True):
        gaps = [
            (np.abs(np.arange(size) - middle) - 0.5).clip(0) * mm
            for size, middle, mm in zip(cells.shape, centre, cells.spacing, strict=True)
        ]
        near = [np.flatnonzero(gap < radius) for gap in gaps]
        z, y, x = np.ix_(*(gap[rows] ** 2 for gap, rows in zip(gaps, near, strict=True)))
        marks[np.ix_(*near)] |= z + y + x < radius**2
    return marks
