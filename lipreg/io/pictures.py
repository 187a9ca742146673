"""Pictures as (rows, columns) grey or (rows, columns, RGB[A]) arrays of their stored type."""

from contextlib import suppress

import numpy as np

from lipreg.errors import InputError
from lipreg.io.atomic import staged_file
from lipreg.io.extras import require
from lipreg.io.itk import quiet
from lipreg.io.paths import PathLike, existing_path, output_suffix, suffix_of
from lipreg.io.stored import damaged

JPEG_SUFFIXES = (".jpg", ".jpeg")
LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff")
PICTURE_SUFFIXES = (*LOSSLESS_SUFFIXES, *JPEG_SUFFIXES, ".bmp", ".webp")


def read_picture(path: PathLike, *, name: str = "picture") -> np.ndarray:
    """The pixels of a file. A JPEG is turned upright, as a viewer shows it."""
    cv2 = require("cv2", "tasks")
    path = existing_path(path, name)
    # OpenCV either keeps an alpha channel or obeys the EXIF orientation. JPEG has no alpha.
    flags = cv2.IMREAD_ANYCOLOR if suffix_of(path, JPEG_SUFFIXES) else cv2.IMREAD_UNCHANGED
    pages = []
    with quiet(), suppress(cv2.error):
        pages = cv2.imdecodemulti(np.fromfile(path, np.uint8), flags, range=(0, 2))[1]
    if not pages:
        raise damaged(f"{name} {path}", "picture")
    if len(pages) > 1:
        raise InputError(f"{name} {path} has several pages; save a volume as NIfTI or NRRD")
    return _swap_red_and_blue(pages[0])


def picture_suffix(path: PathLike, picture: np.ndarray) -> str:
    """The format that `write_picture` would give `path`. Call it early to refuse a bad name."""
    if picture.shape[2:] == (2,):
        raise InputError(f"cannot write {path}: a picture file holds 1, 3 or 4 channels, not 2")
    fits_png = picture.dtype in (np.uint8, np.uint16)
    return output_suffix(path, LOSSLESS_SUFFIXES if fits_png else LOSSLESS_SUFFIXES[1:])


def write_picture(path: PathLike, picture: np.ndarray) -> None:
    """Write a PNG or a TIFF atomically. Lossy formats would change the known pixels."""
    cv2 = require("cv2", "tasks")
    encoded = cv2.imencode(picture_suffix(path, picture), _swap_red_and_blue(picture))[1]
    with staged_file(path) as staged:
        staged.write_bytes(encoded)


def _swap_red_and_blue(picture: np.ndarray) -> np.ndarray:
    if picture.ndim == 2 or picture.shape[2] < 3:
        return picture
    return np.ascontiguousarray(picture[..., [2, 1, 0, 3][: picture.shape[2]]])
