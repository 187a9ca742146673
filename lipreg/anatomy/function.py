"""Tissue mechanics from a field, and lung function from two aligned CTs."""

import numpy as np

from lipreg.fields.deformation import Deformation
from lipreg.fields.filters import blur, coarsened
from lipreg.fields.jacobians import differences, stretches
from lipreg.fields.sampling import as_tensor
from lipreg.geometry import Grid, Volume

# Galbán et al. 2012.
EMPHYSEMA_HU, AIR_TRAPPING_HU = -950, -856
PRM_CLASSES = {1: "normal", 2: "fsad", 3: "emphysema", 4: "unclassified"}
# Single voxels are too noisy for a ratio of densities.
DENSITY_BLUR_MM = 5.0
# Vessels and tumours, which are denser, hold no air to gain. At pure air the ratio has no value.
AERATED_HU = (-995, -250)


def principal_stretches(deformation: Deformation, grid: Grid) -> np.ndarray:
    """(*grid.shape, 3) singular values of J, from the largest to the smallest."""
    lattice = deformation.lattice
    along_axes = as_tensor(np.moveaxis(lattice.array @ lattice.grid.direction, -1, 0), dtype=float)
    steps = zip(differences(along_axes, central=True), lattice.grid.spacing, strict=True)
    values = stretches([change / spacing for change, spacing in steps]).float().movedim(0, -1)
    return Deformation(Volume(values.numpy(), lattice.grid)).dense(grid).array


def density_ventilation(inhale: np.ndarray, exhale: np.ndarray, mask: Volume) -> np.ndarray:
    """The air that tissue gains over the air that it holds at exhale, from aligned HU.

    It takes tissue mass as conserved: 1000 (H_in - H_ex) / (H_ex (1000 + H_in)).
    """
    weight = as_tensor(mask.array & (np.maximum(inhale, exhale) < AERATED_HU[1]))
    sparse = coarsened(mask.grid, DENSITY_BLUR_MM / 2)
    total, *sums = (
        blur(blur(values, mask.grid, DENSITY_BLUR_MM, sparse), sparse, 0.0, mask.grid)
        for values in (weight, as_tensor(inhale) * weight, as_tensor(exhale) * weight)
    )
    full, empty = ((part / total.clamp(min=1e-6)).clamp(*AERATED_HU) for part in sums)
    return (1000 * (full - empty) / (empty * (1000 + full))).numpy()


def parametric_response(inhale: np.ndarray, exhale: np.ndarray) -> np.ndarray:
    """The key in `PRM_CLASSES` of each voxel, from aligned HU."""
    classes = np.array([1, 2, 4, 3], np.uint8)
    return classes[np.uint8(2) * (inhale < EMPHYSEMA_HU) + (exhale < AIR_TRAPPING_HU)]
