"""The tool that scores a search's trials."""

import json
import textwrap

import pytest

from lm_ablate.commands.planning import plan_study
from lm_ablate.config.resolve import resolve_study
from tools.neighbouring_rates import compare, differences

STUDY = """
evals: [cloze]
seeds: 1
arms:
  a: {train.rate: auto}
  b: {from: a, objective.rate: 0.4}
"""


def compared_on(column):
    (found,) = compare(plan_study(resolve_study("study.yaml", [])), column).to_dict("records")
    return found


def test_the_range_covers_every_pair_of_rates_and_a_diverged_trial_is_left_out():
    found = differences({0.5: 3.0, 1.0: 2.0, 2.0: 6.0}, {0.5: 5.0, 1.0: 4.0})
    assert found == {"both x0.5": -2.0, "both x1": -2.0, "lowest": -3.0, "highest": 2.0}


@pytest.mark.lengthy
def test_its_differences_are_those_of_the_trials_scored_as_arms(here):
    here.run("run", here.study(STUDY))
    found = compared_on("cloze.word_loss")

    searches = json.loads(here.report("study.json"))["tunings"]
    halved = {each["arm"]: each["best"]["train.rate"] / 2 for each in searches}
    trials = {arm: here.stage(f"{arm}, trying rate {rate:.3g}") for arm, rate in halved.items()}
    more = (f"  half {a}: {{pretrained: {run}, train.tokens: 0}}\n" for a, run in trials.items())
    here.run("run", here.study(STUDY + "".join(more)))
    a, b = (float(here.scores()[f"half {arm}", 0, "cloze", "word_loss"]) for arm in "ab")
    assert found["both x0.5"] == pytest.approx(b - a, abs=1e-4)
    assert found["both x0.5"] != pytest.approx(found["both x1"], abs=1e-4)


@pytest.mark.lengthy
def test_a_tasks_differences_are_those_of_its_finetuning_trials(here):
    study = """
        evals: [pets]
        seeds: 1
        arms:
          a: {finetune: {rate: auto, steps: 60}, evals.pets.validation_share: 0.3}
          b: {from: a, finetune.steps: 1}
    """
    here.run("run", here.study(textwrap.dedent(study)))
    a, b = (
        next(trial["value"] for trial in each["trials"] if trial["settings"] == each["best"])
        for each in json.loads(here.report("study.json"))["tunings"]
    )
    assert a != b
    assert compared_on("pets.accuracy")["both x1"] == pytest.approx(b - a)
