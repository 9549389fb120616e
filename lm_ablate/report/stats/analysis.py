"""Each column of a study's table: the arms' scores, and a verdict on every comparison."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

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

    @property
    def measure(self) -> Metric:
        return self.eval.measures[self.metric]

    @property
    def key(self) -> str:
        return f"{self.eval.name}.{self.metric}"


def analyse(results: StudyResults, read: Reader = read_examples) -> list[Column]:
    arms = {arm.name: arm for arm in results.arms}
    parts = [find(results.arms) for find in (arm_contrasts, grid_contrasts, slope_contrasts)]
    # One family for all tables, or a grid would have several chances at a false verdict.
    family = [contrast for part in parts for contrast in part]
    stuck, columns = stuck_arms(results), []
    for info in results.evals:
        for metric, samples in collect_samples(results, info, read).items():
            pools = _pools(samples, stuck)
            effects = iter(_judge(family, arms, info, metric, samples, pools, stuck))
            if not samples and any(run.eval == info.name for run in results.measurements):
                effects = (Effect(contrast, Verdict.ABSENT) for contrast in family)
            by_part = [[next(effects) for _ in part] for part in parts]
            differences, grid_effects, slopes = by_part
            floor = floor_of(results.arms, samples, pools, info.measures[metric])
            columns.append(Column(info, metric, samples, differences, grid_effects, slopes, floor))
    return columns


def _pools(samples: Mapping[str, Sample], stuck: Collection[str]) -> dict[object, Pool]:
    """Scores on different problems are on different scales, so each problem has its own pool."""
    by_problem: dict[object, dict[str, Sample]] = defaultdict(dict)
    for arm, sample in samples.items():
        by_problem[sample.problem] |= {} if arm in stuck else {arm: sample}
    return {problem: pool_noise(members) for problem, members in by_problem.items()}


def _judge(
    family: Sequence[Contrast],
    arms: Mapping[str, ArmInfo],
    info: EvalInfo,
    metric: str,
    samples: Mapping[str, Sample],
    pools: Mapping[object, Pool],
    stuck: Collection[str],
) -> list[Effect]:
    obstacles = [
        _obstacle([arms[name] for name in contrast.weights], info.name, metric, samples, stuck)
        for contrast in family
    ]
    # Comparisons that are still to come count too, or an early look would be an easier test.
    never = (Verdict.SKIPPED, Verdict.INCOMPARABLE, Verdict.SAME_RUNS)
    asked = {
        frozenset(contrast.weights) if contrast.kind == "difference" else contrast.label
        for contrast, obstacle in zip(family, obstacles, strict=True)
        if obstacle not in never
    }
    effects = []
    for contrast, obstacle in zip(family, obstacles, strict=True):
        if obstacle in (Verdict.SKIPPED, Verdict.INCOMPARABLE, Verdict.MISSING, Verdict.NOT_FINITE):
            effects.append(Effect(contrast, obstacle))
            continue
        difference = sum(weight * samples[arm].mean for arm, weight in contrast.weights.items())
        if obstacle:
            effects.append(Effect(contrast, obstacle, difference))
            continue
        pool = pools[samples[next(iter(contrast.weights))].problem]
        interval = estimate_interval(contrast.weights, samples, pool, len(asked))
        verdict = _verdict(contrast, info.measures[metric], difference, interval)
        effects.append(Effect(contrast, verdict, difference, interval))
    return effects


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


def _verdict(contrast: Contrast, measure: Metric, difference: float, interval: Interval) -> Verdict:
    if not abs(difference) > interval.half_width:
        return Verdict.UNRESOLVED
    if contrast.kind == "interaction":
        return Verdict.POSITIVE if difference > 0 else Verdict.NEGATIVE
    return Verdict.BETTER if (difference < 0) == measure.lower_is_better else Verdict.WORSE
