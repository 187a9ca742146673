"""Pairs an hour, and memory from the first pair to the last, of `lipreg cohort`.

    python -m benchmarks.cohort PAIR_FOLDER... --pairs 40
    python -m benchmarks.cohort --pairs 100 --quality fast

A pair folder holds fixed.nii.gz and moving.nii.gz. The folders take turns until there are enough
pairs. Without any, the pairs are a synthetic phantom with 5 mm voxels. The command's start-up is
part of the time.
"""

import argparse
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from lipreg.io.images import write_volume
from lipreg.io.tables import write_table

SIDES = ("fixed", "moving")
PARTS = 5


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--masks", action="store_true", help="pass {fixed,moving}_mask.nii.gz")
    parser.add_argument("--quality", default="default")
    parser.add_argument("--workers")
    arguments = parser.parse_args()
    options = ["--quality", arguments.quality]
    if arguments.workers:
        options += ["--workers", arguments.workers]
    columns = [*SIDES, *(f"{side}_mask" for side in SIDES if arguments.masks)]
    with TemporaryDirectory() as scratch:
        home = Path(scratch)
        folders = islice(cycle(arguments.folders or [write_phantom(home)]), arguments.pairs)
        rows = (
            {"id": number, **{name: folder.absolute() / f"{name}.nii.gz" for name in columns}}
            for number, folder in enumerate(folders)
        )
        write_table(home / "pairs.csv", rows)
        seconds, samples = watch(home / "pairs.csv", home / "out", options)
        sizes = [file.stat().st_size for file in home.glob("out/*/transform.safetensors")]
    print(f"{len(sizes)} pairs in {seconds:.0f} s: {3600 * len(sizes) / seconds:.0f} pairs an hour")
    print(f"a transform takes {np.mean(sizes) / 1e6:.1f} MB")
    print("pairs done | driver, peak MB | largest worker, median MB | largest worker, peak MB")
    for part in np.array_split(np.arange(1, arguments.pairs + 1), min(PARTS, arguments.pairs)):
        _, driver, worker = samples[np.isin(samples[:, 0], part)].T / 1e6
        if len(driver):
            figures = f"{driver.max():.0f} | {np.median(worker):.0f} | {worker.max():.0f}"
            print(f"{part[0]}–{part[-1]} | {figures}")


def write_phantom(folder: Path) -> Path:
    from lipreg.phantom import breathing_phantom

    phantom = breathing_phantom(spacing=5)
    for name in (*SIDES, *(f"{side}_mask" for side in SIDES)):
        write_volume(folder / f"{name}.nii.gz", getattr(phantom, name))
    return folder


def watch(table: Path, output: Path, options: list[str]) -> tuple[float, np.ndarray]:
    """The command's seconds, and rows of (pairs done, driver's bytes, largest worker's bytes)."""
    began, samples = time.perf_counter(), []
    command = [sys.executable, "-m", "lipreg", "cohort", table, "-o", output, "-q", *options]
    driver = psutil.Popen(command)
    while driver.poll() is None:
        with suppress(psutil.NoSuchProcess):
            workers = [child.memory_info().rss for child in driver.children()]
            done = len(list(output.glob("[0-9]*")))
            samples.append((done, driver.memory_info().rss, max(workers, default=0)))
        time.sleep(0.2)
    if driver.returncode:
        raise SystemExit("not every pair was registered, so there is no rate to report")
    return time.perf_counter() - began, np.array(samples)


if __name__ == "__main__":
    main()
