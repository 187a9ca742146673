"""A result whose motion is known, with images to carry through it."""

from types import SimpleNamespace

import numpy as np
from scipy.spatial.transform import Rotation

from lipreg.api.result import Result
from lipreg.fields.deformation import Deformation, lattice_grid
from lipreg.geometry import Grid, Volume
from tests.analytic import voxel_centres

SHIFT = np.array([300.0, -40.0, 25.0])


def make_grid(shape, spacing, *, angles=(0, 0, 0), signs=(1, 1, 1), centre=(0, 0, 0)):
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", angles, True).as_matrix() * spacing * signs
    affine[:3, 3] = centre - affine[:3, :3] @ (np.array(shape) - 1) / 2
    return Grid(shape, affine)


def paint(grid, function, dtype=np.float32):
    return Volume(function(voxel_centres(grid)).astype(dtype), grid)


def motion(points):
    return SHIFT + 4 * np.sin(points[..., [1, 2, 0]] / 25)


def ball(centre):
    return lambda points: np.linalg.norm(points - centre, axis=-1) < 25


def texture(points):
    return -500 + 150 * np.sin((points - SHIFT) / 14).sum(-1)


def lobes(points):
    return ball(SHIFT)(points) * np.where(points[..., 2] > SHIFT[2], 3, 700)


def known_motion():
    """A known motion between two oblique grids, which differ and lie far apart."""
    fixed = make_grid((30, 36, 40), np.array([2.5, 2.0, 2.2]), angles=(10, 70, -20))
    moving = make_grid(
        (44, 38, 34), np.array([2.0, 2.4, 2.6]), angles=(-15, 5, 30), signs=(1, -1, 1), centre=SHIFT
    )
    deformation = Deformation(paint(lattice_grid(fixed, 4), motion))
    masks = paint(fixed, ball(0), bool), paint(moving, ball(SHIFT), bool)
    summary = {"status": "ok", "method": "lipreg"}
    ct = paint(moving, texture)
    return SimpleNamespace(
        result=Result(deformation, *masks, summary, [], moving=ct),
        fixed=fixed,
        moving=moving,
        ct=ct,
        labels=paint(moving, lobes, np.uint16),
        points=np.random.default_rng(0).uniform(-18, 18, (40, 3)),
        shift=SHIFT,
        grid=make_grid,
        centres=voxel_centres,
        paint=paint,
        texture=texture,
    )
