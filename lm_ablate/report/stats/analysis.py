"""Each column of a study's table: the arms' scores, and a verdict on every comparison."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import partial
from typing import Any

from lm_ablate.report.stats.contrasts import (
    Contrast,
    arm_contrasts,
    grid_contrasts,
    slope_contrasts,
)
from lm_ablate.report.stats.estimate import (
    FEWEST_SEEDS,
    Interval,
    estimate_interval,
    has_example_data,
)
from lm_ablate.report.stats.floors import floor_of
from lm_ablate.report.stats.pooling import Pool, pool_noise
from lm_ablate.report.stats.samples import Reader, Sample, collect_samples
from lm_ablate.report.stats.stuck import stuck_arms
from lm_ablate.study_results import ArmInfo, EvalInfo, Metric, StudyResults, read_examples


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    POSITIVE = "positive"  # An interaction has a sign, but is neither good nor bad.
    NEGATIVE = "negative"
    SAME = "same"  # Within the column's margin.
    UNRESOLVED = "not resolved"
    # The rest are reasons for giving none.
    FEW_SEEDS = "too few seeds"
    STUCK = "stuck run"
    NO_EXAMPLES = "no example data"
    SAME_RUNS = "same runs"
    INCOMPARABLE = "not comparable"
    NOT_FINITE = "not finite"
    MISSING = "missing"
    ABSENT = "no such split"
    SKIPPED = "n/a"

    @property
    def resolved(self) -> bool:
        return self in (Verdict.BETTER, Verdict.WORSE, Verdict.POSITIVE, Verdict.NEGATIVE)


@dataclass(frozen=True)
class Effect:
    contrast: Contrast
    verdict: Verdict
    difference: float | None = None
    interval: Interval | None = None
    survives: bool = False  # Whether its verdict stands when the whole table is corrected for.

    @property
    def sign(self) -> int:
        """0 unless its interval misses zero."""
        low, high = self.bounds or (0, 0)
        return (low > 0) - (high < 0)

    @property
    def bounds(self) -> tuple[float, float] | None:
        if self.interval is None or self.difference is None:
            return None
        half_width = self.interval.half_width
        return self.difference - half_width, self.difference + half_width


@dataclass(frozen=True)
class Column:
    eval: EvalInfo
    metric: str
    samples: dict[str, Sample]  # By arm.
    differences: list[Effect]  # In the order of `arm_contrasts`.
    grid_effects: list[Effect]  # In the order of `grid_contrasts`.
    slopes: list[Effect] = field(default_factory=list)  # In the order of `slope_contrasts`.
    floor: str = ""  # What no arm clears, if the column is at its floor.
    is_primary: bool = False
    margin: float = 0.0
    comparisons: int = 0

    @property
    def measure(self) -> Metric:
        return self.eval.measures[self.metric]

    @property
    def key(self) -> str:
        return f"{self.eval.name}.{self.metric}"

    @property
    def effects(self) -> list[Effect]:
        return [*self.differences, *self.grid_effects, *self.slopes]


def analyse(results: StudyResults, read: Reader = read_examples) -> list[Column]:
    """Of a study without a ladder, or of one rung."""
    parts = [find(results.arms) for find in (arm_contrasts, grid_contrasts, slope_contrasts)]
    stuck, columns, all_pools = stuck_arms(results), [], []
    for info in results.evals:
        is_scored = any(run.eval == info.name for run in results.measurements)
        for metric, samples in collect_samples(results, info, read).items():
            key = f"{info.name}.{metric}"
            column = Column(info, metric, samples, [], [], [], "", key == results.primary)
            column = replace(column, margin=results.margins.get(key, 0.0))
            pools = pools_of(samples, stuck)
            column = judged(column, parts, results.arms, pools, stuck)
            if is_scored and not samples:
                column = _changed(column, lambda effect, _: Effect(effect.contrast, Verdict.ABSENT))
                column = replace(column, comparisons=0)
            floor = floor_of(results.arms, samples, pools, column.measure)
            columns.append(replace(column, floor=floor))
            all_pools.append(pools)
    everywhere = sum(column.comparisons for column in columns)
    count = sum(bool(column.comparisons) for column in columns)
    return [
        _changed(column, partial(_corrected, pools=pools, comparisons=everywhere, columns=count))
        for column, pools in zip(columns, all_pools, strict=True)
    ]


def pools_of(samples: Mapping[str, Sample], stuck: Collection[str]) -> dict[object, Pool]:
    """Scores on different problems are on different scales, so each problem has its own pool."""
    by_problem: dict[object, dict[str, Sample]] = defaultdict(dict)
    for arm, sample in samples.items():
        by_problem[sample.problem] |= {} if arm in stuck else {arm: sample}
    return {problem: pool_noise(members) for problem, members in by_problem.items()}


def judged(
    column: Column,
    parts: Sequence[Sequence[Contrast]],
    arms: Sequence[ArmInfo],
    pools: Mapping[object, Pool],
    stuck: Collection[str],
) -> Column:
    """With the effects of `parts`: its differences, its grid's effects and its slopes."""
    # One family for all tables, or a grid would have several chances at a false verdict.
    family, samples = [contrast for part in parts for contrast in part], column.samples
    by_name = {arm.name: arm for arm in arms}
    obstacles = [
        _obstacle(
            [by_name[n] for n in each.weights], column.eval.name, column.metric, samples, stuck
        )
        for each in family
    ]
    # Comparisons that are still to come count too, or an early look would be an easier test.
    never = (Verdict.SKIPPED, Verdict.INCOMPARABLE, Verdict.SAME_RUNS)
    asked = {
        frozenset(contrast.weights) if contrast.kind == "difference" else contrast.label
        for contrast, obstacle in zip(family, obstacles, strict=True)
        if obstacle not in never
    }

    def effect(contrast: Contrast, obstacle: Verdict | None) -> Effect:
        if obstacle in (Verdict.SKIPPED, Verdict.INCOMPARABLE, Verdict.MISSING, Verdict.NOT_FINITE):
            return Effect(contrast, obstacle)
        difference = sum(weight * samples[arm].mean for arm, weight in contrast.weights.items())
        if obstacle:
            return Effect(contrast, obstacle, difference)
        pool = pools[samples[next(iter(contrast.weights))].problem]
        interval = estimate_interval(contrast.weights, samples, pool, len(asked))
        return Effect(
            contrast, _verdict(contrast, column, difference, interval), difference, interval
        )

    effects = map(effect, family, obstacles)
    differences, grid_effects, slopes = ([next(effects) for _ in part] for part in parts)
    found: dict[str, Any] = {
        "differences": differences,
        "grid_effects": grid_effects,
        "slopes": slopes,
    }
    return replace(column, comparisons=len(asked), **found)


