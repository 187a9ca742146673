"""One method on one case. Every method's field is scored by the same code."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from threading import Event, Thread
from time import perf_counter, process_time
from typing import Any

import numpy as np
import psutil
import SimpleITK as sitk
import torch
from scipy.ndimage import binary_erosion

from benchmarks.dirlab.cases import Case, Pair, PairFolder
from benchmarks.dirlab.peers import PEERS
from benchmarks.dirlab.variants import Variant
from lipreg.anatomy.hounsfield import hounsfield_offset
from lipreg.api.evaluate import evaluate
from lipreg.api.register import register
from lipreg.api.result import Result
from lipreg.errors import RegistrationError
from lipreg.fields.deformation import Deformation
from lipreg.fields.inverse import search
from lipreg.fields.metrics import landmark_errors
from lipreg.fields.resample import mask_on, resample
from lipreg.geometry import Volume
from lipreg.io.points import read_point_pairs
from lipreg.registration.lungs import find_body, find_lungs


def start_worker(method: str, threads: int) -> None:
    """Set the threads, and load the method's library before any clock runs."""
    torch.set_num_threads(threads)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(threads)
    if method.startswith("elastix"):
        import itk

        itk.MultiThreaderBase.SetGlobalDefaultNumberOfThreads(threads)
        itk.ElastixRegistrationMethod.New()
    elif method in PEERS:
        __import__(PEERS[method][1])


def measure(
    case: Case, variant: Variant, seed: int, own_masks: bool, device: str
) -> dict[str, Any]:
    """A row's figures. The clock runs from images and masks in memory to the fitted transform."""
    pair, masks = _load(case, own_masks)
    row: dict[str, Any] = {"status": "ok"}
    if variant.method in PEERS:
        with _cost(row):
            field = PEERS[variant.method][0](pair.images, masks)
        deformation = Deformation(field())
        transform: Volume | Result = deformation.lattice
    else:
        given = {"fixed_mask": masks[0], "moving_mask": masks[1], **variant.options}
        with _cost(row):
            try:
                result = register(
                    pair.images[0],
                    pair.images[1],
                    method=variant.method,
                    seed=seed,
                    device=device,
                    **given,
                )
            except RegistrationError as error:
                assert error.result is not None
                result = error.result
        transform, deformation, row["status"] = result, result.deformation, result.summary["status"]
    start, truth = pair.points
    landmarks: dict[str, Any] = {"fixed_points": start, "moving_points": truth}
    row |= evaluate(transform, **landmarks, mask=masks[0], moving=pair.images[1])
    row |= _unregistered(case, own_masks)
    row |= _beyond_lungs(case, own_masks, deformation)
    if row["folding_ratio"]:
        core = Volume(binary_erosion(masks[0].array, iterations=3), masks[0].grid)
        row["folding_ratio_eroded"] = evaluate(transform, mask=core)["folding_ratio"]
    returned, _ = search(deformation, torch.from_numpy(deformation.forward(start)))
    inverse_error = float(np.linalg.norm(returned.numpy() - start, axis=1).max())
    return {"folding_ratio_eroded": 0.0, "inverse_error": inverse_error} | row


@lru_cache(1)
def _unregistered(case: Case, own_masks: bool) -> dict[str, Any]:
    """The errors as the scans lie, which are the same for every method and seed."""
    pair, _ = _load(case, own_masks)
    start, truth = pair.points
    landmarks = landmark_errors(start, start, truth, pair.images[1].grid)
    errors = {**landmarks, **_beyond_lungs(case, own_masks, None)}
    return {f"{name}_before": value for name, value in errors.items()}


def _beyond_lungs(case: Case, own_masks: bool, deformation: Deformation | None) -> dict[str, float]:
    """The error of each further set of points, and in a CT the HU apart outside the lungs."""
    pair, masks = _load(case, own_masks)
    figures, (fixed, moving) = {}, pair.images
    for group, files in (case.further_points() if isinstance(case, PairFolder) else {}).items():
        start, truth = read_point_pairs(files[0], files[1], fixed.grid, moving.grid)
        mapped = deformation.forward(start) if deformation else start
        figures[f"tre_{group}"] = landmark_errors(start, mapped, truth, moving.grid)["tre"]
    if all(hounsfield_offset(image) == 0 for image in pair.images):
        warped = resample(moving, fixed.grid, deformation, fill=np.nan).array
        outside = find_body(fixed).array > masks[0].array
        figures["residual_hu"] = float(np.nanmean(np.abs(warped[outside] - fixed.array[outside])))
    return figures


@lru_cache(1)
def _load(case: Case, own_masks: bool) -> tuple[Pair, list[Volume]]:
    pair = case.read()
    # Lungs can be found only in CT, so other images keep their given masks.
    masks = [
        find_lungs(image)
        if mask is None or (own_masks and hounsfield_offset(image) is not None)
        else mask_on(mask, image.grid)
        for image, mask in zip(pair.images, pair.masks, strict=True)
    ]
    return pair, masks


@contextmanager
def _cost(row: dict[str, Any]) -> Iterator[None]:
    """Record the block's time, and the process's peak resident memory during it."""
    process, done = psutil.Process(), Event()
    resident = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            resident.append(process.memory_info().rss)

    Thread(target=watch, daemon=True).start()
    wall, cpu = perf_counter(), process_time()
    try:
        yield
    finally:
        done.set()
    row.update(
        seconds=perf_counter() - wall,
        cpu_seconds=process_time() - cpu,
        peak_memory_mb=max(resident) / 1e6,
    )
