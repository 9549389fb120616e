"""How many seeds would settle a comparison, four times in five."""

import math
from bisect import bisect_left
from dataclasses import replace

from scipy import special

from lm_ablate.report.stats.estimate import ALPHA, POWER, Interval

MOST_SEEDS = 1000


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
    """With `count` in place of `seeds`."""
    seen = interval.parts
    assert seen is not None
    seed_freedom = seen.seed_freedom * (count - 1) / (seeds - 1)
    # A few seeds' variance is more often too low than too high. For a difference that evens out:
    # its size is taken from the same seeds, and it stayed open because they disagreed.
    too_low = seen.seed_freedom / special.chdtri(seen.seed_freedom, 0.5) if is_margin else 1
    parts = replace(seen, seeds=seen.seeds * too_low * seeds / count, seed_freedom=seed_freedom)
    critical = special.stdtrit(parts.freedom, 1 - ALPHA / 2 / interval.comparisons)
    error = max(math.sqrt(parts.seeds + parts.examples), 1e-300)
    # The noncentral t distribution, in its normal approximation.
    spread = math.sqrt(1 + critical**2 / (2 * parts.freedom))
    clear = float(special.ndtr((size / error - critical) / spread))
    return max(2 * clear - 1, 0) if is_margin else clear
