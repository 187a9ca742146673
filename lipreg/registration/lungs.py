"""The masks that `register` finds, from any image that it takes."""

from lipreg.anatomy.lungs import Anatomy
from lipreg.anatomy.reading import Reading
from lipreg.geometry import Volume
from lipreg.io.images import ImageLike, read_volume


def find_lungs(volume: ImageLike, *, name: str = "image") -> Volume:
    """The lungs with their vessels and without the trachea, as booleans on the image's grid."""
    return _anatomy(volume, name).lungs()


def find_body(volume: ImageLike, *, name: str = "image") -> Volume:
    """The patient, filled and without the couch, as booleans on the image's grid."""
    return _anatomy(volume, name).body()


def _anatomy(image: ImageLike, name: str) -> Anatomy:
    return Anatomy(
        Reading.of(image if isinstance(image, Volume) else read_volume(image, name=name)), name
    )
