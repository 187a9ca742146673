import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from lipreg.errors import InputError

DIRECTIONS = {
    "axial": np.eye(3),
    "barely-oblique": Rotation.from_euler("xyz", [0.02, -0.01, 0.03], degrees=True).as_matrix(),
    "oblique": Rotation.from_euler("xyz", [20, -35, 50], degrees=True).as_matrix(),
    "flipped": np.diag([1.0, 1, -1]),
    "permuted": np.eye(3)[:, [1, 0, 2]] @ Rotation.from_euler("x", 0.2).as_matrix(),
}


def _image(direction):
    image = sitk.GetImageFromArray(
        np.random.default_rng(0).integers(-1000, 1000, (10, 12, 14), dtype=np.int16)
    )
    image.SetSpacing((0.7, 1.1, 2.5))
    image.SetOrigin((-120.5, 40.25, -900))
    image.SetDirection(direction.ravel().tolist())
    return image


@pytest.fixture
def image():
    """An oblique SimpleITK image in which no two axes are alike."""
    return _image(DIRECTIONS["oblique"])


@pytest.fixture(params=DIRECTIONS)
def any_image(request):
    return _image(DIRECTIONS[request.param])


@pytest.fixture
def assert_same():
    """Check a Volume's voxels and positions against a SimpleITK image."""

    def check(volume, image):
        np.testing.assert_array_equal(volume.array, sitk.GetArrayFromImage(image))
        for index in [(0, 0, 0), (13, 0, 0), (0, 11, 0), (0, 0, 9)]:
            expected = image.TransformIndexToPhysicalPoint(index)
            np.testing.assert_allclose(volume.grid.to_world(index[::-1]), expected, atol=1e-3)

    return check


@pytest.fixture
def refusal(capfd, recwarn):
    """The message with which a call is refused: one line, with no other output."""

    def call(function, *args, **options):
        capfd.readouterr()
        recwarn.clear()
        with pytest.raises(InputError) as error:
            function(*args, **options)
        assert capfd.readouterr() == ("", "")
        assert not recwarn.list
        assert "\n" not in str(error.value)
        return str(error.value)

    return call
