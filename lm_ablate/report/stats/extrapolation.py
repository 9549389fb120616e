"""Predicting an arm's top rung from those below it, to show how far such a forecast errs."""

from collections.abc import Sequence

import numpy as np

from lm_ablate.report.stats.multipliers import Step

FEWEST_RUNGS = 3
_EXPONENTS = np.geomspace(0.01, 2, 100)


def predicted_top(steps: Sequence[Step]) -> float | None:
    """From two rungs, by a line in log compute. From more, by `E + A * compute ** -exponent`."""
    if len({step.flops for step in steps}) < FEWEST_RUNGS:
        return None
    ratios = np.array([step.flops / steps[-1].flops for step in steps])
    known = np.array([step.sample.mean for step in steps[:-1]])
    forms = [np.log(ratios)] if len(set(ratios)) == FEWEST_RUNGS else ratios ** -_EXPONENTS[:, None]
    fits = [np.polyval(np.polyfit(form[:-1], known, 1), form) for form in forms]
    return float(min(fits, key=lambda fit: np.square(fit[:-1] - known).sum())[-1])
