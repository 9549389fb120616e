"""Each comparison across a ladder's rungs: how it changes, and what compute it is worth."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from statistics import fmean, geometric_mean

import numpy as np

from lm_ablate.report.stats.analysis import Column, Effect, Verdict, analyse, judged, pools_of
from lm_ablate.report.stats.contrasts import Contrast
from lm_ablate.report.stats.estimate import FEWEST_SEEDS, estimate_interval, has_example_data
from lm_ablate.report.stats.multipliers import Multiplier, Step, multiplier_of
from lm_ablate.report.stats.pooling import pool_noise
from lm_ablate.report.stats.samples import Reader, blend
from lm_ablate.report.stats.stuck import stuck_arms
from lm_ablate.study_results import ArmInfo, StudyResults, read_examples

_HOLDS_WITHIN = 0.5  # Of the effect's mean size, where the column has no margin.


class Trend(StrEnum):
    GROWS = "grows"
    HOLDS = "holds"
    SHRINKS = "shrinks"
    CHANGES_SIGN = "changes sign"
    UNRESOLVED = "unresolved"


@dataclass(frozen=True)
class Rung:
    number: int
    results: StudyResults
    columns: dict[str, Column]  # By key.
    flops: dict[str, float]  # Of the arms that have been pre-trained.
    stuck: Collection[str]

    def compute(self) -> float:
        return geometric_mean(self.flops.values())

    def step(self, arm: str, key: str) -> Step | None:
        sample = self.columns[key].samples.get(arm) if key in self.columns else None
        if sample is None or not sample.finite or arm not in self.flops or arm in self.stuck:
            return None
        return Step(self.number, self.flops[arm], sample)


@dataclass(frozen=True)
class Climb:
    """One comparison in one column."""

    column: Column  # On the highest rung that has it.
    effects: list[tuple[Rung, Effect]]
    change: Effect  # From the lowest rung to the highest, along a fitted line.
    trend: Trend
    multiplier: Multiplier | None

    @property
    def contrast(self) -> Contrast:
        return self.change.contrast


@dataclass(frozen=True)
class Ladder:
    rungs: list[Rung]
    climbs: list[Climb]

    def climb(self, contrast: Contrast, column: Column) -> Climb | None:
        found = (c for c in self.climbs if (c.column.key, c.contrast) == (column.key, contrast))
        return next(found, None)


def analyse_ladder(results: StudyResults, read: Reader = read_examples) -> Ladder:
    rungs = [_rung(results.on_rung(number), number, read) for number in results.rungs]
    climbs = []
    for key in dict.fromkeys(key for rung in reversed(rungs) for key in rung.columns):
        scored = [r for r in rungs if key in r.columns and r.columns[key].samples.keys() & r.flops]
        if len({rung.compute() for rung in scored}) > 1:
            climbs += _climbs(scored, key)
    return Ladder(rungs, climbs)


def _rung(results: StudyResults, number: int, read: Reader) -> Rung:
    flops = defaultdict(list)
    for run in (run for run in results.pretrainings if run.flops):
        flops[run.arm].append(run.flops)
    columns = {column.key: column for column in analyse(results, read)}
    means = {arm: fmean(each) for arm, each in flops.items()}
    return Rung(number, results, columns, means, stuck_arms(results))


def _climbs(rungs: Sequence[Rung], key: str) -> list[Climb]:
    columns = [rung.columns[key] for rung in rungs]
    changes = _changes(rungs, columns, rungs[-1].results.arms)
    climbs = []
    for change, *effects in zip(
        *(c.differences + c.grid_effects for c in (changes, *columns)), strict=True
    ):
        if sum(effect.difference is not None for effect in effects) > 1:
            trend = _trend(effects[0], effects[-1], change)
            multiplier = _multiplier(rungs, key, change.contrast)
            climbs += [
                Climb(
                    columns[-1], list(zip(rungs, effects, strict=True)), change, trend, multiplier
                )
            ]
    return climbs


def _changes(rungs: Sequence[Rung], columns: Sequence[Column], arms: Sequence[ArmInfo]) -> Column:
    """A column of how much each arm's score changes, whose differences are the effects' changes."""
    logs = np.log([rung.compute() for rung in rungs])
    offsets = logs - logs.mean()
    weights = offsets / np.square(offsets).sum() * np.ptp(logs)
    everywhere = [arm.name for arm in arms if all(arm.name in c.samples for c in columns)]
    blends = {arm: blend([c.samples[arm] for c in columns], list(weights)) for arm in everywhere}
    samples = {arm: sample for arm, sample in blends.items() if sample}
    top, stuck = columns[-1], {arm for rung in rungs for arm in rung.stuck}
    parts = [
        [effect.contrast for effect in part] for part in (top.differences, top.grid_effects, [])
    ]
    return judged(replace(top, samples=samples), parts, arms, pools_of(samples, stuck), stuck)


def _trend(lowest: Effect, highest: Effect, change: Effect) -> Trend:
    if change.bounds is None or lowest.difference is None or highest.difference is None:
        return Trend.UNRESOLVED
    if change.verdict is Verdict.SAME:
        return Trend.HOLDS
    if lowest.sign * highest.sign < 0:
        return Trend.CHANGES_SIGN
    if change.sign and change.sign == -lowest.sign:
        return Trend.SHRINKS
    if change.sign and change.sign == highest.sign:
        return Trend.GROWS
    usual = abs(lowest.difference + highest.difference) / 2
    is_steady = max(map(abs, change.bounds)) <= _HOLDS_WITHIN * usual
    return Trend.HOLDS if is_steady and lowest.sign * highest.sign > 0 else Trend.UNRESOLVED


def steps_of(rungs: Sequence[Rung], arm: str, key: str) -> list[Step]:
    """None unless all its rungs were asked the same question."""
    steps = [step for rung in rungs if (step := rung.step(arm, key))]
    return steps if len({q for step in steps for q in step.sample.problem[1]}) == 1 else []


def _multiplier(rungs: Sequence[Rung], key: str, contrast: Contrast) -> Multiplier | None:
    if contrast.kind != "difference":
        return None
    names = arm, baseline = contrast.subject, contrast.against
    ours, theirs = (steps_of(rungs, name, key) for name in names)
    samples = [step.sample for step in ours + theirs]
    if not ours or len({sample.problem for sample in samples}) > 1:
        return None
    by_number = {rung.number: rung for rung in rungs}

    def half_width(own: Step, other: Step) -> float:
        rung = by_number[own.rung]
        peers = {n: s for n, s in rung.columns[key].samples.items() if n not in rung.stuck}
        peers = {n: s for n, s in peers.items() if s.problem == own.sample.problem}
        peers[baseline] = other.sample
        return estimate_interval({arm: 1, baseline: -1}, peers, pool_noise(peers), 1).half_width

    is_judged = has_example_data(samples) and min(len(s.seeds) for s in samples) >= FEWEST_SEEDS
    sign = -1 if rungs[-1].columns[key].measure.lower_is_better else 1
    return multiplier_of(ours, theirs, sign, half_width if is_judged else None)
