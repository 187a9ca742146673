"""TRE against folding and against time."""

from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from benchmarks.dirlab.tables import UNREGISTERED, Means

AXES = {"folding_ratio": "folding ratio in the lung", "seconds": "seconds"}


def plot_tre(means: Means, against: str, path: Path) -> None:
    """A large mark for each method's mean, and a faint one for each of its cases."""
    figure = Figure(figsize=(6, 4))
    axes = figure.subplots()
    fitted = {method: results for method, results in means.items() if method != UNREGISTERED}
    for number, (method, results) in enumerate(fitted.items()):
        x, y = np.array([(figures[against], figures["tre"]) for figures in results.values()]).T
        colour, marker = colormaps["tab10"](number % 10), "osD^v"[number // 10 % 5]
        axes.scatter(x, y, s=12, color=colour, marker=marker, alpha=0.3)
        axes.scatter(x.mean(), y.mean(), s=70, color=colour, marker=marker, label=method)
    if against == "seconds":
        axes.set_xscale("log")
    else:
        axes.set_xscale("symlog", linthresh=1e-6)
        axes.set_xlim(left=-2e-7, right=1)
    axes.set(xlabel=AXES[against], ylabel="mean TRE (mm)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    figure.savefig(path, dpi=110, bbox_inches="tight")
