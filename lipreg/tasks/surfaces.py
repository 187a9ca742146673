"""Distances to meshes by libigl, and meshes from masks and fields by marching cubes."""

import math

import numpy as np

from lipreg.cores import sharing_cores
from lipreg.errors import InputError, LipregError
from lipreg.geometry import Volume, bounding_box
from lipreg.io.extras import require
from lipreg.io.meshes import Mesh
from lipreg.tasks.field import Field

_STRIDE = 4


def sample_surface(mesh: Mesh, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, 3) points, uniform over the area."""
    trimesh = require("trimesh", "tasks")
    surface = trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)
    if not surface.area > 0:
        raise InputError("the mesh has no area")
    return np.asarray(trimesh.sample.sample_surface(surface, count, seed=rng)[0])


def offsets_from(mesh: Mesh, points: np.ndarray) -> np.ndarray:
    """(N, 3) vectors to the points from their nearest points on the mesh."""
    igl = require("igl", "tasks")
    return np.asarray(
        points - igl.point_mesh_squared_distance(points, mesh.vertices, mesh.faces)[2]
    )


def inside(mesh: Mesh, points: np.ndarray) -> np.ndarray:
    """Which of (N, 3) points the mesh winds round. That bridges holes, and allows inward faces."""
    igl, trimesh = require("igl", "tasks"), require("trimesh", "tasks")
    # libigl sums in float32, so the coordinates are centred first.
    centre, size = mesh.vertices.mean(0), np.ptp(mesh.vertices)
    joined = trimesh.Trimesh((mesh.vertices - centre) / size, mesh.faces)
    faces = joined.faces if joined.is_winding_consistent else igl.bfs_orient(joined.faces)[0]
    return np.abs(igl.fast_winding_number(joined.vertices, faces, (points - centre) / size)) > 0.5


@sharing_cores()
def chamfer_distance(first: Mesh, second: Mesh, *, samples: int = 30_000) -> float:
    """The mean distance from one surface to the other, unsquared, averaged over both directions."""
    rng = np.random.default_rng(0)
    offsets = [
        offsets_from(target, sample_surface(source, samples, rng))
        for source, target in ((first, second), (second, first))
    ]
    return float(np.linalg.norm(offsets, axis=-1).mean())


def mask_surface(mask: Volume) -> Mesh:
    """The closed surface round the nonzero voxels, in LPS mm."""
    if not mask.array.any():
        raise InputError("the mask is empty")
    if mask.array.min() < 0:
        raise InputError("the mask has negative values, like a CT: its background must be 0")
    solid = mask.crop(bounding_box(mask))
    mesh = _zero_level(0.5 - np.pad(solid.array != 0, 1).astype(np.float32))
    return Mesh(solid.grid.to_world(mesh.vertices - 1), mesh.faces)


def field_surface(field: Field, cells: int) -> Mesh:
    """The zero level of a 1-Lipschitz field, with `cells` along the longest side of its box."""
    low, high = field.box
    cell = 2 * field.length / cells
    shape = np.ceil((high - low) / cell / _STRIDE).astype(int)
    centres = np.moveaxis(np.indices(shape), 0, -1) * _STRIDE + (_STRIDE - 1) / 2
    values = field(low + cell * centres)[..., 0].astype(np.float32) / cell
    for axis in range(3):
        values = values.repeat(_STRIDE, axis)
    # The bound rules the surface out of the other cells, where only the sign matters.
    near = np.abs(values) <= math.sqrt(3) * (_STRIDE + 1) / 2
    values[near] = field(low + cell * np.argwhere(near))[:, 0] / cell
    if not values.min() < 0 < values.max():
        raise LipregError("the field has no surface: the shape is too thin, or needs more steps")
    mesh = _zero_level(np.pad(values, 1, constant_values=1))
    return Mesh(low + cell * (mesh.vertices - 1), mesh.faces)


def _zero_level(values: np.ndarray) -> Mesh:
    """In array indices, with faces that look towards the positive side."""
    vertices, faces = require("skimage.measure", "tasks").marching_cubes(values, 0)[:2]
    return Mesh(vertices.astype(float), faces.astype(np.int64))
