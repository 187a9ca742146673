"""Markdown tables of the results: the overview, the paper's Table 1, and the allocation tests."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from benchmarks.dirlab.published import FACTS, TABLE_1
from benchmarks.dirlab.runner import FIGURES, Row
from benchmarks.dirlab.variants import Variant
from benchmarks.statistics import wilcoxon_p

# Method, then case, then the figure's mean over the seeds.
Means = dict[str, dict[str, dict[str, float]]]


def means_over_seeds(rows: Iterable[Row]) -> Means:
    groups: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row["tre"] is not None:
            groups[row["method"]][row["case"]].append(row)
    return {
        method: {
            case: {name: float(np.mean([row[name] for row in group])) for name in FIGURES}
            for case, group in cases.items()
        }
        for method, cases in groups.items()
    }


def overview(means: Means) -> str:
    def cell(figures: dict[str, float] | None) -> str:
        if figures is None:
            return "not run"
        folds = ", folds" if figures["det_j_min"] <= 0 else ""
        return "{tre:.2f} / {tre_snapped:.2f} ({seconds:.1f} s".format(**figures) + folds + ")"

    cases = dict.fromkeys(case for results in means.values() for case in results)
    body = [[case, *(cell(results.get(case)) for results in means.values())] for case in cases]
    return "Mean TRE / snapped TRE in mm.\n\n" + _markdown(["Case", *means], body)


def table_1(means: Means) -> str:
    form = "{:.2f} ± {:.2f}, {:.1e}".format
    body = []
    for number, (name, facts) in enumerate(FACTS.items()):
        ours = [results.get(name) or results.get(f"dirlab-{name}") for results in means.values()]
        body.append(
            [
                name,
                *(
                    form(f["tre_snapped"], f["tre_snapped_sd"], f["folding_ratio_eroded"])
                    if f
                    else "not run"
                    for f in ours
                ),
                *(
                    form(*column[number]) if number < len(column) else ""
                    for column in TABLE_1.values()
                ),
                f"{facts.ptvreg_snapped:.2f}",
            ]
        )
    header = ["Case", *means, *(f"{name} (published)" for name in (*TABLE_1, "pTVreg"))]
    return "Snapped TRE ± SD in mm, and the folding ratio in the eroded lung.\n\n" + _markdown(
        header, body
    )


def allocation_tests(means: Means) -> str:
    body = []
    for method, results in means.items():
        variant = Variant.parse(method)
        shared = {name: value for name, value in variant.options.items() if name != "k_min"}
        uniform = means.get(str(Variant(variant.method, shared | {"allocation": "uniform"})), {})
        if cases := [case for case in results if case in uniform]:
            line = [method, str(len(cases))]
            for name, form in (("tre", ".3f"), ("folding_ratio_eroded", ".1e")):
                ours, theirs = ([side[case][name] for case in cases] for side in (results, uniform))
                p = wilcoxon_p(ours, theirs, higher_is_better=False)
                line += [format(np.mean(ours), form), "" if results is uniform else f"{p:.3f}"]
            body.append(line)
    return (
        "p is from Wilcoxon's one-sided test that the allocation beats the uniform one, "
        "uncorrected for the number of tests.\n\n"
    ) + _markdown(["Variant", "Cases", "TRE", "p", "Folding ratio", "p"], body)


def _markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *body))
