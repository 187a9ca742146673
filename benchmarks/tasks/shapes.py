"""Signed distance fields: layer × activation (the paper's figure 2) and allocation (figure 3)."""

from itertools import product
from typing import Any

import pandas as pd

from benchmarks.tasks.common import Run, means
from lipreg.budget import ALLOCATIONS
from lipreg.io.meshes import MESH_SUFFIXES
from lipreg.phantom import breathing_phantom
from lipreg.tasks import sdf

QUICK = {"width": 32, "depth": 6, "steps": 300, "batch": 512, "cells": 48}
# The paper's 1,000 epochs, taken over lipreg's pool of 200,000 points.
FULL = {"width": 256, "depth": 8, "steps": 12_200, "batch": 16384, "learning_rate": 5e-4}
CHAMFER = "chamfer_percent_of_diagonal"


def layers(run: Run) -> None:
    pairs = product(("spectral", "bjorck", "sll"), ("relu", "maxmin", "fullsort", "householder"))
    table = _fit_all(run, [{"layer": layer, "activation": kind} for layer, kind in pairs])
    correlation = table[CHAMFER].corr(table.empirical_constant, "spearman")
    print(f"Spearman's correlation of Chamfer distance and empirical constant: {correlation:.2f}")
    labels = {"Chamfer, % of diagonal": CHAMFER, "empirical constant": "empirical_constant"}
    run.plot({k: means(table, v, "activation", "layer") for k, v in labels.items()}, kind="bar")


def allocations(run: Run) -> None:
    activations = ("householder", "maxmin") if run.full else ("householder",)
    settings = [
        {"layer": layer, "activation": activation, "allocation": allocation}
        # With a budget of 1, all-first is the same as uniform.
        | ({} if allocation == "uniform" else {"k_min": 0.75})
        for layer, activation, allocation in product(("bjorck", "sll"), activations, ALLOCATIONS)
        if allocation != "all-first"
    ]
    summary = means(_fit_all(run, settings), CHAMFER, "allocation", ["layer", "activation"])
    run.plot({"Chamfer, % of diagonal": summary}, kind="bar")


def _fit_all(run: Run, settings: list[dict[str, Any]]) -> pd.DataFrame:
    meshes: dict[str, Any] = {path.name: path for path in run.files(MESH_SUFFIXES)}
    shapes = meshes or {"phantom lungs": breathing_phantom().fixed_mask}
    schedule = FULL if run.full else QUICK
    return run.table(
        [
            {"shape": name} | setting | sdf(shape, **setting | schedule).metrics()
            for (name, shape), setting in product(shapes.items(), settings)
        ]
    )
