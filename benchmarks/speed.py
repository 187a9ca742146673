"""How fast a registration is: python -m benchmarks.speed STUDY PAIR_FOLDER... [--device cuda]"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import lipreg
from benchmarks.dirlab.cases import SIDES, PairFolder
from benchmarks.timing import command, seconds
from lipreg.fields.resample import resample
from lipreg.geometry import Volume
from lipreg.io.images import write_volume
from lipreg.registration.default import networks
from lipreg.registration.default.bending import Bending


def fit(folder: Path, device: str) -> None:
    """`register` from images in memory, without masks: the median of five calls, by turns."""
    images = PairFolder(folder.name, folder).read().images
    runs = [
        [
            lipreg.register(*images, region=r, device=device).summary["seconds"]
            for r in ("auto", "lungs")
        ]
        for _ in range(5)
    ]
    body, lungs = np.median(runs, 0)
    print(
        f"{folder.name}: the body {body:.2f} s, the lungs {lungs:.2f} s, {body / lungs:.1f} times"
    )


def loops(folder: Path, device: str) -> None:
    """The matrix products of the two inner loops over their whole time, beside one core's rate."""
    torch.set_num_threads(1)
    if device != "cpu":
        raise SystemExit("loops measures the CPU only: replayed steps cannot be counted")
    square = torch.randn(2048, 2048, device=device)
    peak = 2 * 2048**3 / min(seconds(lambda: (square @ square)[0, 0].item()) for _ in range(10))
    print(f"a large float32 product: {peak / 1e9:.0f} GFLOP/s")
    (fixed, moving), _, _ = PairFolder(folder.name, folder).read()
    run = partial(lipreg.register, fixed, moving, device=device)
    for name, owner, attribute in (("networks", networks, "train"), ("solver", Bending, "step")):
        operations, _ = _spent(run, owner, attribute, counting=True)
        _, elapsed = _spent(run, owner, attribute, counting=False)
        rate = operations / elapsed
        print(f"{name}: {elapsed:.2f} s at {rate / 1e9:.0f} GFLOP/s, or {rate / peak:.0%}")


def _spent(run: Any, owner: Any, attribute: str, *, counting: bool) -> tuple[int, float]:
    """The operations and the seconds that `run` spends inside one function."""
    function, operations, elapsed = getattr(owner, attribute), [], []

    def watched(*arguments: Any, **options: Any) -> Any:
        began = perf_counter()
        if counting:
            with FlopCounterMode(display=False) as counter:
                result = function(*arguments, **options)
            operations.append(counter.get_total_flops())
        else:
            result = function(*arguments, **options)
        elapsed.append(perf_counter() - began)
        return result

    with patch.object(owner, attribute, watched):
        run()
    return sum(operations), sum(elapsed)


def whole(folder: Path, device: str) -> None:
    """`lipreg register`, with start-up, reading, its own masks and every output."""
    with TemporaryDirectory() as output:
        images = (folder / f"{side}.nii.gz" for side in SIDES)
        elapsed, peak = command("register", *images, "--device", device, "-o", output)
        fitting = json.loads(Path(output, "summary.json").read_text())["seconds"]
    print(f"{folder.name}: {elapsed:.1f} s, {elapsed - fitting:.1f} beside the fit; {peak:.2f} GB")


def shared(folder: Path, device: str) -> None:
    """Two jobs in a row and at once: as commands, and as scripts that import torch first."""
    images = [folder / f"{side}.nii.gz" for side in SIDES]
    script = f"import sys, torch, lipreg; lipreg.register(*sys.argv[1:], device={device!r})"

    def as_command(_: int) -> None:
        with TemporaryDirectory() as output:
            command("register", *images, "--device", device, "-o", output)

    def as_script(_: int) -> None:
        subprocess.run([sys.executable, "-c", script, *images], check=True)

    def two(job: Callable[[int], None], at_once: int) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            list(pool.map(job, range(2)))

    for name, job in (("commands", as_command), ("scripts", as_script)):
        row, once = (seconds(partial(two, job, at_once)) for at_once in (1, 2))
        print(f"{folder.name}: two {name} take {row:.1f} s in a row, and {once:.1f} s at once")


def scaling(folder: Path, device: str) -> None:
    """`whole`, on the pair resampled to 512×512×130 and to ten times the slices."""
    images = PairFolder(folder.name, folder).read().images
    for slices in (130, 1300):
        shape = np.array([slices, 512, 512])
        with TemporaryDirectory() as scratch:
            copy = Path(scratch, f"512×512×{slices}")
            for side, image in zip(SIDES, images, strict=True):
                step = (np.array(image.grid.shape) - 1) / (shape - 1)
                dense = resample(image, image.grid.subgrid((0, 0, 0), step, shape), fill=None)
                write_volume(copy / f"{side}.nii.gz", Volume(dense.array.astype("i2"), dense.grid))
            whole(copy, device)


STUDIES = {study.__name__: study for study in (fit, loops, whole, shared, scaling)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    for pair in arguments.folders:
        STUDIES[arguments.study](pair, arguments.device)
    if arguments.device != "cpu":
        print("on", torch.cuda.get_device_name(arguments.device))
