"""Images pulled through a deformation."""

import numpy as np

from lipreg.errors import InputError
from lipreg.geometry import Grid, Volume
from lipreg.nn import full_precision
from lipreg.registration.deformation import Deformation, rows_of, slabs
from lipreg.registration.hounsfield import hounsfield_offset
from lipreg.registration.sampling import CPU, Sampler, as_tensor, world_points


@full_precision(CPU)
def resample(
    image: Volume,
    grid: Grid,
    deformation: Deformation | None = None,
    *,
    labels: bool = False,
    fill: float | None = 0.0,
) -> Volume:
    """`image` at x + u(x) for every voxel x of `grid`, and `fill` outside the image.

    Labels come from the nearest voxel and keep their type. Other images become float32.
    Without a `fill`, the image's border continues.
    """
    to_index = np.linalg.inv(image.grid.affine)
    # Positions are array indices of `image` from here on, which float32 holds precisely.
    indices = Grid(grid.shape, to_index @ grid.affine)
    mm_to_index = as_tensor(to_index[:3, :3])
    shape = image.grid.shape
    if labels:
        voxels = image.array.ravel()
    else:
        sampler = Sampler(as_tensor(image.array)[None], Grid(shape, np.eye(4)))
    result = np.empty(grid.shape, image.array.dtype if labels else np.float32)
    for rows in slabs(grid):
        points = world_points(rows_of(indices, rows)).view(-1, 3)
        if deformation is not None:
            points.T.addmm_(mm_to_index, deformation.on(rows_of(grid, rows)).flatten(1))
        a, b, c = points.T.add(0.5).floor_().numpy()
        outside = (a < 0) | (a >= shape[0]) | (b < 0) | (b >= shape[1]) | (c < 0) | (c >= shape[2])
        if labels:
            nearest = tuple(axis.astype(np.intp) for axis in (a, b, c))
            values = voxels[np.ravel_multi_index(nearest, shape, mode="clip")]
        else:
            values = sampler(points).numpy().ravel()
        if fill is not None:
            values[outside] = fill
        result[rows] = values.reshape(-1, *grid.shape[1:])
    return Volume(result, grid)


def mask_on(mask: Volume, grid: Grid) -> Volume:
    """The nonzero voxels of `mask` as booleans on `grid`, matched in world space."""
    nonzero = Volume(mask.array != 0, mask.grid).oriented(grid.direction)
    if nonzero.grid.matches(grid):
        return Volume(nonzero.array, grid)
    return resample(nonzero, grid, labels=True)


def check_overlap(grid: Grid, space: Grid, name: str, side: str) -> None:
    """Refuse a grid that has nothing in common with the `side` image's, which is `space`."""
    for a, b in ((grid, space), (space, grid)):
        probes = a.subgrid((0, 0, 0), (np.array(a.shape) - 1) / 31, (32, 32, 32))
        if b.contains(world_points(probes).numpy()).any():
            return
    raise InputError(
        f"{name} does not overlap the {side} image of this transform; it may belong to the other "
        "image or to another case, or have lost its origin"
    )


def default_fill(image: Volume, labels: bool) -> float:
    """Air for a CT in HU. In unsigned storage, and in every other image, that is 0."""
    if labels or image.array.min() > -500:
        return 0.0
    # A tightly cropped or masked CT lacks the soft tissue by which CT is recognised.
    is_ct = hounsfield_offset(image) == 0 or np.median(image.array[::4, ::4, ::4]) < -400
    return -1000.0 if is_ct else 0.0


def looks_like_labels(image: Volume) -> bool:
    """Whether the image holds whole numbers from -1 up, most of which come in patches."""
    if image.array.min() < -1:
        return False
    filled = np.flatnonzero(image.array.any((1, 2)))
    sample = image.array[filled[:: max(len(filled) // 8, 1)]]
    if (sample != sample.round()).any():
        return False
    labelled = sample[..., :-1] != 0
    values, neighbours = sample[..., :-1][labelled], sample[..., 1:][labelled]
    # Each value has one vote, so that a CT's constant air cannot outvote its tissue.
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    in_patches = np.bincount(which, (neighbours == values) | (neighbours == 0)) / counts
    return not len(values) or bool(np.median(in_patches) >= 0.5)
