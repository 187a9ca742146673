"""Clocks for calls and for commands."""

import subprocess
import sys
from collections.abc import Callable
from time import perf_counter


def seconds(call: Callable[[], object]) -> float:
    began = perf_counter()
    call()
    return perf_counter() - began


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak GB of one `lipreg` command, start-up included."""
    # A child's peak starts from its parent's memory, so a small process stands between them.
    launcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    line = [sys.executable, "-c", launcher, sys.executable, "-m", "lipreg", *map(str, arguments)]
    began = perf_counter()
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return perf_counter() - began, int(done.stdout) * 1024 / 1e9
