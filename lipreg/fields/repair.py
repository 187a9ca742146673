"""The least change that brings a field within its limits."""

import numpy as np
import torch
from torch import Tensor

from lipreg.fields.cells import Cells, Measure
from lipreg.fields.certificate import peak, rounding_strain, unproven
from lipreg.fields.deformation import Deformation
from lipreg.fields.filters import blur
from lipreg.fields.jacobians import Gradients, squeeze, strain
from lipreg.fields.mending import MAX_STEPS, MAX_VISITS, Limits, relieve, unfold
from lipreg.fields.sampling import CPU, as_tensor
from lipreg.fields.stiffening import Stiff
from lipreg.geometry import Volume

# No line in tissue may shrink below 1 - MAX_SQUEEZE of its length.
MAX_SQUEEZE = 0.95
# Cells above the first load are pulled towards the second. Aiming inside lets the iteration end.
NEARLY_FULL, AIMED_LOAD = 0.98, 0.96
# A strong pull is quick, but neighbours can pass an excess to and fro for ever. So it fades.
STRONG_PULL, STRONG_STEPS = 4.0, 15
RELIEVED_LOAD = 0.998  # which float32 leaves safely below 1
# The lattice is rounded when it is shrunk, turned and halved, and the voxels after that.
ROUNDINGS = 4
HARMLESS_EXCESS = 1.002  # shrinking by this moves no tissue by more than about 0.1 mm
MENDINGS = 3  # of the strain and of the folds, each of which can undo a little of the other
PINNED_STEPS = 30  # of unfolding, before stiff tissue has to give way too
RETURNS_MM = (4.0, 6.0, 9.0, 14.0, 20.0, 30.0, 45.0)
LEAST_DET = 0.01  # above what rounding on the voxels can take away


def hold(
    field: Volume,
    weights: np.ndarray,
    budget: float,
    voxel_mm: float,
    device: torch.device = CPU,
    posing: float = 0.0,
) -> Volume:
    """A field near `field` that cannot fold and keeps its strain within `budget`.

    Cells over the budget are mended. Those that still break a limit contract towards their mean
    displacement, from coarse to fine, and nodes with high `weights` move least. If unfolding
    cannot finish the work, one global factor does.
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
    if (relieved := _relieved(field, limits[strain])) and excess(field := relieved) <= 1:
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
        mended = field
        for _ in range(MENDINGS):
            mended = _relieved(mended, limits[strain]) or mended
            cells = Cells(Volume(np.copy(mended.array), field.grid))
            if len(unfold(cells, unproven(cells, cells.ceilings(), rounding), LEAST_DET, rounding)):
                break
            if peak(cells, cells.ceilings(), strain) <= limits[strain]:
                return cells.field()
            mended = cells.field()
    return _shrunk(field, weights, over)


def reconciled(
    shaped: Volume, sound: Volume, stiff: Stiff, budget: float, rounding: float
) -> Volume:
    """`shaped`, which keeps the `stiff` cells' budgets, brought within `budget` and unfolded.

    Where mending cannot do that, it goes back to the `sound` field, over ever wider regions.
    """
    grid, most = shaped.grid, budget - rounding
    cells = Cells(Volume(np.copy(shaped.array), grid))
    limits = stiff.limits(cells, RELIEVED_LOAD * most)
    free = torch.ones(cells.nodes.shape[1]).index_fill_(0, torch.from_numpy(stiff.nodes(grid)), 0)
    for _ in range(MENDINGS):
        relieve(cells, (cells.ceilings() > limits.strains).nonzero()[:, 0], limits)
        if not len(folded := unproven(cells, cells.ceilings(), rounding)):
            break
        stuck = unfold(cells, folded, LEAST_DET, rounding, PINNED_STEPS, free)
        unfold(cells, stuck, LEAST_DET, rounding)
    start, end = (as_tensor(np.moveaxis(field.array, -1, 0)) for field in (cells.field(), sound))
    share = torch.zeros(grid.shape)
    for sigma_mm in RETURNS_MM:
        field = Volume(start.lerp(end, share).movedim(0, -1).numpy(), grid)
        cells = Cells(field)
        ceilings = cells.ceilings()
        (steep,) = (ceilings > most).nonzero(as_tuple=True)
        over = steep[cells.highest(steep, strain) > most]
        if ceilings.max().isnan():
            break
        if not len(faulty := torch.cat([over, unproven(cells, ceilings, rounding)])):
            return field
        marks = torch.zeros(grid.shape)
        marks.view(-1)[cells.corners(faulty).flatten()] = 1
        near = blur(marks, grid, sigma_mm, grid)
        share = share.maximum(near.div_(near[marks > 0].min()).clamp_(max=1))
    return sound


def _relieved(field: Volume, budget: float) -> Volume | None:
    """None if no cell is over the budget."""
    cells = Cells(Volume(np.copy(field.array), field.grid), within=field.grid)
    if peak(cells, ceilings := cells.ceilings(), strain, budget) <= budget:
        return None
    limits = Limits.of(cells, RELIEVED_LOAD * budget)
    relieve(cells, (ceilings > limits.strains).nonzero()[:, 0], limits)
    return cells.field()


def _shrunk(field: Volume, weights: np.ndarray, factor: float) -> Volume:
    centre = np.average(field.array.reshape(-1, 3), 0, weights.ravel()).astype(np.float32)
    return Volume(centre + (field.array - centre) / np.float32(factor), field.grid)


def _contracted(field: Volume, weights: np.ndarray, limits: dict[Measure, float]) -> Volume:
    def load(gradients: Gradients) -> Tensor:
        return torch.stack([measure(gradients) / most for measure, most in limits.items()]).amax(0)

    cells = Cells(Volume(np.copy(field.array), field.grid), within=field.grid)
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
