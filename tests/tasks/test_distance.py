import numpy as np
import pytest
import trimesh

from lipreg.errors import InputError
from lipreg.geometry import Volume
from lipreg.tasks import Mesh, chamfer_distance, sdf, surfaces

SMALL = {"width": 32, "depth": 4, "steps": 120, "batch": 256, "learning_rate": 0.03, "cells": 32}


def sphere(radius, centre=(0, 0, 0)):
    mesh = trimesh.creation.icosphere(3, radius)
    return Mesh(mesh.vertices + centre, mesh.faces)


def test_chamfer_distance_of_concentric_spheres():
    assert chamfer_distance(sphere(1), sphere(1.25), samples=2000) == pytest.approx(0.25, rel=0.01)


def test_a_sphere_with_a_hole_far_from_the_origin():
    centre = np.array([5000, -300, 20])
    whole = sphere(40, centre)
    holed = Mesh(whole.vertices, whole.faces[whole.vertices[whole.faces[:, 0], 2] < 58])
    shape = sdf(holed, **SMALL)
    points = np.random.default_rng(0).uniform(-44, 44, (500, 3))
    errors = shape.field(points + centre)[:, 0] - (np.linalg.norm(points, axis=1) - 40)
    assert np.abs(errors).mean() < 1.5
    assert 0.9 < shape.empirical_constant <= shape.field.bound <= 1
    assert shape.chamfer < 0.01 * shape.diagonal
    assert np.abs(shape.field(shape.surface.vertices)).max() < 0.5
    surface = trimesh.Trimesh(shape.surface.vertices, shape.surface.faces, process=False)
    assert surface.is_watertight
    assert surface.volume == pytest.approx(4 / 3 * np.pi * 40**3, rel=0.1)


def test_a_mask_gives_millimetres_in_the_world(ball):
    shape = sdf(Volume(ball.array > -500, ball.grid), regulariser="features", **SMALL)
    radii = np.linalg.norm(shape.surface.vertices - (30, -20, 100), axis=1)
    assert radii.mean() == pytest.approx(11, abs=0.2)
    assert radii.std() < 0.4


@pytest.mark.parametrize("flipped", [0.0, 0.5, 1.0])
def test_the_inside_does_not_depend_on_which_way_faces_look(flipped):
    mesh, rng = sphere(1), np.random.default_rng(0)
    faces = np.where(rng.random((len(mesh.faces), 1)) < flipped, mesh.faces[:, ::-1], mesh.faces)
    soup = Mesh(mesh.vertices[faces].reshape(-1, 3), np.arange(faces.size).reshape(-1, 3))
    points = np.array([[0, 0, 0], [0.9, 0, 0], [0, 1.1, 0], [3.0, 3, 3]])
    assert surfaces.inside(soup, points).tolist() == [True, True, False, False]


def test_refusals(ball):
    corners, face = np.eye(3), np.array([[0, 1, 2]])
    for source, message in [
        (ball, "like a CT"),
        (Volume(0 * ball.array, ball.grid), "empty"),
        (Mesh(corners, face), "encloses no volume"),
        (Mesh(0 * corners, face), "no area"),
        (Mesh(corners, face + 1), "vertices are missing"),
        (Mesh(corners * np.nan, face), "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            sdf(source, **SMALL)
