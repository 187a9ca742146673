"""Register one pair of images."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from time import perf_counter
from typing import Any

import numpy as np
import torch

from lipreg.errors import InputError, RegistrationError, check_choice
from lipreg.geometry import Volume
from lipreg.io.images import ImageLike, read_volume, source_files
from lipreg.io.points import PointsLike, read_point_pairs
from lipreg.nn import choose_device, fitting
from lipreg.registration.deformation import Deformation
from lipreg.registration.lungs import find_body, find_lungs
from lipreg.registration.methods import check_options
from lipreg.registration.metrics import landmark_errors
from lipreg.registration.pipeline import solve
from lipreg.registration.problem import Problem
from lipreg.registration.resample import mask_on
from lipreg.registration.scan import WINDOWS_HU, Scan, prepare
from lipreg.result import Result

REGIONS = {"lungs": find_lungs, "body": find_body}


@dataclass(frozen=True)
class Settings:
    """The options of `register` that do not depend on the pair, checked before any work."""

    method: str = "lipreg"
    budget: float = 2.0
    device: str = "auto"
    seed: int = 0
    region: str = "lungs"
    progress: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **keywords: Any) -> "Settings":
        """From keywords as `register` takes them."""
        own = {f.name: keywords.pop(f.name) for f in fields(cls) if f.name in keywords}
        return cls(**own, options=keywords)

    def __post_init__(self) -> None:
        check_options(self.method, self.options)
        check_choice("region", self.region, REGIONS)
        if not (isinstance(self.budget, Real) and 0 < self.budget < math.inf):
            raise InputError(f"the budget must be a positive number, not {self.budget!r}")
        if not (isinstance(self.seed, Integral) and 0 <= self.seed < 2**63):
            raise InputError(f"the seed must be a whole number, 0 or more, not {self.seed!r}")


def register(
    fixed: ImageLike,
    moving: ImageLike,
    *,
    fixed_mask: ImageLike | None = None,
    moving_mask: ImageLike | None = None,
    method: str = Settings.method,
    budget: float = Settings.budget,
    device: str = Settings.device,
    seed: int = Settings.seed,
    region: str = Settings.region,
    fixed_points: PointsLike | None = None,
    moving_points: PointsLike | None = None,
    point_units: str | None = None,
    progress: bool = Settings.progress,
    **options: Any,
) -> Result:
    """Find where each point of `fixed` lies in `moving`.

    Args:
        fixed, moving: paths, DICOM folders, SimpleITK or nibabel images, or (array, affine).
        fixed_mask, moving_mask: nonzero in the region to fit. A missing one is found in the CT.
        method: "lipreg", or one of the paper's methods, which can fold (docs/methods.md).
        budget: the largest strain ‖∇u‖₂, in mm per mm, pre-alignment included.
        region: "lungs", or "body" for the whole thorax.
        fixed_points, moving_points: landmarks for the summary's TRE. They never steer the fit.
        point_units: "lps", "ras", "voxel0" or "voxel1", for landmark files that do not say.
        options: the method's own, such as `quality="fast"` or `network="ffn"`.

    Raises:
        InputError: an input cannot be used.
        RegistrationError: the images could not be aligned. Its `result` holds the attempt.
    """
    began = perf_counter()
    settings = Settings(method, budget, device, seed, region, progress, options)
    fixed_image = read_volume(fixed, name="fixed image")
    moving_image = read_volume(moving, name="moving image")
    landmarks = None
    if fixed_points is not None or moving_points is not None:
        grids = fixed_image.grid, moving_image.grid
        landmarks = read_point_pairs(fixed_points, moving_points, *grids, units=point_units)
    result = register_scans(
        load_scan(fixed_image, fixed_mask, "fixed", settings),
        load_scan(moving_image, moving_mask, "moving", settings),
        settings,
        began=began,
        landmarks=landmarks,
        sources=(fixed, moving, fixed_mask, moving_mask, fixed_points, moving_points),
    )
    if result.summary["status"] != "ok":
        raise RegistrationError(f"the registration failed: {result.summary['reason']}", result)
    return result


def load_scan(image: Volume, mask: ImageLike | None, name: str, settings: Settings) -> Scan:
    """`image` with its given mask, or with the one found in it, ready for the fit."""
    if mask is None:
        region = REGIONS[settings.region](image, name=f"{name} image")
    else:
        given = read_volume(mask, name=f"{name} mask")
        region = mask_on(given, image.grid)
        if not region.array.any():
            cause = f"lies outside the {name} image" if given.array.any() else "is empty"
            raise InputError(f"the {name} mask {cause}")
    device = choose_device(settings.device)
    with fitting(device):
        return prepare(image, region, name, WINDOWS_HU[settings.region], device)


def register_scans(
    fixed: Scan,
    moving: Scan,
    settings: Settings,
    *,
    began: float,
    start: Deformation | None = None,
    landmarks: tuple[np.ndarray, np.ndarray] | None = None,
    sources: Iterable[object] = (),
) -> Result:
    """Fit, verify and describe. A failure shows in the summary's status alone."""
    generator = torch.Generator().manual_seed(int(settings.seed))
    problem = Problem(fixed, moving, float(settings.budget), generator, settings.progress, start)
    with fitting(problem.device):
        deformation, losses, summary = solve(problem, settings.method, settings.options)
    if landmarks is not None:
        summary["tre_before"] = float(np.linalg.norm(landmarks[0] - landmarks[1], axis=1).mean())
        mapped = deformation.forward(landmarks[0])
        summary |= landmark_errors(mapped, landmarks[1], moving.source.grid)
    summary |= {
        "method": settings.method,
        "options": json.loads(json.dumps(settings.options, default=np.generic.item)),
        "region": settings.region,
        "budget": problem.budget,
        "seed": int(settings.seed),
        "device": problem.device.type,
        "seconds": perf_counter() - began,
    }
    files = [path.absolute() for source in sources for path in source_files(source)]
    masks, images = (fixed.region, moving.region), (fixed.source, moving.source)
    return Result(deformation, *masks, summary, losses, *images, landmarks, files)
