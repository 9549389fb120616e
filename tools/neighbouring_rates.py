"""Does a difference keep its sign at the learning rates next to those that the search chose?

    python -m tools.neighbouring_rates STUDY KEY=VALUE ...

Give it the arguments of a finished `lm-ablate run`. It scores the search's own trials, so it trains
nothing, and its figures come from one seed. Each comparison is judged on its primary column, which
must be that of an eval without fine-tuning.
"""

import argparse
from collections.abc import Mapping
from functools import cache
from itertools import product

import pandas as pd

from lm_ablate.config.arm import Arm
from lm_ablate.config.resolve import resolve_study
from lm_ablate.evals.outcome import Outcome
from lm_ablate.pipeline.plan import Plan
from lm_ablate.pipeline.rate_search import TUNING_SEED
from lm_ablate.pipeline.stages.pretrain import Pretrain
from lm_ablate.pipeline.worker import run_in_this_process

FACTORS = (0.5, 1.0, 2.0)

Scores = Mapping[float, float]  # By the factor on the chosen rate.


def differences(arm: Scores, baseline: Scores) -> dict[str, float]:
    """At the chosen rates, with both halved or doubled, and the range over every pair of rates."""
    pairs = [own - other for own, other in product(arm.values(), baseline.values())]
    alike = {f"both x{each:g}": arm[each] - baseline[each] for each in arm if each in baseline}
    return alike | {"lowest": min(pairs), "highest": max(pairs)}


def trials_of(plan: Plan, arm: Arm) -> dict[float, Pretrain]:
    """By the factor on the chosen rate. One that diverged has no model, and is left out."""
    found = {}
    for path, tried_by in plan.rates.trials.items():
        stage = plan.stages[path]
        if arm.label in tried_by and isinstance(stage, Pretrain):
            factor = round(float(stage.train.rate) / float(arm.train.rate), 1)
            if factor in FACTORS and path not in plan.rates.diverged:
                found[factor] = stage
    return dict(sorted(found.items()))


def compare(plan: Plan) -> pd.DataFrame:
    if plan.rates.undecided:
        raise SystemExit("The study's searches have not finished. Run it first.")
    arms = {arm.name: arm for arm in plan.study.top_arms if None in arm.searched_rates}
    runs = plan.study.runs

    @cache
    def scores(arm_name: str, eval_name: str) -> dict[float, dict[str, float | None]]:
        arm, found = arms[arm_name], {}
        if arm.evals[eval_name].recipe:
            raise SystemExit(f"{eval_name} is fine-tuned. The report lists its trials' scores.")
        for factor, trial in trials_of(plan, arm).items():
            stage = plan.evaluate(arm, TUNING_SEED, trial, eval_name)
            run_in_this_process(stage, runs)
            found[factor] = Outcome.load(runs / stage.path).scores()
        return found

    def column_of(arm_name: str, column: str) -> Scores:
        eval_name, metric = column.split(".", 1)
        values = {factor: each[metric] for factor, each in scores(arm_name, eval_name).items()}
        return {factor: value for factor, value in values.items() if value is not None}

    rows = []
    for arm in arms.values():
        for baseline in (name for name in arm.baselines if name in arms):
            if not (column := arm.primary or plan.study.primary):
                raise SystemExit(f"Arm '{arm.name}' has no primary column. Set primary.")
            own, other = (column_of(name, column) for name in (arm.name, baseline))
            rows.append(
                {"arm": arm.name, "baseline": baseline, "column": column} | differences(own, other)
            )
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    study = resolve_study(given.study, given.overrides)
    print(compare(Plan.of(study)).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
