"""Carry a structure set through a transform."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lipreg.api.result import OTHER_SIDE, Result
from lipreg.cores import in_parallel
from lipreg.fields.inverse import search
from lipreg.fields.regions import Carrier
from lipreg.fields.resample import check_overlap
from lipreg.fields.sampling import as_tensor
from lipreg.geometry import Grid, Volume, scattered
from lipreg.io.stored import check_frame
from lipreg.io.structures import HALF, Structure, StructureSet, millilitres

CUT_SHARE = 0.01  # so much of a structure may fall outside the scan unremarked
PROBES = 2000


class Moved(NamedTuple):
    """A carried structure. Its `remark` says if it was cut or lost."""

    structure: Structure
    ml_before: float
    ml: float
    uncertainty: dict[str, float] | None


def carry_structures(result: Result, found: StructureSet, to: str, grid: Grid) -> list[Moved]:
    """Onto the slices of `grid`, in the space `to`."""
    side = OTHER_SIDE[to]
    result.check_drawn_on(found.provenance, side, "the structure set")
    check_lies_on(found, result.grid_of(side), "the structure set", side)
    carrier = Carrier(result.pull(to, grid), grid)
    move = result.to_fixed if to == "fixed" else result.to_moving

    def carried(structure: Structure) -> Moved:
        marks = [(kind, move(points)) for kind, points in structure.marks]
        before = after = None
        points, remark = np.concatenate([np.zeros((0, 3)), *(p for _, p in structure.marks)]), ""
        if structure.shape is not None:
            before = structure.shares()
            inside = Volume(before.array > HALF, before.grid)
            result.check_reach(inside, side, f"structure {structure.name!r}", labels=False)
            points, after = scattered(inside)[:PROBES], carrier.carried(before)
        if to == "fixed":
            solved, _ = search(result.deformation, as_tensor(points, dtype=np.float64))
            points = ends = solved.numpy()
        else:
            ends = result.deformation.forward(points)
        if before and len(ends) and (cut := np.mean(~grid.contains(ends))) > CUT_SHARE:
            remark = f"{cut:.0%} of it falls outside the scan, and is cut off"
        elif before and not after:
            remark = "too thin for these slices, and lost"
        return Moved(
            replace(structure, shape=after, marks=marks, remark=remark),
            millilitres(before),
            millilitres(after),
            uncertainty_among(result, points),
        )

    return in_parallel(carried, found.structures)


def check_lies_on(found: StructureSet, grid: Grid, name: str, side: str) -> None:
    """Refuse structures of another frame than the `side` image's `grid`, or that lie beside it."""
    check_frame(found.provenance, grid, name, side)
    if found.solids:
        check_overlap(found.extent(), grid, name, side)


def redrawn(found: StructureSet, grid: Grid) -> list[Structure]:
    """As they lie, on the slices of `grid`."""
    carrier = Carrier(None, grid)
    return in_parallel(
        lambda s: replace(s, shape=carrier.carried(s.shares())) if s.shape else s, found.structures
    )


def uncertainty_among(result: Result, points: np.ndarray) -> dict[str, float] | None:
    """The mean and the 95th percentile at (N, 3) points of the fixed image, if they are known."""
    if result.expected_errors is None or not len(points):
        return None
    errors = result.uncertainty_at(points)
    return {"mean": float(errors.mean()), "p95": float(np.percentile(errors, 95))}


def label_map_of(structures: Sequence[Structure], grid: Grid) -> Volume:
    """Of carried structures, of which none may have a shape."""
    found = StructureSet(structures)
    if not found.solids:
        return Volume(np.zeros(grid.shape, np.uint8), grid)
    return found.label_map(grid, "the carried structure set")
