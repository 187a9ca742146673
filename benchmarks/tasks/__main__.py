"""Runs one experiment: python -m benchmarks.tasks NAME -o FOLDER. See docs/task-experiments.md."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.tasks import allocation, defaults, noise, regularisers, scaling, shapes
from benchmarks.tasks.common import Run
from lipreg.errors import LipregError

EXPERIMENTS: dict[str, Callable[[Run], None]] = {
    "pictures": defaults.pictures,
    "volumes": defaults.volumes,
    "sdf-layers": shapes.layers,
    "sdf-allocation": shapes.allocations,
    "inpaint-allocation": partial(allocation.sweep, task="inpaint"),
    "upscale-allocation": partial(allocation.sweep, task="upscale"),
    "noise": noise.oracle_under_noise,
    "weight-scaling": scaling.weight_scaling,
    "regularisers": regularisers.comparison,
    "spectrum": regularisers.spectrum,
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tasks", description=__doc__)
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("-o", "--output", type=Path, required=True, help="for tables and plots")
    parser.add_argument("--data", type=Path, help="a folder of pictures, meshes or CT volumes")
    parser.add_argument("--full", action="store_true", help="the paper's schedule")
    parser.add_argument("--lpips", action="store_true", help="score pictures by LPIPS too")
    arguments = parser.parse_args(argv)
    try:
        EXPERIMENTS[arguments.name](Run(**vars(arguments)))
    except LipregError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