def _changed(column: Column, change: Callable[[Effect, Column], Effect]) -> Column:
    parts = ("differences", "grid_effects", "slopes")
    found: dict[str, Any] = {p: [change(e, column) for e in getattr(column, p)] for p in parts}
    return replace(column, **found)


def _corrected(
    effect: Effect, column: Column, pools: Mapping[object, Pool], comparisons: int, columns: int
) -> Effect:
    if effect.interval is None or effect.difference is None or effect.verdict is Verdict.UNRESOLVED:
        return effect
    weights = effect.contrast.weights
    pool = pools[column.samples[next(iter(weights))].problem]
    wider = estimate_interval(weights, column.samples, pool, comparisons, columns)
    verdict = _verdict(effect.contrast, column, effect.difference, wider)
    return replace(effect, survives=verdict is effect.verdict)


def _obstacle(
    arms: Sequence[ArmInfo],
    eval_name: str,
    metric: str,
    samples: Mapping[str, Sample],
    stuck: Collection[str],
) -> Verdict | None:
    """Why these arms get no verdict, if they do not."""
    if any(eval_name in arm.skipped_evals for arm in arms):
        return Verdict.SKIPPED
    if len({arm.problem_ids.get(f"{eval_name}.{metric}") for arm in arms}) > 1:
        return Verdict.INCOMPARABLE
    if any(arm.name not in samples for arm in arms):
        return Verdict.MISSING
    found = [samples[arm.name] for arm in arms]
    if len({question for sample in found for question in sample.problem[1]}) > 1:
        return Verdict.INCOMPARABLE
    if not all(sample.finite for sample in found):
        return Verdict.NOT_FINITE
    if len({(sample.runs, sample.scores.tobytes()) for sample in found}) == 1:
        return Verdict.SAME_RUNS
    if any(len(sample.seeds) < FEWEST_SEEDS for sample in found):
        return Verdict.FEW_SEEDS
    if any(arm.name in stuck for arm in arms):
        return Verdict.STUCK
    return None if has_example_data(found) else Verdict.NO_EXAMPLES


def _verdict(contrast: Contrast, column: Column, difference: float, interval: Interval) -> Verdict:
    reach = interval.half_width
    if column.margin and contrast.kind != "slope" and abs(difference) + reach <= column.margin:
        return Verdict.SAME
    if not abs(difference) > reach:
        return Verdict.UNRESOLVED
    if contrast.kind == "interaction":
        return Verdict.POSITIVE if difference > 0 else Verdict.NEGATIVE
    return Verdict.BETTER if (difference < 0) == column.measure.lower_is_better else Verdict.WORSE
