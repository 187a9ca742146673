"""Signed distance fields that are 1-Lipschitz by construction."""

import json
import os
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from lipreg.cores import sharing_cores
from lipreg.errors import InputError
from lipreg.io.atomic import staged_folder
from lipreg.io.images import ImageLike, read_volume
from lipreg.io.meshes import MESH_SUFFIXES, Mesh, read_mesh, write_mesh
from lipreg.io.paths import PathLike, suffix_of
from lipreg.nn import Activation, choose_device, fitting, jacobian
from lipreg.tasks import surfaces
from lipreg.tasks.field import Field, half_length
from lipreg.tasks.training import Options, complete, fit, new_field

DEFAULTS = Options(
    layer="projected",
    allocation="uniform",
    width=64,
    depth=8,
    steps=1000,
    batch=512,
    learning_rate=0.02,
)
FILES = ("field.safetensors", "surface.ply", "metrics.json")
NORMAL_WEIGHT = EIKONAL_WEIGHT = 0.05
SLOPE_STRIDE = 4  # the slopes' terms cost as much as the rest, so only every n-th step has them
_POOL = 200_000


@dataclass(frozen=True, eq=False)
class Shape:
    """A signed distance `field`, negative inside, and its zero level, in the input's units.

    `chamfer` compares `surface` with the input, whose bounding box has the given `diagonal`.
    """

    field: Field
    surface: Mesh
    chamfer: float
    diagonal: float
    empirical_constant: float
    losses: list[float]

    def metrics(self) -> dict[str, float]:
        return {
            "chamfer": self.chamfer,
            "chamfer_percent_of_diagonal": 100 * self.chamfer / self.diagonal,
            "empirical_constant": self.empirical_constant,
            "bound": self.field.bound,
        }

    def save(self, folder: PathLike) -> None:
        """Write the field, the surface and the metrics."""
        with staged_folder(folder, FILES) as stage:
            field, surface, metrics = (Path(stage, name) for name in FILES)
            self.field.save(field)
            write_mesh(surface, self.surface)
            metrics.write_text(json.dumps(self.metrics(), indent=2) + "\n")


@sharing_cores()
def sdf(
    source: Mesh | ImageLike,
    *,
    activation: Activation = "householder",
    cells: int = 192,
    **options: Unpack[Options],
) -> Shape:
    """Fit the signed distance to a mesh, which may have holes, or to the nonzero voxels of a mask.

    Args:
        cells: how many marching cubes span the longest side when the surface is extracted.
    """
    options = complete(options, DEFAULTS)
    if not 16 <= cells <= 1024:
        raise InputError(f"cells must lie between 16 and 1024, not {cells}")
    is_file = isinstance(source, str | os.PathLike) and suffix_of(source, MESH_SUFFIXES)
    if is_file or isinstance(source, Mesh):
        mesh = read_mesh(source)  # type: ignore[arg-type]
    else:
        mesh = surfaces.mask_surface(read_volume(source, name="mask"))
    extent = np.stack([mesh.vertices.min(0), mesh.vertices.max(0)])
    box = extent + np.array([[-0.15], [0.15]]) * half_length(extent)
    with fitting(choose_device(options["device"])):
        design = {"budget": 1.0, "activation": activation}
        field = new_field(design, options, box=box, offset=np.zeros(1), scale=half_length(box))
        losses = _fit(field, mesh, options)
    surface = surfaces.field_surface(field, cells)
    chamfer = surfaces.chamfer_distance(mesh, surface)
    diagonal = float(np.linalg.norm(extent[1] - extent[0]))
    return Shape(field, surface, chamfer, diagonal, field.empirical_constant(), losses)


def _fit(field: Field, mesh: Mesh, options: Options) -> list[float]:
    """Minimise |f - d| + 0.05 (1 - cos∠(∇f, ∇d)) + 0.05 (‖∇f‖ - 1)²."""
    rng = np.random.default_rng(options["seed"])
    points, distances, normals = _samples(field, mesh, min(_POOL, 100 * options["steps"]), rng)
    turns = cycle(range(SLOPE_STRIDE))

    def loss() -> Tensor:
        chosen = torch.from_numpy(rng.integers(len(points), size=options["batch"]))
        error = (field.network(points[chosen])[:, 0] - distances[chosen]).abs().mean()
        if next(turns):
            return error
        few = chosen[: max(len(chosen) // 4, 1)]
        slopes = jacobian(field.network, points[few])[:, 0]
        misaligned = 1 - torch.cosine_similarity(slopes, normals[few]).mean()
        eikonal = (slopes.norm(dim=1) - 1).square().mean()
        return error + NORMAL_WEIGHT * misaligned + EIKONAL_WEIGHT * eikonal

    return fit(field, loss, options, step=0.02 * field.length, precondition=True)


def _samples(field: Field, mesh: Mesh, count: int, rng: np.random.Generator) -> list[Tensor]:
    """Points, mostly near the surface, with the true distance and its gradient, normalised."""
    spread = field.length * rng.choice([0.005, 0.02, 0.08], (count, 1))
    points = surfaces.sample_surface(mesh, count, rng) + spread * rng.normal(size=(count, 3))
    points[::6] = rng.uniform(field.box[0], field.box[1], points[::6].shape)
    inside = surfaces.inside(mesh, points)
    if inside.mean() < 0.01:
        raise InputError("the shape encloses no volume, so its distances have no sign")
    offsets, signs = surfaces.offsets_from(mesh, points) / field.length, np.where(inside, -1, 1)
    lengths = np.linalg.norm(offsets, axis=1).clip(min=1e-12)
    targets = (signs * lengths, offsets * (signs / lengths)[:, None])
    return [field.normalised(points), *(torch.tensor(t).float().to(field.device) for t in targets)]
