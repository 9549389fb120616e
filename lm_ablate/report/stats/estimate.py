"""The interval of a weighted sum of arms' means, over both seeds and test examples.

docs/statistics.md derives the formulas.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

from lm_ablate.report.stats.pooling import Pool, SeedNoise, own_noise
from lm_ablate.report.stats.samples import Sample

ALPHA = 0.05
POWER = 0.80
FEWEST_SEEDS = 3
# Equal scores can differ in their last bits, which must not count as a difference.
_RELATIVE_ROUNDING = 1e-9


@dataclass(frozen=True)
class Interval:
    error: float  # The standard error.
    freedom: float
    comparisons: int  # How many intervals hold together at 95%.
    method: str  # Where the seed variance came from: "pooled", "own" or "paired".

    @property
    def critical(self) -> float:
        return float(special.stdtrit(self.freedom, 1 - ALPHA / 2 / self.comparisons))

    @property
    def half_width(self) -> float:
        return self.critical * self.error

    @property
    def detectable(self) -> float:
        """The true difference that would get a verdict four times in five."""
        return float(special.nctdtrinc(self.freedom, 1 - POWER, self.critical)) * self.error


def has_example_data(samples: Sequence[Sample]) -> bool:
    widths = {s.influence.shape[1] if s.influence is not None else None for s in samples}
    return None not in widths and len(widths) == 1 and all(s.effective_groups > 1 for s in samples)


def estimate_interval(
    weights: Mapping[str, float], samples: Mapping[str, Sample], pool: Pool, comparisons: int
) -> Interval:
    terms, method = _seed_terms(weights, samples, pool)
    seeds = sum(term.variance for term in terms)
    overlap = sum(term.overlap for term in terms)
    influence = sum(w * _influence(samples[arm]).mean(axis=0) for arm, w in weights.items())
    examples = float(np.square(influence).sum())
    # Both estimates hold the seed-by-example noise, so it is taken off once. Neither of the
    # true components is negative, so the total is at least either estimate alone.
    variance = max(seeds + examples - overlap, seeds, examples)

    groups = min(samples[arm].effective_groups for arm in weights)
    # Satterthwaite's rule joins the seed terms. Between seeds and examples it would be too bold,
    # just when a few seeds agree by luck, so there the shares are not squared.
    seed_freedom = seeds**2 / sum(t.variance**2 / t.freedom for t in terms) if seeds else 1.0
    share = seeds / variance if variance else 0.0
    freedom = 1 / (share / seed_freedom + (1 - share) / max(groups - 1, 1))
    rounding = _RELATIVE_ROUNDING * max(abs(samples[arm].mean) for arm in weights)
    return Interval(max(math.sqrt(variance), rounding), freedom, comparisons, method)


def _seed_terms(
    weights: Mapping[str, float], samples: Mapping[str, Sample], pool: Pool
) -> tuple[list[SeedNoise], str]:
    """Estimates that add up to the sum's variance over seeds, and their kind."""
    sharing = defaultdict(list)
    for arm in weights:
        sharing[samples[arm].models].append(arm)
    paired = [arms for arms in sharing.values() if len(arms) > 1]
    alone = [arms[0] for arms in sharing.values() if len(arms) == 1]
    pooled = [arm for arm in alone if arm in pool.arms]
    separate = [[arm] for arm in alone if arm not in pool.arms]
    terms = [_noise_of_sum(arms, weights, samples) for arms in paired + separate]
    if pooled and pool.noise:
        terms += _pooled_terms(pooled, weights, samples, pool.noise)
    return terms, "paired" if paired else "own" if separate else "pooled"


def _pooled_terms(
    arms: Sequence[str],
    weights: Mapping[str, float],
    samples: Mapping[str, Sample],
    pool: SeedNoise,
) -> list[SeedNoise]:
    """The pool's estimate, and whatever these arms' own seeds show beyond it.

    Three seeds seldom prove that an arm is noisy. So any excess counts in full, with its own few
    degrees of freedom, and the interval widens by degrees as the evidence grows.
    """
    shares = {arm: weights[arm] ** 2 / len(samples[arm].seeds) for arm in arms}
    share = sum(shares.values())
    terms = [SeedNoise(pool.variance * share, pool.overlap * share, pool.freedom)]
    for arm in arms:
        terms.append(_excess(_noise_of_sum([arm], weights, samples), pool.variance * shares[arm]))
    if len(arms) > 2 and len({samples[arm].seeds for arm in arms}) == 1:
        # Arms on one side of a main effect may share a seed's luck, which then fails to average
        # out. The effect's spread from seed to seed shows that.
        by_seed = _noise_of_sum(arms, weights, samples)
        terms.append(_excess(by_seed, sum(term.variance for term in terms)))
    return terms


def _excess(noise: SeedNoise, expected: float) -> SeedNoise:
    return SeedNoise(max(noise.variance - expected, 0.0), 0.0, noise.freedom)


def _noise_of_sum(
    arms: Sequence[str], weights: Mapping[str, float], samples: Mapping[str, Sample]
) -> SeedNoise:
    """The noise in the mean over seeds of a weighted sum that is taken seed by seed."""
    scores = np.sum([weights[arm] * samples[arm].scores for arm in arms], axis=0)
    influence = np.sum([weights[arm] * _influence(samples[arm]) for arm in arms], axis=0)
    noise = own_noise(scores, influence)
    return SeedNoise(noise.variance / len(scores), noise.overlap / len(scores), noise.freedom)


def _influence(sample: Sample) -> NDArray[np.float64]:
    assert sample.influence is not None
    return sample.influence
