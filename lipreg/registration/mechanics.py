"""Tissue mechanics from a field, and lung function from two aligned CTs."""

import numpy as np

from lipreg.geometry import Grid, Volume
from lipreg.registration.deformation import Deformation
from lipreg.registration.filters import blur, coarsened
from lipreg.registration.sampling import as_tensor

# Galbán et al. 2012.
EMPHYSEMA_HU, AIR_TRAPPING_HU = -950, -856
PRM_CLASSES = {1: "normal", 2: "fsad", 3: "emphysema", 4: "unclassified"}
# Single voxels are too noisy for a ratio of densities.
DENSITY_BLUR_MM = 5.0


def principal_strains(deformation: Deformation, grid: Grid) -> np.ndarray:
    """(*grid.shape, 3) singular values of J, less 1, from the largest to the smallest."""
    lattice = deformation.lattice
    along_axes = np.stack([np.gradient(lattice.array.astype(float), axis=a) for a in range(3)], -1)
    jacobians = np.eye(3) + along_axes @ np.linalg.inv(lattice.grid.affine[:3, :3])
    squares = np.linalg.eigvalsh(jacobians.swapaxes(-1, -2) @ jacobians)[..., ::-1]
    strains = Volume((np.sqrt(squares.clip(0)) - 1).astype(np.float32), lattice.grid)
    return Deformation(strains).dense(grid).array


def density_ventilation(inhale: np.ndarray, exhale: np.ndarray, mask: Volume) -> np.ndarray:
    """The air that tissue gains over the air that it holds at exhale, from aligned HU.

    It takes tissue mass as conserved: 1000 (H_in - H_ex) / (H_ex (1000 + H_in)).
    """
    # Vessels and tumours hold no air to gain.
    weight = as_tensor(mask.array & (inhale < -250) & (exhale < -250))
    sparse = coarsened(mask.grid, DENSITY_BLUR_MM / 2)
    total, *sums = (
        blur(blur(values, mask.grid, DENSITY_BLUR_MM, sparse), sparse, 0.0, mask.grid)
        for values in (weight, as_tensor(inhale) * weight, as_tensor(exhale) * weight)
    )
    full, empty = ((part / total.clamp(min=1e-6)).clamp(-995, -250) for part in sums)
    return (1000 * (full - empty) / (empty * (1000 + full))).numpy()


def parametric_response(inhale: np.ndarray, exhale: np.ndarray) -> np.ndarray:
    """The key in `PRM_CLASSES` of each voxel, from aligned HU."""
    classes = np.array([1, 2, 4, 3], np.uint8)
    return classes[np.uint8(2) * (inhale < EMPHYSEMA_HU) + (exhale < AIR_TRAPPING_HU)]
