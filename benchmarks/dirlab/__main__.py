"""python -m benchmarks.dirlab DATA [--cases 1 2 ...] [--methods lipreg siren ...] -o OUT"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.dirlab import tables
from benchmarks.dirlab.cases import find_cases
from benchmarks.dirlab.peers import PEERS
from benchmarks.dirlab.plots import plot_tre
from benchmarks.dirlab.runner import CONDITIONS, run
from benchmarks.dirlab.variants import NETWORKS, Variant, sweep
from lipreg.errors import LipregError
from lipreg.io.atomic import staged_folder


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dirlab")
    add = parser.add_argument
    add("data", nargs="+", type=Path, help="folders with DIR-Lab downloads or pair folders")
    add("-o", "--output", required=True, type=Path, help="a second run here resumes the first")
    add("--cases", nargs="+", default=[], help="1 to 10, copd1 to copd10, or pair folders' names")
    add(
        "--methods",
        nargs="+",
        help=f"lipreg's methods, as in lipreg:quality=fast; or {', '.join(PEERS)}",
    )
    add("--seeds", nargs="+", type=int, default=[0])
    add("--masks", choices=("own", "given"), default="own", help="own: found in every CT")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--device", default="cpu", help="for lipreg's methods; the peers run on the CPU")
    add("--literal", action="store_true", help="run lipschitz-* by the paper's literal recipe")
    add("--sweep", action="store_true", help="sweep network × layer × allocation × K_min")
    add("--layers", nargs="+", default=["spectral", "bjorck", "sll"], help="for --sweep")
    add("--k-min", nargs="+", type=float, default=[0.5, 0.75], help="for --sweep")
    return parser.parse_args(argv)


def benchmark(arguments: argparse.Namespace) -> bool:
    """Whether every run gave a field."""
    default = NETWORKS if arguments.sweep or arguments.literal else ["lipreg"]
    variants = [Variant.parse(text) for text in arguments.methods or default]
    if arguments.literal:
        variants = [v.with_options(literal=True) if v.method in NETWORKS else v for v in variants]
    if arguments.sweep:
        variants = sweep(variants, arguments.layers, arguments.k_min)
    for variant in variants:
        variant.check()
    cases = find_cases(arguments.data, arguments.cases)
    conditions = {name: getattr(arguments, name) for name in CONDITIONS}
    rows = run(cases, variants, arguments.seeds, conditions, arguments.output / "results.csv")

    means = tables.means_over_seeds(rows)
    pages = {"table1.md": tables.table_1(means), "results.md": tables.overview(means)}
    if arguments.sweep:
        pages["allocation.md"] = tables.allocation_tests(means)
    plots = {"tre_folding.png": "folding_ratio", "tre_time.png": "seconds"} if means else {}
    with staged_folder(arguments.output, [*pages, *plots]) as stage:
        for name, text in pages.items():
            (stage / name).write_text(text, "utf-8")
        for name, against in plots.items():
            plot_tre(means, against, stage / name)
    print("", pages["allocation.md" if arguments.sweep else "results.md"], sep="\n")
    return all(row["tre"] is not None for row in rows)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return 0 if benchmark(parse(argv)) else 1
    except (LipregError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
