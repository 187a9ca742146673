"""Bring stiff tissue within its own budget, and let the tissue round it give way smoothly."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from lipreg.fields.cells import Cells
from lipreg.fields.certificate import least_determinants
from lipreg.fields.jacobians import (
    nearest_turn_less_identity,
    own_strain,
    strain,
)
from lipreg.fields.mending import MAX_STEPS, Limits, relieve, unfold
from lipreg.fields.relaxation import relax
from lipreg.fields.rigid import turn_between
from lipreg.fields.sampling import CORNERS, as_tensor
from lipreg.fields.springs import Springs
from lipreg.geometry import Grid, Volume

NEARLY_RIGID = 0.05  # a part with no larger budget is shaped as a whole
# Shares of a budget: for a cell's mean, which its corners exceed; for a whole part; and to accept.
MEAN_LOAD, PART_LOAD, FULL_LOAD = 0.8, 0.85, 0.95
MAX_PASSES, BRIEF_PASSES, BRIEF_STEPS = 30, 4, 12  # bone gets the brief ones
BONE_FADE, SOFT_FADE = 0.5, 2.0  # the lengths over which a change fades, in thicknesses
# Round a solid part, its change fades with at most this slope, or this share of the budget there.
STEEPEST_FADE, FADE_LOAD = 0.45, 0.25
WIDEST_FADE_MM = 60.0
ROUNDS = 3
SWEEPS = 6  # over the solid parts, each of which can strain its neighbours
LEAST_DET, PINNED_STEPS = 0.05, 60  # of unfolding round the solid parts


class Stiff(NamedTuple):
    """(N, 3) cells of a lattice, each known by its first corner, and (N,) arrays.

    Bone is not forced within its budget, where that takes more than a small change.
    """

    cells: np.ndarray
    budgets: np.ndarray
    keeps_volume: np.ndarray
    is_bone: np.ndarray

    def __bool__(self) -> bool:
        return bool(len(self.cells))

    def only(self, chosen: np.ndarray) -> "Stiff":
        return Stiff(*(values[chosen] for values in self))

    def with_cells(self, more: np.ndarray) -> "Stiff":
        neither, budgets = np.zeros(len(more), bool), np.full(len(more), self.budgets.max())
        return Stiff(
            *map(np.concatenate, zip(self, (more, budgets, neither, neither), strict=True))
        )

    def parts(self) -> Iterator["Stiff"]:
        """The groups of cells that share no node."""
        if self:
            places = tuple((self.cells - self.cells.min(0)).T)
            marks = np.zeros(np.ptp(self.cells, 0) + 1, bool)
            marks[places] = True
            labels, count = ndimage.label(marks, np.ones((3, 3, 3)))
            yield from (self.only(labels[places] == n + 1) for n in range(count))

    def nodes(self, grid: Grid) -> np.ndarray:
        """The flat indices of all corners."""
        firsts = np.ravel_multi_index(tuple(self.cells.T), grid.shape)
        marks = np.zeros(math.prod(grid.shape), bool)
        marks[firsts + np.ravel_multi_index(tuple(CORNERS.T), grid.shape)[:, None]] = True
        return np.flatnonzero(marks)

    def limits(self, cells: Cells, otherwise: float = math.inf) -> Limits:
        strains = as_tensor(FULL_LOAD * self.budgets)
        return Limits.of(cells, otherwise).tightened(cells.at(self.cells), strains)

    def points(self, grid: Grid) -> np.ndarray:
        """The same as (N, 3) LPS mm."""
        return grid.to_world(np.transpose(np.unravel_index(self.nodes(grid), grid.shape)))


def stiffened(field: Volume, stiff: Stiff, budget: float) -> Volume:
    """A field near `field` whose `own_strain` is within the budget in each of the `stiff` cells.

    Solid parts move towards a rigid motion. In the rest, springs take most of the excess away, and
    the cells that are still over are mended. `budget` is that of the tissue round them.
    """
    if not np.isfinite(field.array).all():
        return field
    cells = Cells(Volume(np.copy(field.array), field.grid), within=field.grid)
    is_solid = (stiff.budgets <= NEARLY_RIGID) & ~stiff.is_bone
    solid, rest, forced = stiff.only(is_solid), stiff.only(~is_solid), stiff.only(~stiff.is_bone)
    slope = min(STEEPEST_FADE, FADE_LOAD * budget)
    if bone := rest.only(rest.is_bone):
        _relax(cells, bone, BONE_FADE, BRIEF_PASSES)
    if soft := rest.only(~rest.is_bone):
        _relax(cells, soft, SOFT_FADE, MAX_PASSES)
    free = _shape_solids(cells, solid, slope)
    if not rest or not len(_left_over(cells, rest, BRIEF_STEPS, free)):
        return cells.field()
    # Now the solid parts may have to shift, and what mending cannot finish is shaped as they were.
    for _ in range(ROUNDS):
        if not len(left := _left_over(cells, forced, MAX_STEPS)):
            break
        near = cells.around(cells.corners(left))
        _make_rigid(cells, forced.only(torch.isin(cells.at(forced.cells), near).numpy()), slope)
    return cells.field()


def mean_strains(field: Volume, cells: np.ndarray) -> np.ndarray:
    """Of (N, 3) cells, without their own rotations."""
    springs = Springs(field.grid, as_tensor(cells, dtype=np.int64), torch.zeros(len(cells)))
    gradients = springs.gradients(as_tensor(np.moveaxis(field.array, -1, 0)))
    return np.asarray(strain(gradients - nearest_turn_less_identity(gradients)).numpy())


def _relax(cells: Cells, stiff: Stiff, fade_share: float, passes: int) -> None:
    lattice, count = cells.grid, len(stiff.cells)
    # A thicker part has fewer nodes for its cells. For a ball, this is about its radius.
    thickness = 2.25 * lattice.voxel_volume ** (1 / 3) * count / (len(stiff.nodes(lattice)) - count)
    places, aims = as_tensor(stiff.cells, dtype=np.int64), as_tensor(MEAN_LOAD * stiff.budgets)
    relax(
        cells.nodes.view(3, *lattice.shape),
        Springs(lattice, places, aims),
        as_tensor(stiff.keeps_volume),
        fade_share * max(thickness, lattice.spacing.max()),
        passes,
    )


def _shape_solids(cells: Cells, solid: Stiff, slope: float) -> Tensor:
    """Returns 0 at their nodes, which must stay where they are, and 1 at the rest."""
    free = torch.ones(cells.nodes.shape[1])
    if not solid:
        return free
    near = torch.zeros(0, dtype=torch.int64)
    for _ in range(ROUNDS):
        free[solid.nodes(cells.grid)] = 0
        near = torch.cat([near, _make_rigid(cells, solid, slope)]).unique()
        short, before = near[least_determinants(cells, near, 0) < LEAST_DET], cells.nodes.clone()
        if not len(stuck := unfold(cells, short, LEAST_DET, steps=PINNED_STEPS, free=free)):
            break
        # What stays crushed between two parts joins them into one.
        cells.nodes.copy_(before)
        gaps = short[torch.isin(short, cells.around(cells.corners(stuck)))]
        gaps = gaps[free[cells.corners(gaps)].mean(0) < 0.5].numpy()
        solid = solid.with_cells(np.transpose(np.unravel_index(gaps, cells.shape)) - 1)
    return free


def _make_rigid(cells: Cells, stiff: Stiff, slope: float) -> Tensor:
    """Move each part towards its nearest rigid motion. Returns the cells round what has moved."""
    parts = [(cells.at(p.cells), as_tensor(p.budgets), p.nodes(cells.grid)) for p in stiff.parts()]
    moved = [torch.zeros(0, dtype=torch.int64)]
    for sweep in range(SWEEPS + 1):
        count = len(moved)
        for own, budgets, nodes in parts:
            if (load := float((cells.highest(own, own_strain) / budgets).max())) <= FULL_LOAD:
                continue
            places = np.transpose(np.unravel_index(nodes, cells.grid.shape))
            points, vectors = cells.grid.to_world(places), cells.nodes[:, nodes].T.numpy()
            spins = (points - points.mean(0)) @ (
                turn_between(points, points + vectors).T - np.eye(3)
            )
            change = (spins + vectors.mean(0) - vectors) * (1 - PART_LOAD / load)
            # The last sweep must disturb no other part.
            reach_mm = (
                np.linalg.norm(change, axis=1).max() / slope + cells.grid.spacing.min()
                if sweep < SWEEPS
                else 0
            )
            moved.append(_add_fading(cells, places, change, min(reach_mm, WIDEST_FADE_MM)))
        if len(moved) == count:
            break
    return cells.around(torch.cat(moved))


def _add_fading(cells: Cells, places: np.ndarray, change: np.ndarray, reach_mm: float) -> Tensor:
    """Add (N, 3) changes at (N, 3) nodes, and less and less of the nearest one round them.

    Returns the nodes that moved.
    """
    lattice = cells.grid
    margin = np.ceil(reach_mm / lattice.spacing).astype(int)
    start = (places.min(0) - margin).clip(0)
    box = tuple(map(slice, start, places.max(0) + margin + 1))
    shape, own = lattice.crop(box).shape, tuple((places - start).T)
    outside, values = np.ones(shape, bool), np.zeros((3, *shape), np.float32)
    outside[own], values[:, *own] = False, change.T
    mm, nearest = ndimage.distance_transform_edt(outside, lattice.spacing, return_indices=True)
    near = (1 - mm / (reach_mm + 1e-6)).clip(0).astype(np.float32)
    # Between two arms of a part, the nearest change jumps.
    spread = ndimage.uniform_filter(values[:, *nearest], (1, 3, 3, 3), mode="nearest")
    spread *= near
    spread[:, *own] = change.T
    cells.nodes.view(3, *lattice.shape)[:, *box] += as_tensor(spread)
    reached = np.ravel_multi_index(tuple((np.argwhere(near > 0) + start).T), lattice.shape)
    return as_tensor(reached, dtype=np.int64)


def _left_over(cells: Cells, stiff: Stiff, steps: int, free: Tensor | None = None) -> Tensor:
    """The cells that are still over their budgets after mending."""
    return relieve(cells, cells.at(stiff.cells), stiff.limits(cells), steps, free)
