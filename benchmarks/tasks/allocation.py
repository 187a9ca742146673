"""Allocation × distance from the oracle, for the network alone (the paper's figure 5 and G.4)."""

from itertools import product
from typing import Any

import pandas as pd

from benchmarks.statistics import wilcoxon_p
from benchmarks.tasks.common import CELEBA, Run, downsampled, means, random_mask
from lipreg.budget import ALLOCATIONS, oracle_budget
from lipreg.tasks import inpaint, upscale

QUICK = {"width": 48, "steps": 200, "batch": 512, "learning_rate": 0.01}
FULL = {"width": 256, "steps": 5000, "batch": 16384, "learning_rate": 1e-3}
MULTIPLE = "budget / oracle"
MODEL = ["network", "layer", "k_min"]


def sweep(run: Run, *, task: str) -> None:
    models: list[tuple[str, str, float]] = [("ffn", "sll", 1.0)]
    pictures, multiples = run.pictures((48, 48), 6), [0.5, 1, 4, 16]
    if run.full:
        layers = ("spectral", "bjorck", "sll")
        models = list(product(("ffn", "siren", "gaussian"), layers, (0.25, 0.5, 1.0)))
        pictures = run.pictures(CELEBA if task == "inpaint" else None, 25)
        multiples = [0.5, 0.75, 1, 1.25, 1.5, 4, 16]
    rows = []
    for name, model, multiple, allocation in product(pictures, models, multiples, ALLOCATIONS):
        network, layer, k_min = model
        options: dict[str, Any] = (FULL if run.full else QUICK) | {
            "network": network,
            "layer": layer,
            "depth": 3 if network == "ffn" else 4,  # the embedding counts as a layer
            "allocation": allocation,
            "k_min": None if allocation in ("uniform", "all-first") else k_min,
            "refine": False,
        }
        # As in the paper, and unlike lipreg's defaults, the oracle sees the true picture.
        truth = pictures[name]
        budget = multiple * oracle_budget(truth, (1, 1))
        if task == "inpaint":
            result = inpaint(truth, random_mask(truth), budget=budget, **options)
        else:
            small, truth = downsampled(truth)
            result = upscale(small, 4, budget=4 * budget, **options)
        case = dict(zip(MODEL, model, strict=True)) | {MULTIPLE: multiple, "allocation": allocation}
        rows.append({"picture": name} | case | run.score(result.array, truth))
    table = run.table(rows)
    tests = run.table(_tests(table), "-wilcoxon")
    print(tests.pivot_table("p", [*MODEL, "metric", MULTIPLE], "allocation").to_string())
    panels = {m.upper(): means(table, m, MULTIPLE, "allocation") for m in tests.metric.unique()}
    run.plot(panels, logx=True, marker="o")


def _tests(table: pd.DataFrame) -> list[dict]:
    """Whether each allocation beats the uniform one, paired by picture."""
    keys, rows = [*MODEL, MULTIPLE], []
    metrics = table.columns.intersection(["psnr", "ssim", "lpips"])
    for (values, group), metric in product(table.groupby(keys), metrics):
        scores = means(group, metric, "picture", "allocation")
        for name in scores.columns.drop("uniform"):
            p = wilcoxon_p(scores[name], scores["uniform"], higher_is_better=metric != "lpips")
            case = dict(zip(keys, values, strict=True))
            rows.append(case | {"metric": metric, "allocation": name, "p": p})
    return rows
