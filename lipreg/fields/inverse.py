"""The inverse of a deformation, solved for at every point and voxel that is asked for."""

import numpy as np
import torch
from torch import Tensor

from lipreg.errors import RegistrationError
from lipreg.fields.cells import Cells
from lipreg.fields.certificate import unproven
from lipreg.fields.deformation import Deformation, Motion, lattice_grid
from lipreg.fields.jacobians import differences, dot
from lipreg.fields.repair import unfold
from lipreg.fields.sampling import CPU, as_tensor, chunk_size, world_points
from lipreg.geometry import Grid, Volume
from lipreg.nn import full_precision

# An inverse that misses its target by more than this has not converged.
LIMIT_MM = 0.01
# The misses that are aimed at. Squeezed tissue magnifies one by up to 20 on the way back.
POINT_MISS_MM, VOXEL_MISS_MM = 1e-4, 2e-3
MAX_STEPS = 100
# A point whose step has been halved to this sits on a kink, and steps off it whatever the gain.
SHORTEST_STEP = 0.05
# A coarse inverse starts the voxels off, and its slopes serve for their first steps.
GUIDE_MM, GUIDED_STEPS = 5.0, 2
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
    """The best points that Newton's method finds for `targets`, and by how many mm each misses."""
    if starts is None:
        middle = as_tensor(deformation.lattice.grid.corners(), dtype=np.float64).mean(0)[None]
        starts = targets - deformation.displacement(targets - deformation.displacement(middle))
    size = 16 * chunk_size(CPU)
    parts = zip(targets.split(size), starts.clone().split(size), strict=True)
    found, misses = zip(*(_newton(deformation, *part, tolerance_mm) for part in parts), strict=True)
    return torch.cat(found), torch.cat(misses)


class Inverse(Motion):
    """The inverse of `deformation`, for grids in the box of `grid`."""

    def __init__(self, deformation: Deformation, grid: Grid) -> None:
        self._deformation = deformation
        nodes = lattice_grid(grid, GUIDE_MM)
        targets = world_points(nodes).reshape(-1, 3).double()
        vectors = search(deformation, targets, tolerance_mm=LIMIT_MM)[0] - targets
        self._guide = Deformation(Volume(vectors.float().view(*nodes.shape, 3).numpy(), nodes))

    @full_precision(CPU)
    def on(self, grid: Grid, *, dtype: torch.dtype = torch.float32) -> Tensor:
        guess = self._guide.on(grid.subgrid((0, 0, 0), 1, np.array(grid.shape) + 1))
        slopes = [column.flatten(1) for column in differences(guess, central=False)]
        to_voxels = as_tensor(np.linalg.inv(grid.affine[:3, :3]))
        targets = world_points(grid).movedim(-1, 0).flatten(1)
        vectors = guess[:, :-1, :-1, :-1].flatten(1)

        def errors() -> Tensor:
            return vectors + self._deformation.displacement((targets + vectors).T).T

        for _ in range(GUIDED_STEPS):
            error = errors()
            vectors -= dot(slopes, to_voxels @ error).add_(error)
        error = errors()
        (rest,) = (~(dot(error, error) <= VOXEL_MISS_MM**2)).nonzero(as_tuple=True)
        wanted = targets[:, rest].T.double()
        found = search(self._deformation, wanted, wanted + vectors[:, rest].T, VOXEL_MISS_MM)
        vectors[:, rest] = (_converged(*found) - wanted).T.float()
        return vectors.view(3, *grid.shape).to(dtype)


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
    """Each point's step is halved for as long as it brings no gain."""

    def mapped(x: Tensor) -> Tensor:
        return x + deformation.displacement(x)

    errors = mapped(points) - targets
    damping = torch.ones(len(points), 1, dtype=points.dtype)
    axes = as_tensor(deformation.lattice.grid.direction.T, dtype=np.float64)
    for _ in range(MAX_STEPS):
        (todo,) = (errors.norm(dim=1) > tolerance_mm).nonzero(as_tuple=True)
        if not len(todo):
            break
        x, error, target = points[todo], errors[todo], targets[todo]
        miss = error.norm(dim=1, keepdim=True)
        # Secants as long as the miss see past the kinks between cells.
        reach = miss.clamp(max=1.0)
        columns = [(mapped(x + reach * axis) - target - error) / reach for axis in axes]
        step = torch.linalg.solve_ex(torch.stack(columns, -1), error).result @ axes
        trial = x - damping[todo] * step.nan_to_num(0, 0, 0).clamp(-1e3, 1e3)
        trial_error = mapped(trial) - target
        taken = (trial_error.norm(dim=1, keepdim=True) < miss) | (damping[todo] < SHORTEST_STEP)
        points[todo] = trial.where(taken, x)
        errors[todo] = trial_error.where(taken, error)
        damping[todo] = (damping[todo] / 2).where(~taken, 1.0)
    return points, errors.norm(dim=1)
