"""The questions that a study asks of each column, as weighted sums of its arms."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from statistics import fmean
from typing import Literal

from lm_ablate.study_results import ArmInfo

_MOST_LEVELS_FOR_ALL_PAIRS = 3
_SIZES = ("corpus.tokens", "train.tokens")
_FEWEST_SIZES = 3


@dataclass(frozen=True)
class Contrast:
    kind: Literal["difference", "main effect", "interaction", "slope"]
    subject: str  # The arm; for a grid, the factor and its levels.
    against: str  # The baseline; for an interaction, the second factor; for a slope, its key.
    weights: dict[str, float]  # arm -> weight; they add up to zero.
    sizes: dict[str, float] = field(default_factory=dict)  # For a slope, each arm's place.

    @property
    def label(self) -> str:
        link = {"interaction": "×", "slope": "per 10×"}.get(self.kind, "vs")
        return f"{self.subject} {link} {self.against}"


def arm_contrasts(arms: Sequence[ArmInfo]) -> list[Contrast]:
    names = {arm.name for arm in arms}
    return [
        Contrast("difference", arm.name, baseline, {arm.name: 1.0, baseline: -1.0})
        for arm in arms
        for baseline in dict.fromkeys(arm.baselines)
        if baseline in names and baseline != arm.name
    ]


def grid_contrasts(arms: Sequence[ArmInfo]) -> list[Contrast]:
    """Main effects and two-way interactions, if the arms that have levels fill a grid."""
    grid = [arm for arm in arms if arm.levels]
    if not grid or any(arm.levels.keys() != grid[0].levels.keys() for arm in grid):
        return []
    levels = {f: list(dict.fromkeys(arm.levels[f] for arm in grid)) for f in grid[0].levels}
    levels = {factor: found for factor, found in levels.items() if len(found) > 1}
    cells = {tuple(arm.levels[factor] for factor in levels) for arm in grid}
    if len(levels) < 2 or not len(grid) == len(cells) == math.prod(map(len, levels.values())):
        return []

    steps = [(factor, *pair) for factor in levels for pair in _level_pairs(levels[factor])]
    contrasts = [
        Contrast("main effect", f"{factor}: {new}", old, _weights(grid, [(factor, old, new)]))
        for factor, old, new in steps
    ]
    for first, second in combinations(steps, 2):
        if first[0] != second[0]:
            subject, against = (f"{factor}: {new} vs {old}" for factor, old, new in (first, second))
            weights = _weights(grid, [first, second])
            contrasts.append(Contrast("interaction", subject, against, weights))
    return contrasts


def slope_contrasts(arms: Sequence[ArmInfo]) -> list[Contrast]:
    """The least-squares slope on log10 of a size, for arms that differ in nothing else."""
    contrasts = []
    for key in _SIZES:
        alike: dict[str, list[ArmInfo]] = defaultdict(list)
        for arm in arms:
            if arm.settings.get(key):
                others = [
                    item for item in arm.settings.items() if item[0] not in (key, "seed_offset")
                ]
                alike[repr(sorted(others))].append(arm)
        for series in alike.values():
            sizes = {arm.name: arm.settings[key] for arm in series}
            if len(set(sizes.values())) >= _FEWEST_SIZES:
                middle = fmean(map(math.log10, sizes.values()))
                offsets = {name: math.log10(size) - middle for name, size in sizes.items()}
                spread = sum(offset**2 for offset in offsets.values())
                weights = {name: offset / spread for name, offset in offsets.items()}
                contrasts.append(Contrast("slope", _shared_name(series), key, weights, sizes))
    return contrasts


def _shared_name(series: Sequence[ArmInfo]) -> str:
    """The words that all of their names have."""
    names = [arm.name.split() for arm in series]
    shared = [word for word in names[0] if all(word in name for name in names)]
    return " ".join(shared) or f"{series[0].name} to {series[-1].name}"


def _level_pairs(levels: Sequence[str]) -> list[tuple[str, ...]]:
    if len(levels) <= _MOST_LEVELS_FOR_ALL_PAIRS:
        return list(combinations(levels, 2))
    return [(levels[0], level) for level in levels[1:]]


def _weights(grid: Sequence[ArmInfo], steps: Sequence[tuple[str, ...]]) -> dict[str, float]:
    """New minus old in each of the steps' factors, averaged over all the other factors."""
    signs = {
        arm.name: math.prod({new: 1, old: -1}.get(arm.levels[f], 0) for f, old, new in steps)
        for arm in grid
    }
    repeats = sum(map(abs, signs.values())) / 2 ** len(steps)
    return {arm: sign / repeats for arm, sign in signs.items() if sign}
