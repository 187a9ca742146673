"""Tissue mechanics from a field, and lung function from two aligned CTs."""

import numpy as np
import torch

from lipreg.cores import in_parallel
from lipreg.fields.deformation import Deformation
from lipreg.fields.filters import blur, coarsened
from lipreg.fields.jacobians import differences, stretches
from lipreg.fields.sampling import CPU, as_tensor, rows_of, values_at
from lipreg.fields.spreading import spread
from lipreg.geometry import Grid, Volume
from lipreg.io.streams import Stream, thin_slabs

# Galbán et al. 2012.
EMPHYSEMA_HU, AIR_TRAPPING_HU = -950, -856
PARENCHYMA_HU = -500  # as in Genentech's topological_PRM
PRM_CLASSES = {1: "normal", 2: "fsad", 3: "emphysema", 4: "unclassified"}
# Single voxels are too noisy for a ratio of densities.
DENSITY_BLUR_MM = 5.0
# Vessels and tumours, which are denser, hold no air to gain. At pure air the ratio has no value.
AERATED_HU = (-995, -250)
# The slip layer is filled from this far round it, and from other tissue only if the mask has none.
BESIDE_SLIP_MM, OTHER_TISSUE_WEIGHT = 6.0, 1e-3


def principal_stretches(deformation: Deformation, grid: Grid) -> np.ndarray:
    """(*grid.shape, 3) singular values of J, from the largest to the smallest."""
    lattice = deformation.lattice.crop(deformation.lattice.grid.box_round(grid, 1))
    values = np.empty((3, *lattice.grid.shape), np.float32)

    def fill(rows: slice) -> None:
        start = max(rows.start - 1, 0)
        near = lattice.array[start : rows.stop + 1] @ lattice.grid.direction
        changes = differences(as_tensor(np.moveaxis(near, -1, 0), dtype=float), central=True)
        own = slice(rows.start - start, rows.stop - start)
        steps = zip(changes, lattice.grid.spacing, strict=True)
        values[:, rows] = stretches([change[:, own] / spacing for change, spacing in steps]).numpy()

    in_parallel(fill, thin_slabs(lattice.grid.shape, 2**17))
    return Deformation(Volume(np.moveaxis(values, 0, -1), lattice.grid)).dense(grid).array


def mend_slip(maps: list[np.ndarray], mask: Volume, slipping: np.ndarray) -> None:
    """Where the mask's tissue is `slipping`, give `maps` the values of the tissue beside it."""
    if not len(flat := np.flatnonzero(slipping & mask.array)):
        return
    voxels = np.unravel_index(flat, mask.grid.shape)
    weight = np.where(mask.array, np.float32(1), np.float32(OTHER_TISSUE_WEIGHT))
    weight[slipping] = 0
    means = _weighted_sums(maps, weight, mask.grid, BESIDE_SLIP_MM)
    total, *sums = values_at(means, mask.grid.to_world(np.transpose(voxels))).T
    for values, own in zip(maps, sums, strict=True):
        values[voxels] = np.divide(own, total, out=values[voxels], where=total > 0)


def density_ventilation(inhale: np.ndarray, exhale: np.ndarray, mask: Volume) -> np.ndarray:
    """The air that tissue gains over the air that it holds at exhale, from aligned HU.

    It takes tissue mass as conserved: 1000 (H_in - H_ex) / (H_ex (1000 + H_in)).
    """
    weight = mask.array & (inhale < AERATED_HU[1]) & (exhale < AERATED_HU[1])
    sparse = _weighted_sums([inhale, exhale], weight, mask.grid, DENSITY_BLUR_MM)

    def slab(rows: slice) -> np.ndarray:
        total, *sums = spread(sparse, rows_of(mask.grid, rows), CPU, torch.float32)
        full, empty = ((part / total.clamp(min=1e-6)).clamp_(*AERATED_HU) for part in sums)
        return (1000 * (full - empty) / (empty * (1000 + full))).numpy()

    return Stream(mask.grid, [slab]).volume().array


def median_below(values: np.ndarray, level: float) -> np.ndarray:
    """Whether the median of each voxel's 3 × 3 × 3 lies below a level: whether most of them do."""
    counts = np.pad(values < level, 1, "edge").view(np.uint8)
    for axis in range(3):
        rows = np.moveaxis(counts, axis, 0)
        counts = np.moveaxis(rows[:-2] + rows[1:-1] + rows[2:], 0, axis)
    return counts > 13


def lucency(values: np.ndarray, offset: float, *, is_inhale: bool) -> np.ndarray:
    """After a median filter: 0 in vessels, 1 in lung, and 2 below the phase's limit."""
    limits = PARENCHYMA_HU, EMPHYSEMA_HU if is_inhale else AIR_TRAPPING_HU
    lung, lucent = (median_below(values, limit + offset).view(np.uint8) for limit in limits)
    return lung + lucent


def parametric_response(inhale: np.ndarray, exhale: np.ndarray) -> np.ndarray:
    """The key in `PRM_CLASSES` of each voxel, or 0, from the aligned `lucency` of both scans."""
    return np.array([[0, 0, 0], [0, 1, 2], [0, 4, 3]], np.uint8)[inhale, exhale]


def _weighted_sums(
    maps: list[np.ndarray], weight: np.ndarray, grid: Grid, sigma_mm: float
) -> Volume:
    """On fewer voxels: the blurred `weight`, and then each of the maps under it, as channels."""
    sparse, product = coarsened(grid, sigma_mm / 2), np.empty(grid.shape, np.float32)
    sums = [
        blur(as_tensor(np.multiply(values, weight, out=product)), grid, sigma_mm, sparse)
        for values in (np.ones(1, np.float32), *maps)
    ]
    return Volume(torch.stack(sums).movedim(0, -1).numpy(), sparse)
