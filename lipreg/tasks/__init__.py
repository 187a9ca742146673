"""Inpainting, super-resolution and signed distance fields, on the networks of `lipreg.nn`."""

from lipreg.io.meshes import Mesh
from lipreg.tasks.distance import Shape, sdf
from lipreg.tasks.field import Field, load_field
from lipreg.tasks.inpainting import inpaint
from lipreg.tasks.metrics import compare, error_spectrum
from lipreg.tasks.restoration import Restoration
from lipreg.tasks.surfaces import chamfer_distance
from lipreg.tasks.training import roughness
from lipreg.tasks.upscaling import upscale

__all__ = [
    "Field",
    "Mesh",
    "Restoration",
    "Shape",
    "chamfer_distance",
    "compare",
    "error_spectrum",
    "inpaint",
    "load_field",
    "roughness",
    "sdf",
    "upscale",
]
