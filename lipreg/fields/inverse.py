"""The inverse of a deformation, solved for at every point and voxel that is asked for."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import in_parallel
from lipreg.errors import RegistrationError
from lipreg.fields.cells import Cells
from lipreg.fields.certificate import unproven
from lipreg.fields.deformation import Deformation, Motion, lattice_grid
from lipreg.fields.jacobians import cross, differences, dot
from lipreg.fields.repair import unfold
from lipreg.fields.sampling import (
    CPU,
    as_tensor,
    chunk_size,
    empty,
    rows_of,
    slab_size,
    world_points,
)
from lipreg.geometry import Grid, Volume, mapped
from lipreg.io.streams import thin_slabs
from lipreg.nn import full_precision

# An inverse that misses its target by more than this has not converged.
LIMIT_MM = 0.01
# The misses that are aimed at. On the way back, tissue magnifies one by up to 20, and the slip
# layer by thousands. The first holds for voxels that need no search.
VOXEL_MISS_MM, POINT_MISS_MM = 2e-3, 1e-6
CONTOUR_MISS_MM = 0.1
MAX_STEPS, SLOPE_MM = 300, 1e-5
# After the first few, steps are limited to lengths whose logarithms spread evenly over a range.
LONG_STEPS, LONGEST_STEP_MM, STEP_RANGE, GOLDEN = 3, 8.0, 100.0, 0.618034
# Each coarse inverse starts the next off. The slopes of the last serve for the voxels' first steps.
GUIDES_MM = (15.0, 5.0)
# The det J to which a cell of an exported inverse is raised, if interpolation would fold it.
LEAST_EXPORTED_DET = 0.005


def inverse_points(deformation: Deformation, targets: np.ndarray) -> np.ndarray:
    """The points that `deformation` takes to (N, 3) `targets`."""
    return _converged(*search(deformation, as_tensor(targets, dtype=np.float64))).numpy()


def search(
    deformation: Deformation,
    targets: Tensor,
    starts: Tensor | None = None,
    tolerance_mm: float = POINT_MISS_MM,
) -> tuple[Tensor, Tensor]:
    """The points that Newton's method finds for `targets`, and by how many mm each misses."""
    if deformation.pose is not None:
        targets = as_tensor(
            mapped(np.linalg.inv(deformation.pose), targets.numpy()), dtype=np.float64
        )
        deformation = deformation.unposed
    if starts is None:
        middle = as_tensor(deformation.lattice.grid.corners(), dtype=np.float64).mean(0)[None]
        starts = targets - deformation.displacement(targets - deformation.displacement(middle))
    size = 16 * chunk_size(CPU)
    solve = partial(_newton, deformation, tolerance_mm=tolerance_mm)
    found, misses = zip(
        *in_parallel(solve, targets.split(size), starts.clone().split(size)), strict=True
    )
    return torch.cat(found), torch.cat(misses)


