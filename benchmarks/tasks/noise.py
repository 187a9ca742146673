"""The gradient oracle under shot noise (the paper's figure 8)."""

import numpy as np

from benchmarks.tasks.common import CELEBA, Run, means
from lipreg.budget import oracle_budget

READOUT_NOISE = 2


def oracle_under_noise(run: Run) -> None:
    rng, rows = np.random.default_rng(0), []
    for name, picture in run.pictures(CELEBA, 25 if run.full else 8).items():
        clean = picture / 255
        for photons in (30, 90, 120):
            counts = rng.poisson(photons * clean) + rng.normal(0, READOUT_NOISE, clean.shape)
            for percentile in (100, 99.99, 99.9, 99):
                noisy, true = (
                    oracle_budget(image, (1, 1), percentile=percentile)
                    for image in (counts / photons, clean)
                )
                case = {"picture": name, "peak photons": photons, "percentile": percentile}
                ratios = {"same": noisy / true, "largest": noisy / oracle_budget(clean, (1, 1))}
                rows.append(case | ratios)
    table = run.table(rows)
    labels = {"noisy / clean maximum": "largest", "noisy / clean at that percentile": "same"}
    run.plot(
        {k: means(table, v, "peak photons", "percentile") for k, v in labels.items()}, marker="o"
    )
