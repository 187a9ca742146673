"""The default settings against interpolation."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image
from scipy import interpolate, ndimage

from benchmarks.tasks.common import CELEBA, Run, downsampled, means, random_mask
from lipreg.geometry import Volume
from lipreg.io.images import read_volume
from lipreg.phantom import breathing_phantom
from lipreg.tasks import Restoration, compare, inpaint, upscale


def pictures(run: Run) -> None:
    """Inpainting from 25% of the pixels, and fourfold upscaling."""
    rows = []
    for name, picture in run.pictures(CELEBA, 25 if run.full else 8).items():
        missing, (small, whole) = random_mask(picture), downsampled(picture)
        cases = [
            ("inpaint", partial(inpaint, picture, missing), _linear(picture, missing), picture, 1),
            ("upscale", partial(upscale, small, 4), _bicubic(small, whole.shape), whole, 4),
        ]
        for task, solve, baseline, truth, factor in cases:
            (result, seconds), (alone, longer) = map(_timed, (solve, partial(solve, refine=False)))
            pixels = np.indices(truth.shape[:2]).transpose(1, 2, 0)
            field = result.field((pixels + 0.5) / factor - 0.5)
            if task == "inpaint":
                field[~missing] = truth[~missing]
            images = {
                "interpolation": (baseline, np.nan),
                "network alone": (alone.array, longer),
                "default's field": (field, np.nan),
                "default": (result.array, seconds),
            }
            for method, (image, spent) in images.items():
                case = {"task": task, "picture": name, "method": method, "seconds": spent}
                rows.append(case | run.score(image, truth))
    table = run.table(rows)
    print(table.drop(columns="picture").groupby(["task", "method"], sort=False).mean())
    panels = {
        f"{t} PSNR": means(part, "psnr", "picture", "method") for t, part in table.groupby("task")
    }
    run.plot(panels, kind="barh")


def volumes(run: Run) -> None:
    """Slices averaged in fours and thinned again, and every eighth slice dropped and filled."""
    scans = {
        path.name: read_volume(path) for path in run.files((".nii", ".nii.gz", ".nrrd", ".mha"))
    }
    rows = []
    for name, scan in (scans or {"phantom": breathing_phantom().fixed}).items():
        thin = scan.crop((slice(len(scan.array) // 4 * 4), slice(None), slice(None)))
        slabs = thin.array.reshape(-1, 4, *thin.grid.shape[1:]).mean(1, np.float32)
        thick = Volume(slabs, thin.grid.subgrid((1.5, 0, 0), (4, 1, 1), slabs.shape))
        missing, linear = np.zeros(thin.grid.shape, np.uint8), thin.array.astype(np.float32)
        lost = np.arange(4, len(missing) - 1, 8)
        missing[lost], linear[lost] = 1, (linear[lost - 1] + linear[lost + 1]) / 2
        cases = [
            (
                "upscale",
                partial(upscale, thick, (1, 1, 4)),
                {"linear": _thinned(slabs, 1), "cubic": _thinned(slabs, 3)},
            ),
            ("inpaint", partial(inpaint, thin, Volume(missing, thin.grid)), {"linear": linear}),
        ]
        for task, solve, images in cases:
            result, seconds = _timed(solve)
            for method, array in (images | {"default": result.array}).items():
                case = {"case": f"{task} {name}", "method": method, "seconds": seconds}
                rows.append(case | compare(Volume(array, thin.grid), thin))
    table = run.table(rows)
    print(table)
    run.plot({"PSNR": means(table, "psnr", "case", "method")}, kind="barh")


def _timed(solve: Callable[[], Restoration]) -> tuple[Restoration, float]:
    start = time.process_time()
    return solve(), time.process_time() - start


def _linear(picture: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """On the Delaunay triangles of the known pixels, and the nearest of them outside."""
    arguments = (
        np.argwhere(~missing),
        picture[~missing].astype(float),
        tuple(np.indices(missing.shape)),
    )
    linear = interpolate.griddata(*arguments)
    return np.where(np.isnan(linear), interpolate.griddata(*arguments, "nearest"), linear)


def _bicubic(small: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    planes = [Image.fromarray(plane) for plane in np.moveaxis(small, 2, 0)]
    size, bicubic = (shape[1], shape[0]), Image.Resampling.BICUBIC
    return np.dstack([np.asarray(plane.resize(size, bicubic)) for plane in planes])


def _thinned(slabs: np.ndarray, order: int) -> np.ndarray:
    """Spline interpolation across the slices."""
    matrix = ndimage.zoom(np.eye(len(slabs)), (4, 1), order=order, mode="reflect", grid_mode=True)
    return np.tensordot(matrix.astype(np.float32), slabs, 1)
