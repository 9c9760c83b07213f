"""Whether two sets of latencies differ by more than chance: the Mann-Whitney rank test.

It assumes nothing about their distribution, and one outlier cannot sway it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import NormalDist

SIGNIFICANT = 0.01  # for each figure, so that five of them together raise 5% false alarms at most
FEWEST = 5  # on each side; fewer can never be significant


def p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Two-sided, by the normal approximation. Ties count half, which errs towards noise."""
    ranked, pairs = sorted(first), len(first) * len(second)
    above = sum(bisect_left(ranked, each) + bisect_right(ranked, each) for each in second) / 2
    deviation = math.sqrt(pairs * (len(first) + len(second) + 1) / 12)
    return 2 * NormalDist().cdf(-abs(above - pairs / 2) / deviation)
