"""The rigid and affine parts of a motion. A patient's turn is no strain."""

import numpy as np
from scipy.spatial.transform import Rotation

from lipreg.fields.deformation import Deformation
from lipreg.fields.sampling import as_tensor, world_points
from lipreg.geometry import Grid, Volume, mapped


def overall_turn(field: Volume, points: np.ndarray) -> np.ndarray:
    """The rotation matrix of the rigid motion that is nearest to `field` at (N, 3) points."""
    return turn_between(points, Deformation(field).forward(points))


def turn_between(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The same for a motion that takes (N, 3) `starts` to `ends`."""
    if not np.isfinite(ends).all():
        return np.eye(3)
    return Rotation.align_vectors(ends - ends.mean(0), starts - starts.mean(0))[0].as_matrix()


def nearest_matrix(deformation: Deformation, points: np.ndarray) -> np.ndarray:
    """The 4 × 4 affine map that is nearest to a deformation at (N, 3) points."""
    rows = np.linalg.lstsq(np.c_[points, np.ones(len(points))], deformation.forward(points))[0]
    return np.r_[rows.T, np.eye(1, 4, 3)]


def nearest_turn(matrix: np.ndarray) -> np.ndarray:
    """The rotation in an affine map, with its reflection if it has one."""
    left, _, right = np.linalg.svd(matrix[:3, :3])
    return np.asarray(left @ right)


def rigid_part(matrix: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The 4 × 4 rigid motion with the turn of an affine one, which agrees with it at `centre`."""
    rigid = np.eye(4)
    rigid[:3, :3] = nearest_turn(matrix)
    rigid[:3, 3] = mapped(matrix, centre) - mapped(rigid, centre)
    return rigid


def degrees_of(turn: np.ndarray) -> float:
    return float(np.degrees(Rotation.from_matrix(turn).magnitude()))


def turned(field: Volume, turn: np.ndarray) -> Volume:
    """The motion of `field`, followed by a rotation about the middle of its grid."""
    grid, linear = field.grid, np.eye(4)
    linear[:3, :3] = turn - np.eye(3)
    linear[:3, 3] = -linear[:3, :3] @ grid.corners().mean(0)
    spins = world_points(Grid(grid.shape, linear @ grid.affine)).movedim(-1, 0)
    spins.view(3, -1).addmm_(as_tensor(turn), as_tensor(np.moveaxis(field.array, -1, 0)).flatten(1))
    return Volume(spins.movedim(0, -1).numpy(), grid)
