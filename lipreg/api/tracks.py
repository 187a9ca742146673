"""A structure over a breathing cycle: its envelope, and the path of its centre."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import SimpleITK as sitk

from lipreg.api.structures import label_map_of
from lipreg.cores import sharing_cores
from lipreg.fields.regions import refined, shares_on
from lipreg.geometry import Grid, Volume
from lipreg.io.images import to_sitk
from lipreg.io.structures import Structure, centre_of, millilitres, trimmed


@dataclass(frozen=True, eq=False, repr=False)
class Track:
    """`phases` has the structure in each phase, and `grid` is the reference's."""

    phases: Sequence[Structure]
    reference: int
    grid: Grid

    @property
    def name(self) -> str:
        return self.phases[0].name

    @property
    def centres(self) -> np.ndarray:
        """(phases, 3) in LPS mm, with NaN in a phase that has lost the structure."""
        return np.array([_centre(structure) for structure in self.phases])

    @sharing_cores()
    def envelope(self) -> sitk.Image:
        """1 on the reference's grid wherever the structure lies in any phase: the ITV."""
        return to_sitk(label_map_of([replace(self.swept(), number=1)], self.grid))

    @sharing_cores()
    def swept(self) -> Structure:
        own = self.phases[self.reference]
        solids = [structure for structure in self.phases if structure.shape is not None]
        shape = None
        if solids:
            grids = [structure.shares().grid for structure in solids]
            reach = self.grid.covering(np.concatenate([grid.corners() for grid in grids]))
            grid = refined(self.grid.crop(self.grid.box_round(reach, 0)), grids[0])
            union = np.zeros(grid.shape, np.uint8)
            for structure in solids:
                box, shares = shares_on(structure, grid)
                np.maximum(union[box], shares, out=union[box])
            shape = trimmed(Volume(union, grid))
        remark = "its envelope over the cycle"
        return Structure(own.number, f"{own.name}_ITV", own.colour, shape, remark=remark)

    def rows(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self._rows]

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        centres, rows = self.centres, []
        for phase, (structure, centre) in enumerate(zip(self.phases, centres, strict=True)):
            shift = np.linalg.norm(centre - centres[self.reference])
            ml = millilitres(structure.shares() if structure.shape else None)
            values = dict(zip(("x", "y", "z", "shift_mm", "ml"), (*centre, shift, ml), strict=True))
            rows.append(
                {"structure": self.name, "number": structure.number, "phase": phase}
                | {key: round(float(x), 3) if np.isfinite(x) else None for key, x in values.items()}
                | {"remark": structure.remark}
            )
        return rows


def _centre(structure: Structure) -> np.ndarray:
    if structure.shape is not None:
        return centre_of(structure.shares())
    if structure.marks:
        return np.concatenate([points for _, points in structure.marks]).mean(0)
    return np.full(3, np.nan)
