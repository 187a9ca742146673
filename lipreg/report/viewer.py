"""The volumes that a report's viewer scrolls through, each as one JPEG of all its slices."""

import math
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
import torch
from PIL import Image

from lipreg.fields.deformation import Deformation
from lipreg.fields.metrics import dense_determinant
from lipreg.fields.resample import nearest_at, resample
from lipreg.fields.sampling import values_at
from lipreg.geometry import Volume, bounding_box, scattered
from lipreg.registration.record import Record
from lipreg.report import pictures
from lipreg.report.pictures import Scale
from lipreg.report.planes import MARGIN_MM
from lipreg.report.views import SOFT_WINDOW_HU, UNCERTAINTY_SCALE, WINDOW_HU, Scene

# Of one volume, and of all grey ones together; and the bytes that they may take.
VOXELS, ALL_VOXELS, ALL_BYTES = 2_500_000, 24_000_000, 4_500_000
# Array axes that run to the feet, to the back and to the patient's left, as on a screen.
UPRIGHT = np.array([[0, 0, 1], [0, 1, 0], [-1, 0, 0]])
# A byte gives soft tissue finer steps than air and bone.
BYTES, BYTES_HU = (0, 100, 220, 255), (-1024, -160, 240, 1400)
DET_LIMIT, MOST_MM = 8.0, 12.0  # that a byte holds
DOUBT_CLEARANCE_MM = 6.0