class Inverse(Motion):
    """The inverse of `deformation`, for grids in the box of `grid`."""

    slab_voxels = 2 * slab_size(CPU)  # a search takes as many steps for few voxels as for many

    def __init__(self, deformation: Deformation, grid: Grid) -> None:
        self._deformation, guide = deformation, None
        for spacing_mm in GUIDES_MM:
            nodes = lattice_grid(grid, spacing_mm)
            targets = world_points(nodes).reshape(-1, 3).double()
            starts = guide and targets + guide.on(nodes).flatten(1).T
            vectors = search(deformation, targets, starts, LIMIT_MM)[0] - targets
            guide = Deformation(Volume(vectors.float().view(*nodes.shape, 3).numpy(), nodes))
            self._guide = guide

    @full_precision(CPU)
    def on(self, grid: Grid, *, dtype: torch.dtype = torch.float32) -> Tensor:
        vectors, missed = empty((3, *grid.shape), CPU), []
        for rows in thin_slabs(grid.shape):
            own, targets = self._guided(rows_of(grid, rows), vectors[:, rows].view(3, -1))
            missed.append((own + rows.start * vectors[0, 0].numel(), targets))
        rest, targets = (torch.cat(parts, -1) for parts in zip(*missed, strict=True))
        flat = vectors.view(3, -1)
        flat[:, rest] = self._settled(targets, flat[:, rest], VOXEL_MISS_MM)
        return vectors.to(dtype)

    def near(self, points: Tensor, guess: Deformation) -> Tensor:
        return self._settled(points.T, guess.displacement(points).T, CONTOUR_MISS_MM).T

    def _guided(self, grid: Grid, out: Tensor) -> tuple[Tensor, Tensor]:
        """Fill (3, N) vectors. Returns the voxels that one step left short, and where they lie."""
        guess = self._guide.on(grid.subgrid((0, 0, 0), 1, np.array(grid.shape) + 1))
        slopes = [column.flatten(1) for column in differences(guess, central=False)]
        to_voxels = as_tensor(np.linalg.inv(grid.affine[:3, :3]))
        targets = world_points(grid).movedim(-1, 0).flatten(1)
        out.view(3, *grid.shape).copy_(guess[:, :-1, :-1, :-1])
        error = self._errors(targets, out)
        out -= dot(slopes, to_voxels @ error).add_(error)
        rest = _missing(error := self._errors(targets, out), VOXEL_MISS_MM)
        error = error[:, rest]
        out[:, rest] -= dot([slope[:, rest] for slope in slopes], to_voxels @ error).add_(error)
        return rest, targets[:, rest]

    def _errors(self, targets: Tensor, vectors: Tensor) -> Tensor:
        return vectors + self._deformation.displacement((targets + vectors).T).T

    def _settled(self, targets: Tensor, vectors: Tensor, miss_mm: float) -> Tensor:
        """(3, N) vectors, of which those that miss by more have been searched for."""
        rest = _missing(self._errors(targets, vectors), miss_mm)
        wanted = targets[:, rest].T.double()
        found = search(self._deformation, wanted, wanted + vectors[:, rest].T)
        vectors[:, rest] = (_converged(*found) - wanted).T.float()
        return vectors


def _missing(errors: Tensor, miss_mm: float) -> Tensor:
    return torch.from_numpy(np.flatnonzero(~(dot(errors, errors).numpy() <= miss_mm**2)))


def inverse_field(deformation: Deformation, grid: Grid) -> Volume:
    """The inverse on `grid`, as a trilinear field that is itself proven not to fold.

    Exact values can fold between the voxels, where the motion changes sharply within one. Only
    the corners of such cells are moved.
    """
    cells = Cells(Inverse(deformation, grid).dense(grid), within=grid)
    if len(unfold(cells, unproven(cells, cells.ceilings(), 0.0), LEAST_EXPORTED_DET)):
        raise RegistrationError(
            "the inverse folds on the moving image's grid, and cannot be exported: carry images "
            "back with apply (--to moving) instead"
        )
    return cells.field()


def _converged(found: Tensor, misses: Tensor) -> Tensor:
    if not (misses <= LIMIT_MM).all():
        raise RegistrationError(
            f"the inverse did not converge (by up to {misses.max():.2f} mm): this field folds, "
            "which the default method's cannot"
        )
    return found


def _newton(
    deformation: Deformation, targets: Tensor, points: Tensor, tolerance_mm: float
) -> tuple[Tensor, Tensor]:
    """Short steps, each taken whatever it gains.

    They follow the path that maps to the straight line towards the target. In a field that does
    not fold, that path always arrives, though it may wind far along a slip layer.
    """
    axes = as_tensor(deformation.lattice.grid.direction.T, dtype=np.float64)
    probes = SLOPE_MM * torch.cat([axes.new_zeros(1, 3), axes])[:, None]
    todo, misses = torch.arange(len(points)), points.new_empty(len(points))
    for number in range(MAX_STEPS + 1):
        near = points[todo] + probes
        images = near + deformation.displacement(near.view(-1, 3)).view_as(near)
        errors = images[0] - targets[todo]
        misses[todo] = miss = errors.norm(dim=1)
        (left,) = (miss > tolerance_mm).nonzero(as_tuple=True)
        if not len(left) or number == MAX_STEPS:
            break
        todo, error = todo[left], errors[left].T
        a, b, c = ((images[1:, left] - images[0, left]) / SLOPE_MM).mT
        rows = cross(b, c), cross(c, a), cross(a, b)
        step = (torch.stack([dot(row, error) for row in rows], 1) / dot(a, rows[0])[:, None]) @ axes
        # The limit never repeats, so no point can circle between cells.
        limit = (miss[left] * (number < LONG_STEPS)).clamp(
            min=LONGEST_STEP_MM * STEP_RANGE ** -(number * GOLDEN % 1)
        )
        points[todo] -= (step * (limit / step.norm(dim=1)).clamp(max=1)[:, None]).nan_to_num(0)
    return points, misses
