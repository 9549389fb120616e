"""Correlations as a value for each example.

The values' mean is the correlation, and their spread is its jackknife error. So the report's
statistics, which are for means, hold for it too.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata
from torchmetrics.functional import pearson_corrcoef

Floats = NDArray[np.float64]


def spearman_by_example(first: Floats, second: Floats) -> Floats:
    """Ranks once and corrects them, where torchmetrics' own would rank for each one left out."""
    sides = [(values, rankdata(values)) for values in (first, second)]
    without = [
        _correlation(*(np.delete(r - (np.sign(v - v[n]) + 1) / 2, n) for v, r in sides))
        for n in range(len(first))
    ]
    return _pseudo_values(_correlation(sides[0][1], sides[1][1]), np.array(without))


def pearson_by_example(first: Floats, second: Floats) -> Floats:
    without = [_correlation(np.delete(first, n), np.delete(second, n)) for n in range(len(first))]
    return _pseudo_values(_correlation(first, second), np.array(without))


def _pseudo_values(whole: float, without: Floats) -> Floats:
    return whole + (len(without) - 1) * (without.mean() - without)


def _correlation(first: Floats, second: Floats) -> float:
    """0 if either is constant."""
    if len(first) < 2 or not (first.std() and second.std()):
        return 0.0
    return float(
        pearson_corrcoef(*(torch.from_numpy(each / each.std()) for each in (first, second)))
    )
