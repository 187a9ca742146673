"""The overall turn of a patient, which is no strain."""

import numpy as np
from scipy.spatial.transform import Rotation

from lipreg.fields.deformation import Deformation
from lipreg.fields.sampling import as_tensor, world_points
from lipreg.geometry import Volume


def overall_turn(field: Volume, points: np.ndarray) -> np.ndarray:
    """The rotation matrix of the rigid motion that is nearest to `field` at (N, 3) points."""
    mapped = Deformation(field).forward(points)
    if not np.isfinite(mapped).all():
        return np.eye(3)
    return Rotation.align_vectors(mapped - mapped.mean(0), points - points.mean(0))[0].as_matrix()


def degrees_of(turn: np.ndarray) -> float:
    return float(np.degrees(Rotation.from_matrix(turn).magnitude()))


def turned(field: Volume, turn: np.ndarray) -> Volume:
    """The motion of `field`, followed by a rotation about the middle of its grid."""
    offsets = world_points(field.grid) - as_tensor(field.grid.corners().mean(0))
    vectors = as_tensor(field.array) @ as_tensor(turn.T) + offsets @ as_tensor(turn.T - np.eye(3))
    return Volume(vectors.numpy(), field.grid)
