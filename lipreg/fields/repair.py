"""The least change that brings a field within its limits."""

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.cells import Cells, Measure
from lipreg.fields.certificate import least_determinants, peak, rounding_strain, shortfall, unproven
from lipreg.fields.deformation import Deformation
from lipreg.fields.jacobians import Gradients, squeeze, strain
from lipreg.fields.sampling import CPU, as_tensor, chunk_size
from lipreg.geometry import Volume
from lipreg.nn import fitting

# No line in tissue may shrink below 1 - MAX_SQUEEZE of its length.
MAX_SQUEEZE = 0.95
# Cells above the first load are pulled towards the second. Aiming inside lets the iteration end.
NEARLY_FULL, AIMED_LOAD = 0.98, 0.96
# A strong pull is quick, but neighbours can pass an excess to and fro for ever. So it fades.
STRONG_PULL, STRONG_STEPS = 4.0, 15
# A repair stops after this many steps, or this many visits to cells.
MAX_STEPS, MAX_VISITS = 200, 1.5e6
# The lattice is rounded when it is shrunk, turned and halved, and the voxels after that.
ROUNDINGS = 4
HARMLESS_EXCESS = 1.002  # shrinking by this moves no tissue by more than about 0.1 mm
LEAST_DET = 0.01  # above what rounding on the voxels can take away
# Unfolding aims this far above the det J that it needs. Momentum spreads a long fold quickly.
OVERSHOOT, MOMENTUM = 0.05, 0.9
SHEAR_MM = 1.0  # across a cell; from here on it moves along its shear as readily as across it


def hold(
    field: Volume,
    weights: np.ndarray,
    budget: float,
    voxel_mm: float,
    device: torch.device = CPU,
    posing: float = 0.0,
) -> Volume:
    """A field near `field` that cannot fold and keeps its strain within `budget`.

    Cells that break a limit contract towards their mean displacement, from coarse to fine. Nodes
    with high `weights` move least. If unfolding cannot finish the work, one global factor does.
    A field that is within the limits, or not finite, is returned itself. `posing` is the strain
    that rounding may add once a rigid motion has followed.
    """
    rounding = ROUNDINGS * rounding_strain(field, voxel_mm) + posing
    if not np.isfinite(rounding):
        return field
    limits: dict[Measure, float] = {strain: budget - rounding, squeeze: MAX_SQUEEZE - rounding}
    if min(limits.values()) <= 0:
        return _shrunk(field, weights, np.inf)

    def excess(candidate: Volume) -> float:
        cells = Cells(candidate, device, candidate.grid)
        ceilings = cells.ceilings()
        return max(peak(cells, ceilings, measure, most) / most for measure, most in limits.items())

    if excess(field) <= 1:
        return field
    for stride in (8, 4, 2, 1):
        box = (slice(None, None, stride),) * 3
        coarse = field.crop(box)
        if min(coarse.grid.shape) > 1:
            relaxed = _contracted(coarse, weights[box], limits)
            change = Deformation(Volume(relaxed.array - coarse.array, coarse.grid))
            field = Volume(field.array + change.dense(field.grid).array, field.grid)
    if (over := excess(field)) > HARMLESS_EXCESS:
        # A squeeze beyond its limit need not fold, and mending what does moves far less tissue.
        cells = Cells(Volume(field.array.copy(), field.grid))
        stuck = unfold(cells, unproven(cells, cells.ceilings(), rounding), LEAST_DET, rounding)
        if not len(stuck) and peak(cells, cells.ceilings(), strain) <= limits[strain]:
            return cells.field()
    return _shrunk(field, weights, over)


def unfold(
    cells: Cells, short: Tensor, least_det: float, rounding: float = 0.0, steps: int = MAX_STEPS
) -> Tensor:
    """Move nodes until det J is above `least_det` in the `short` cells and in all that they touch.

    Each cell takes the shortest step that would mend it. Returns the cells that still fall short.
    """
    moved, velocity = short[:0], cells.nodes[:, :0]
    visits = 0
    for _ in range(steps):
        if not len(short) or (visits := visits + len(short)) > MAX_VISITS:
            break
        corners = cells.corners(short)
        parts = corners.split(chunk_size(short.device), 1)
        moves = torch.cat(
            [
                _mending(cells, cells.vectors(part), least_det + OVERSHOOT, rounding)
                for part in parts
            ],
            2,
        )
        nodes, places, counts = corners.unique(return_inverse=True, return_counts=True)
        step = moves.new_zeros(3, len(nodes)).index_add_(1, places.flatten(), moves.flatten(1))
        step /= counts.sqrt()
        # Nodes that are still in a short cell keep their speed.
        again = torch.searchsorted(nodes, moved).clamp_(max=len(nodes) - 1)
        step.index_add_(1, again, velocity * (nodes[again] == moved), alpha=MOMENTUM)
        cells.nodes.index_add_(1, nodes, step)
        moved, velocity, touched = nodes, step, cells.around(nodes)
        short = touched[least_determinants(cells, touched, rounding) < least_det]
    return short


def _mending(cells: Cells, vectors: Tensor, aim: float, rounding: float) -> Tensor:
    """Newton's step for (3, 8, N) corners, on the sum of the squares of what each cell lacks."""
    with fitting(vectors.device):
        corners = vectors.clone().requires_grad_()
        cost = (aim + shortfall(cells.gradients(corners), rounding)).relu().square().sum(0)
        (slope,) = torch.autograd.grad(cost.sum(), corners)
    # A sheared cell may move more freely along its shear, which only reshapes the slip layer.
    spread = vectors - vectors.mean(1, keepdim=True)
    covariance = (spread[:, None] * spread).mean(2, keepdim=True)
    direction = slope + (covariance * slope).sum(1) / SHEAR_MM**2
    return direction * (-2 * cost.detach() / (slope * direction).sum((0, 1)).clamp(min=1e-12))


def _shrunk(field: Volume, weights: np.ndarray, factor: float) -> Volume:
    centre = np.average(field.array.reshape(-1, 3), 0, weights.ravel()).astype(np.float32)
    return Volume(centre + (field.array - centre) / np.float32(factor), field.grid)


def _contracted(field: Volume, weights: np.ndarray, limits: dict[Measure, float]) -> Volume:
    def load(gradients: Gradients) -> Tensor:
        return torch.stack([measure(gradients) / most for measure, most in limits.items()]).amax(0)

    cells = Cells(Volume(field.array.copy(), field.grid), within=field.grid)
    inertia = as_tensor(weights).flatten()
    (active,) = (cells.ceilings() > min(limits.values())).nonzero(as_tuple=True)
    visits = 0
    for step in range(MAX_STEPS):
        loads = cells.highest(active, load).float()
        visits += len(active)
        if not (loads > 1).any() or visits > MAX_VISITS:
            break
        corners, loads = cells.corners(active[loads > NEARLY_FULL]), loads[loads > NEARLY_FULL]
        u, masses = cells.nodes[:, corners], inertia[corners]
        mean = (u * masses).sum(1, keepdim=True) / masses.sum(0)
        gain = STRONG_PULL if step < STRONG_STEPS else STRONG_STEPS / step
        pull = (mean - u) * (gain * (1 - AIMED_LOAD / loads)).clamp(max=1) / len(corners)
        cells.nodes.index_add_(1, corners.flatten(), pull.flatten(1))
        active = cells.around(corners)
    return cells.field()
