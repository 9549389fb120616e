"""Does a difference keep its sign at the learning rates next to those that the search chose?

    python -m tools.neighbouring_rates COLUMN STUDY KEY=VALUE ...

Give it the arguments of a finished `lm-ablate run`. It reads the search's own trials, so it trains
nothing, and its figures come from one seed. For a fine-tuned task, the rates are those of
fine-tuning, and the scores are on its validation part.
"""

from collections.abc import Mapping
from itertools import product

import pandas as pd

from lm_ablate.commands.planning import Planned
from lm_ablate.config.arm import Arm, rate_key
from lm_ablate.evals.outcome import Outcome
from lm_ablate.pipeline.plan import Plan
from lm_ablate.pipeline.rate_search import TUNING_SEED
from lm_ablate.pipeline.stages.pretrain import Pretrain
from lm_ablate.pipeline.worker import run_in_this_process
from tools.finished_study import print_comparisons

FACTORS = (0.5, 1.0, 2.0)

Scores = Mapping[float, float]  # By the factor on the chosen rate.


def differences(arm: Scores, baseline: Scores) -> dict[str, float]:
    """At the chosen rates, with both halved or doubled, and the range over every pair of rates."""
    pairs = [own - other for own, other in product(arm.values(), baseline.values())]
    alike = {f"both x{each:g}": arm[each] - baseline[each] for each in arm if each in baseline}
    return alike | {"lowest": min(pairs), "highest": max(pairs)}


def pretraining_scores(plan: Plan, arm: Arm, eval_name: str, metric: str) -> Scores:
    """Runs the eval on the trials' models. A trial that diverged has none."""
    found, runs = {}, plan.study.runs
    for path, tried_by in plan.rates.trials.items():
        trial = plan.stages[path]
        if arm.label in tried_by and isinstance(trial, Pretrain):
            factor = round(float(trial.train.rate) / float(arm.train.rate), 1)
            if factor in FACTORS and path not in plan.rates.diverged:
                stage = plan.evaluate(arm, TUNING_SEED, trial, eval_name)
                run_in_this_process(stage, runs)
                found[factor] = Outcome.load(runs / stage.path).scores()[metric]
    return {factor: score for factor, score in sorted(found.items()) if score is not None}


def finetuning_scores(plan: Plan, arm: Arm, eval_name: str, metric: str) -> Scores:
    (search,) = (s for s in plan.rates.results if (s.arm, s.target) == (arm.label, eval_name))
    if search.metric != f"{eval_name}.{metric}":
        raise SystemExit(f"The trials of {eval_name} are scored only on {search.metric}.")
    key = rate_key(eval_name)
    found = {round(t.settings[key] / search.best[key], 1): t.value for t in search.trials}
    return {factor: score for factor in FACTORS if (score := found.get(factor)) is not None}


def compare(planned: Planned, column: str) -> pd.DataFrame:
    plan, (eval_name, metric) = planned.plan, column.split(".", 1)
    arms, scores = [arm for arm in plan.study.top_arms if eval_name in arm.evals], {}
    for arm in arms:
        if arm.evals[eval_name].recipe and eval_name in arm.searched_rates:
            scores[arm.name] = finetuning_scores(plan, arm, eval_name, metric)
        elif not arm.evals[eval_name].recipe and None in arm.searched_rates:
            scores[arm.name] = pretraining_scores(plan, arm, eval_name, metric)
    return pd.DataFrame(
        {"arm": arm.name, "baseline": baseline} | differences(scores[arm.name], scores[baseline])
        for arm in arms
        for baseline in arm.baselines
        if {arm.name, baseline} <= scores.keys()
    )


if __name__ == "__main__":
    print_comparisons(compare, __doc__)
