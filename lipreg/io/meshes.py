"""Triangle meshes, in the coordinates of their files."""

from dataclasses import dataclass

import numpy as np

from lipreg.errors import InputError
from lipreg.io.atomic import staged_file
from lipreg.io.extras import require
from lipreg.io.paths import PathLike, existing_path, output_suffix
from lipreg.io.stored import damaged

MESH_SUFFIXES = (".obj", ".ply", ".stl", ".off")


@dataclass(frozen=True, eq=False)
class Mesh:
    """(V, 3) `vertices` and (F, 3) `faces` that index them."""

    vertices: np.ndarray
    faces: np.ndarray


def read_mesh(source: PathLike | Mesh) -> Mesh:
    """A checked mesh in float64 and int64, without the vertices that no face uses."""
    label = "the mesh"
    if not isinstance(source, Mesh):
        trimesh = require("trimesh", "tasks")
        path = existing_path(source, "mesh")
        label = f"mesh {path}"
        try:
            loaded = trimesh.load_mesh(path, process=False, skip_materials=True)
        except Exception:  # trimesh's parsers raise whatever the bad bytes happen to cause
            raise damaged(label, "mesh") from None
        source = Mesh(loaded.vertices, loaded.faces)
    vertices, faces = np.asarray(source.vertices, float), np.asarray(source.faces, np.int64)
    if not faces.size or faces.shape[1:] != (3,) or vertices.shape[1:] != (3,):
        raise InputError(f"{label} holds no triangles")
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise InputError(f"{label} has faces whose vertices are missing")
    used, faces = np.unique(faces, return_inverse=True)
    if not np.isfinite(vertices[used]).all():
        raise InputError(f"{label} has NaN or infinite vertices")
    return Mesh(vertices[used], faces.reshape(-1, 3))


def write_mesh(path: PathLike, mesh: Mesh) -> None:
    """Write a mesh atomically, in the format of its suffix."""
    trimesh = require("trimesh", "tasks")
    kind = output_suffix(path, MESH_SUFFIXES)[1:]
    with staged_file(path) as staged:
        trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).export(staged, kind)