def viewer(scene: Scene, phases: Sequence[Record | None] = ()) -> dict[str, Any]:
    """The values for viewer.html. In a cycle, `phases` has each one's result, or None."""
    result = scene.result
    results = phases or [result]
    budget = min(VOXELS, ALL_VOXELS // (2 * len(results)))
    fixed = _thinned(scene.images[0].oriented(UPRIGHT), scene.fitted, budget)
    grid = fixed.grid
    half = grid.subgrid((0, 0, 0), 2, np.array(grid.shape) // 2 + 1)
    grey = {"fixed": [_bytes(fixed.array, scene, 0)], "warped": [], "moving": []}
    maps: dict[str, list[np.ndarray]] = {"det": [], "uncertainty": []}
    for one in results:
        if one is None:
            grey["warped"] += grey["fixed"]
            grey["moving"] += grey["fixed"]
            det, errors = np.ones(half.shape), np.zeros(half.shape)
        else:
            moving = one.moving or one.moving_mask
            for name, motion in [("warped", one.deformation), ("moving", None)][: 1 + bool(phases)]:
                seen = resample(moving, grid, motion, fill=-np.inf).array
                grey[name].append(_bytes(seen, scene, 1))
            det = dense_determinant(
                Deformation(one.deformation.dense(half, torch.float32)), half
            ).array
            errors = (
                resample(one.expected_errors, half, fill=None).array if one.expected_errors else det
            )
        maps["det"].append(_quantised(0.5 + np.log(np.fmax(det, 1e-9)) / (2 * np.log(DET_LIMIT))))
        maps["uncertainty"] += [_quantised(errors / MOST_MM)] if result.expected_errors else []
    share = ALL_BYTES // sum(map(len, grey.values()))
    layers = {name: [_atlas(v, share) for v in volumes] for name, volumes in grey.items()}
    layers |= {name: [_atlas(v, share // 8) for v in volumes] for name, volumes in maps.items()}

    codes = np.linspace(0, 1, 256)
    values = np.interp(codes * 255, BYTES, BYTES_HU) if scene.is_ct else codes
    windows = (
        {"lung": WINDOW_HU, "soft tissue": SOFT_WINDOW_HU} if scene.is_ct else {"all": (0.0, 1.0)}
    )
    change = Scale(
        "fixed less warped, " + ("in HU" if scene.is_ct else "as a share of each image's range"),
        pictures.CHANGE,
        [-400, -200, 0, 200, 400] if scene.is_ct else [-0.5, 0, 0.5],
    )
    readings = {"det": DET_LIMIT ** (2 * codes - 1), "uncertainty": MOST_MM * codes}
    scales = {"subtraction": change, "det": scene.det_scale, "uncertainty": UNCERTAINTY_SCALE}
    shares = {
        "subtraction": codes,
        "det": 0.5 + 0.5 * np.log(readings["det"]) / np.log(scene.det_scale.ticks[-1]),
        "uncertainty": readings["uncertainty"] / UNCERTAINTY_SCALE.ticks[-1],
    }
    middle = sum(plane.corner * ~plane.axes.any(0) for plane in scene.planes)
    spots = {"middle": middle} | _spots(result, phases)
    data = {
        "shape": grid.shape,
        "spacing": grid.spacing.tolist(),
        "affine": grid.affine[:3].round(4).tolist(),
        "layers": {name: frames for name, frames in layers.items() if frames},
        "values": values.round(3).tolist(),
        "changeLimit": change.ticks[-1],
        "readings": {name: table.round(2).tolist() for name, table in readings.items()},
        "windows": {
            name: _quantised(pictures.brightness(values, window)).tolist()
            for name, window in windows.items()
        },
        "colours": {
            name: scales[name].paint(at).astype(int).tolist() for name, at in shares.items()
        },
        "spots": {
            name: grid.to_index(point).round().clip(0, np.array(grid.shape) - 1).tolist()
            for name, point in spots.items()
        },
    }
    return {"data": data, "scales": scales}


def _thinned(image: Volume, fitted: Volume, voxels: int) -> Volume:
    """Every n-th voxel round what was fitted, as evenly as allows at most so many."""
    near = fitted.grid.crop(bounding_box(fitted, MARGIN_MM))
    image, steps = image.crop(image.grid.box_round(near, 0)), np.ones(3, int)
    while np.ceil(image.grid.shape / steps).prod() > voxels:
        steps[(image.grid.spacing * (steps + 0.5)).argmin()] += 1
    return image.crop(tuple(slice(None, None, step) for step in steps))


def _bytes(values: np.ndarray, scene: Scene, side: int) -> np.ndarray:
    low, high = scene.windows[side]
    if not scene.is_ct:
        return _quantised((values - np.float32(low)) / np.float32(high - low))
    first, last = BYTES_HU[0], BYTES_HU[-1]
    table = np.interp(np.arange(first, last + 1), BYTES_HU, BYTES).round().astype(np.uint8)
    above = values - np.float32(low - WINDOW_HU[0] + first)
    return table[np.fmin(np.fmax(above, 0, out=above), last - first, out=above).astype(np.int16)]


def _quantised(shares: np.ndarray) -> np.ndarray:
    return (255 * np.fmin(np.fmax(shares, 0), 1) + 0.5).astype(np.uint8)


def _atlas(volume: np.ndarray, most_bytes: int) -> dict[str, Any]:
    """The slices in rows, each padded to whole blocks of the JPEG."""
    columns = math.isqrt(len(volume) - 1) + 1
    margins = (-len(volume) % columns, -volume.shape[1] % 8, -volume.shape[2] % 8)
    tiles = np.pad(volume, [(0, margin) for margin in margins], "edge")
    _, height, width = tiles.shape
    sheet = tiles.reshape(-1, columns, height, width).swapaxes(1, 2).reshape(-1, columns * width)
    for quality in (90, 75, 50, 25, 10):
        Image.fromarray(sheet).save(buffer := BytesIO(), "JPEG", quality=quality)
        if buffer.tell() <= most_bytes:
            break
    url = "data:image/jpeg;base64," + b64encode(buffer.getvalue()).decode()
    return {"url": url, "columns": columns, "tile": (height, width)}


def _spots(result: Record, phases: Sequence[Record | None]) -> dict[str, np.ndarray]:
    spots = {}
    if result.landmarks is not None:
        fixed, moving = result.landmarks
        errors = np.linalg.norm(result.deformation.forward(fixed) - moving, axis=1)
        spots["worst landmark"] = fixed[errors.argmax()]
    if result.expected_errors and not phases:
        # The skin and the scan's ends are always doubtful, and tell nothing new.
        points = scattered(fitted := result.body or result.fixed_mask)
        probes = points[:, None] + DOUBT_CLEARANCE_MM * np.r_[np.eye(3), -np.eye(3)]
        is_deep = nearest_at(fitted, probes).all(1)
        errors = values_at(result.expected_errors, points)[:, 0]
        spots["most doubtful place"] = points[np.lexsort((errors, is_deep))[-1]]
    return spots
