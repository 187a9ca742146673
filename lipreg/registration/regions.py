"""The parts of a patient that are judged apart, on the voxels of the uncertainty."""

import numpy as np

from lipreg.fields.sampling import Sampler, world_points
from lipreg.geometry import Grid, Volume
from lipreg.registration.problem import Problem

WELL_INSIDE = 0.9  # of a lung's soft mask; its rim belongs to the slip layer
# Two lungs are parted where their section falls below this share of the smaller one's largest.
WAIST = 0.6
FLANKS = 0.25  # the share of the lungs' width, at either side, that cannot hold the waist
LUNGS, BODY = "lungs", "body"


def regions(problem: Problem, grid: Grid) -> dict[str, Volume]:
    """Boolean masks by name. They do not overlap, and none is empty."""
    fixed, points = problem.fixed, world_points(grid, problem.device).view(-1, 3)
    seen, coverage = (
        values.view(grid.shape).cpu().numpy()
        for values in (fixed.sees(points), fixed.coverage(points))
    )
    # The uncertainty's outermost voxels lie beyond what was fitted.
    seen &= np.pad(np.ones(np.subtract(grid.shape, 2), bool), 1)
    found = {BODY if problem.is_whole else "mask": coverage > 0.5 * coverage.max()}
    if fixed.is_lungs:
        if problem.unmatched:
            coverage = np.maximum(coverage, problem.lost_lung_on(grid).cpu().numpy())
        found = _sides(coverage > WELL_INSIDE * coverage.max(), grid)
        if fixed.body and problem.is_whole:
            inside = Sampler(fixed.body.inside[None], fixed.body.grid)(points).view(grid.shape)
            found[f"rest of the {BODY}"] = (inside > 0.5).cpu().numpy() & (
                coverage < 1 - WELL_INSIDE
            )
    found = {name: mask & seen for name, mask in found.items() if (mask & seen).any()}
    # A thin mask can slip between the voxels.
    return {
        name: Volume(mask, grid)
        for name, mask in (found or {"mask": coverage >= coverage.max()}).items()
    }


def is_lung(region: str) -> bool:
    return "lung" in region


def _sides(lungs: np.ndarray, grid: Grid) -> dict[str, np.ndarray]:
    """Each lung, if there are two and the header tells left from right."""
    sections = lungs.sum((0, 1))
    (filled,) = sections.nonzero()
    if len(filled) < 4 or grid.direction[0, 2] < 0.7 or abs(grid.direction[2, 0]) < 0.7:
        return {LUNGS: lungs}
    flank = round(FLANKS * (filled[-1] - filled[0]))
    waist = filled[0] + flank + sections[filled[0] + flank : filled[-1] - flank + 1].argmin()
    if sections[waist] > WAIST * min(sections[:waist].max(), sections[waist:].max()):
        return {LUNGS: lungs}
    left = np.arange(len(sections)) >= waist
    return {"right lung": lungs & ~left, "left lung": lungs & left}
