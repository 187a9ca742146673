"""Images pulled through a deformation."""

import numpy as np

from lipreg.geometry import Grid, Volume
from lipreg.registration.deformation import Deformation, rows_of, slabs
from lipreg.registration.sampling import Sampler, as_tensor, world_points


def resample(
    image: Volume,
    grid: Grid,
    deformation: Deformation | None = None,
    *,
    labels: bool = False,
    fill: float = 0.0,
) -> Volume:
    """`image` at x + u(x) for every voxel x of `grid`, and `fill` outside the image.

    Labels come from the nearest voxel and keep their type. Other images become float32.
    """
    to_index = np.linalg.inv(image.grid.affine)
    # Positions are array indices of `image` from here on, which float32 holds precisely.
    indices = Grid(grid.shape, to_index @ grid.affine)
    mm_to_index = as_tensor(to_index[:3, :3].T)
    shape = image.grid.shape
    if labels:
        voxels = image.array.ravel()
    else:
        sampler = Sampler(as_tensor(image.array)[None], Grid(shape, np.eye(4)))
    result = np.empty(grid.shape, image.array.dtype if labels else np.float32)
    for rows in slabs(grid):
        points = world_points(rows_of(indices, rows)).view(-1, 3)
        if deformation is not None:
            points.addmm_(deformation.on(rows_of(grid, rows)).view(-1, 3), mm_to_index)
        a, b, c = points.T.contiguous().add_(0.5).floor_().numpy()
        outside = (a < 0) | (a >= shape[0]) | (b < 0) | (b >= shape[1]) | (c < 0) | (c >= shape[2])
        if labels:
            nearest = tuple(axis.astype(np.intp) for axis in (a, b, c))
            values = voxels[np.ravel_multi_index(nearest, shape, mode="clip")]
        else:
            values = sampler(points).numpy().ravel()
        values[outside] = fill
        result[rows] = values.reshape(-1, *grid.shape[1:])
    return Volume(result, grid)


def mask_on(mask: Volume, grid: Grid) -> Volume:
    """The nonzero voxels of `mask` as booleans on `grid`, matched in world space."""
    nonzero = Volume(mask.array != 0, mask.grid).oriented(grid.direction)
    if nonzero.grid.matches(grid):
        return Volume(nonzero.array, grid)
    return resample(nonzero, grid, labels=True)
