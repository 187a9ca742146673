import os

import pytest
import torch

import lipreg
from lipreg.io.images import write_volume
from lipreg.io.point_files import write_points
from lipreg.phantom import breathing_phantom
from tests.known_motion import known_motion
from tests.nodules import NODULES, painted_phantom


def pytest_configure():
    """Workers, and the programs that they start, share the cores."""
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        threads = max(torch.get_num_threads() // workers, 1)
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)


@pytest.fixture(scope="session")
def phantom():
    return breathing_phantom(spacing=4.0)


@pytest.fixture(scope="session")
def result(phantom):
    """One quick registration of the phantom, with its own masks. Tests must not change it."""
    points = {"fixed_points": phantom.fixed_points, "moving_points": phantom.moving_points}
    return lipreg.register(phantom.fixed, phantom.moving, quality="fast", **points)


@pytest.fixture(scope="session")
def pair_folder(phantom, tmp_path_factory):
    """The phantom as {fixed,moving}{.nii.gz,_mask.nii.gz,_points.csv}."""
    folder = tmp_path_factory.mktemp("pair")
    for side in ("fixed", "moving"):
        write_volume(folder / f"{side}.nii.gz", getattr(phantom, side))
        write_volume(folder / f"{side}_mask.nii.gz", getattr(phantom, f"{side}_mask"))
        write_points(folder / f"{side}_points.csv", getattr(phantom, f"{side}_points"))
    return folder


@pytest.fixture(scope="session")
def known():
    return known_motion()


@pytest.fixture(scope="session")
def painted():
    return painted_phantom()


@pytest.fixture(scope="session")
def followed(painted, tmp_path_factory):
    """The follow-up of the painted phantom, whose nodules are marked in the baseline."""
    marks = tmp_path_factory.mktemp("marks") / "nodules.csv"
    write_points(marks, painted.centres, notes=[{"Name": f"<i>{name}"} for name in NODULES])
    return lipreg.followup(painted.moving, painted.fixed, nodules=marks)
