"""Seed variance, shared between the arms of a column where it is plausibly equal."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from lm_ablate.report.stats.samples import Sample

LEVEL = 0.025  # Of the test for a noisy arm in a column, and of that for a quiet one.
# Of the test that arms share their seeds' luck. It also passes when their differences are alike by
# chance, and then the interval is too narrow. So it is stricter with few degrees of freedom.
BLOCK_LEVEL, _LEVEL_PER_FREEDOM = 0.1, 0.025


@dataclass(frozen=True)
class SeedNoise:
    variance: float  # Of one seed's score, on these very examples.
    overlap: float  # The part of it that resampling the examples sees too.
    freedom: float


@dataclass(frozen=True)
class Pool:
    noise: SeedNoise | None  # None if fewer than two arms agree.
    arms: frozenset[str]  # Those that use it.
    size: int = 0  # How many independent arms it was estimated from.
    blocks: tuple["Pool", ...] = ()  # Of arms that share seeds: what is left without their luck.
    doubt: float = 0.0  # That a block's arms share any: its p-value, as a share of the level.

    def with_proven_blocks(self, columns: int) -> "Pool":
        """Each of the columns that are tested together is a chance for a false proof."""
        return replace(self, blocks=tuple(b for b in self.blocks if b.doubt * columns < 1))


def own_noise(scores: NDArray[np.float64], influence: NDArray[np.float64]) -> SeedNoise:
    freedom = len(scores) - 1
    overlap = float(np.square(influence - influence.mean(axis=0)).sum()) / freedom
    return SeedNoise(float(scores.var(ddof=1)), overlap, freedom)


def pool_noise(samples: Mapping[str, Sample]) -> Pool:
    """Pool the samples of one problem, less those that are clearly quieter or noisier.

    A quiet arm (one stuck at the majority class, say) would narrow everyone's intervals, so it
    adds nothing to the pool, but it still uses it: its few seeds may agree by luck.
    """
    copies = Counter(sample.models for sample in samples.values())
    members = {}
    for arm, sample in samples.items():
        if len(sample.seeds) > 1 and sample.influence is not None and sample.finite:
            noise = own_noise(sample.scores, sample.influence)
            # Arms that share their pre-trained models are one piece of evidence, not several.
            members[arm] = replace(noise, freedom=noise.freedom / copies[sample.models])
    users = set(members)
    while len(members) > 1:
        ranked = sorted(members, key=lambda arm: members[arm].variance)
        quiet = _f_test(_merge([members[a] for a in ranked[1:]]), members[ranked[0]])
        noisy = _f_test(members[ranked[-1]], _merge([members[a] for a in ranked[:-1]]))
        if min(quiet, noisy) * len(members) >= LEVEL:
            size = len({samples[arm].models for arm in members})
            blocks = tuple(_blocks({arm: samples[arm] for arm in members}))
            return Pool(_merge(members.values()), frozenset(users), size, blocks)
        if quiet <= noisy:
            del members[ranked[0]]
        else:
            del members[ranked[-1]]
            users.remove(ranked[-1])
    return Pool(None, frozenset())


def _blocks(samples: Mapping[str, Sample]) -> Iterator[Pool]:
    """A two-way analysis of variance over arms and seeds, for each set of seeds."""
    for seeds in dict.fromkeys(sample.seeds for sample in samples.values()):
        alike = {arm: sample for arm, sample in samples.items() if sample.seeds == seeds}
        distinct = list({sample.models: sample for sample in alike.values()}.values())
        influences: list[Any] = [sample.influence for sample in distinct]
        if (count := len(distinct)) < 2 or len({each.shape for each in influences}) > 1:
            continue
        scores, influence = np.stack([each.scores for each in distinct]), np.stack(influences)
        shared = own_noise(scores.mean(axis=0), influence.mean(axis=0))
        rests = zip(scores - scores.mean(axis=0), influence - influence.mean(axis=0), strict=True)
        rest, scale = _merge([own_noise(*each) for each in rests]), count / (count - 1)
        left = SeedNoise(rest.variance * scale, rest.overlap * scale, rest.freedom / scale)
        level = min(BLOCK_LEVEL, _LEVEL_PER_FREEDOM * left.freedom)
        chance = _f_test(replace(shared, variance=count * shared.variance), left)
        yield Pool(left, frozenset(alike), count, doubt=chance / level)


def _merge(noises: Collection[SeedNoise]) -> SeedNoise:
    freedom = sum(noise.freedom for noise in noises)
    return SeedNoise(
        sum(noise.variance * noise.freedom for noise in noises) / freedom,
        sum(noise.overlap * noise.freedom for noise in noises) / freedom,
        freedom,
    )


def _f_test(larger: SeedNoise, smaller: SeedNoise) -> float:
    """How often equal variances would give a ratio this large."""
    if smaller.variance == 0:
        return float(larger.variance == 0)
    return float(special.fdtrc(larger.freedom, smaller.freedom, larger.variance / smaller.variance))
