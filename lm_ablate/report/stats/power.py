"""How many seeds would settle a comparison, four times in five."""

import math
from bisect import bisect_left
from dataclasses import replace

import numpy as np
from scipy import special

from lm_ablate.report.stats.estimate import ALPHA, POWER, Interval

MOST_SEEDS = 1000
_QUANTILES = (np.arange(41) + 0.5) / 41


def seeds_needed(interval: Interval, seeds: int, size: float, is_margin: bool) -> int | None:
    """In all, to find a true difference of that size, or to show equal arms within that margin.

    None if `MOST_SEEDS` would not do.
    """
    counts = range(seeds + 1, MOST_SEEDS + 1)
    at = bisect_left(
        counts, POWER, key=lambda count: power(interval, seeds, count, size, is_margin)
    )
    return counts[at] if at < len(counts) else None


def larger_test_set(interval: Interval, size: float, is_margin: bool) -> float:
    """How many times as many test examples it would take, with any number of seeds."""
    assert interval.parts is not None
    critical = replace(interval, freedom=max(interval.parts.groups - 1, 1)).critical
    errors = critical + special.ndtri((1 + POWER) / 2 if is_margin else POWER)
    return interval.parts.examples * (errors / size) ** 2 if size else math.inf


def power(interval: Interval, seeds: int, count: int, size: float, is_margin: bool) -> float:
    """With `count` in place of `seeds`. A few seeds leave their variance in doubt, so this is a
    mean over the variances that they allow."""
    parts = interval.parts
    assert parts is not None
    variances = parts.seeds * parts.seed_freedom / special.chdtri(parts.seed_freedom, _QUANTILES)
    seed_freedom = parts.seed_freedom * (count - 1) / (seeds - 1)
    freedom = replace(parts, seeds=parts.seeds * seeds / count, seed_freedom=seed_freedom).freedom
    critical = special.stdtrit(freedom, 1 - ALPHA / 2 / interval.comparisons)
    errors = np.maximum(np.sqrt(variances * seeds / count + parts.examples), 1e-300)
    # The noncentral t distribution, in its normal approximation.
    clear = special.ndtr((size / errors - critical) / math.sqrt(1 + critical**2 / (2 * freedom)))
    return float(np.mean(np.maximum(2 * clear - 1, 0) if is_margin else clear))
