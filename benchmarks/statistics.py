"""Paired significance tests for the benchmarks."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


def wilcoxon_p(candidate: ArrayLike, reference: ArrayLike, *, higher_is_better: bool) -> float:
    """One-sided p-value of Wilcoxon's signed-rank test that `candidate` beats `reference`.

    The two hold one score for each case, in the same order. n cases cannot give less than 2⁻ⁿ.

    >>> wilcoxon_p([1.0, 1.1, 1.2, 1.3, 1.4], [2, 3, 4, 5, 6], higher_is_better=False)
    0.03125
    """
    if np.array_equal(candidate, reference):
        return 1.0
    side = "greater" if higher_is_better else "less"
    return float(stats.wilcoxon(candidate, reference, alternative=side).pvalue)
