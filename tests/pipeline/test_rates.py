"""`auto` learning rates: the walk, and whole studies."""

import json
import math
import random

import pytest

from lm_ablate.config.arm import rate_key
from lm_ablate.config.rates import HIGHEST_POWER, LOWEST_POWER
from lm_ablate.config.resolve import resolve_study
from lm_ablate.pipeline.plan import Plan
from lm_ablate.pipeline.rate_search import TUNING_SEED, walk
from tests.workspace import Workspace, largest_gap

STUDY = """
evals: [pets]
seeds: 1
arms:
  a: {train.rate: auto, finetune.rate: auto}
  b: {from: a, objective: 'steep.py:Steep'}
"""
STEEP = """
import torch
from lm_ablate import MaskedLM

class Steep(MaskedLM):
    def row_losses(self, problem, states):
        losses = super().row_losses(problem, states)
        is_too_high = self.optimization.rate > 0.015
        return {"tokens": losses["tokens"] * (torch.nan if is_too_high else 1)}
"""


@pytest.mark.parametrize("seed", range(30))
def test_a_walk_ends_inside_at_the_best_rate_of_a_valley(seed):
    rng = random.Random(seed)
    first, best = rng.randint(-6, 0), rng.randint(-9, 3)
    diverges_from = best + rng.randint(1, 3)
    found = walk(first, lambda power: math.inf if power >= diverges_from else abs(power - best))
    assert found.best == best and {best - 1, best + 1} <= set(found.tried)
    assert len(found.tried) == 3 + max(first - best, best - first - 1)


def test_a_walk_waits_stops_on_a_plateau_and_keeps_to_its_limits():
    assert walk(0, {0: 1.0}.get) == ([0, 1], None)
    assert walk(0, {0: 2.0, 1: 1.0}.get) == ([0, 1, 2], None)
    assert walk(0, lambda _: 1.0) == ([0, 1, -1], 0)
    assert walk(0, lambda power: -power).best == HIGHEST_POWER
    assert walk(0, lambda _: math.inf).best == LOWEST_POWER


@pytest.mark.parametrize(
    ("words", "automatic"),
    [
        ([], {"train.rate", "evals.sst2.rate"}),
        (["scale=small"], {"train.rate", "evals.sst2.rate"}),
        (["train.rate=1e-3"], {"evals.sst2.rate"}),
        (["finetune.rate=[1e-3,2e-3]"], {"train.rate"}),
        (["finetune.epochs=0"], {"train.rate"}),
        (["objective=none"], {"evals.sst2.rate"}),
        (["scale=smoke"], set()),
        (["scale=base"], set()),
    ],
)
def test_rates_are_searched_unless_they_are_given(words, automatic):
    study = resolve_study(None, ["evals=[sst2]", *words], needs_text=False)
    assert set(map(rate_key, study.arms[0].searched_rates)) == automatic
    assert study.seeds == (1 if "scale=smoke" in words else 3)


@pytest.mark.parametrize(("optimizer", "first"), [("adamw", 6.25e-4), ("muon", 2.5e-3)])
def test_a_tasks_search_starts_near_its_optimisers_usual_rate(optimizer, first):
    words = ["evals=[sst2]", f"finetune.optimizer={optimizer}"]
    (arm,) = resolve_study(None, words, needs_text=False).top_arms[:1]
    assert arm.evals["sst2"].recipe.rate == first


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("rates"))
    workspace.write("steep.py", STEEP)
    workspace.dry_run = workspace.run("run", workspace.study(STUDY), "--dry-run").output
    workspace.command = workspace.run("run", "study.yaml")
    return workspace


def searches(workspace):
    return {
        (t["arm"], t["target"]): t for t in json.loads(workspace.report("study.json"))["tunings"]
    }


def test_each_arm_gets_the_best_of_its_own_trials_on_another_seed_and_split(searched):
    found = searches(searched)
    assert found.keys() == {(arm, target) for arm in "ab" for target in ("pretrain", "pets")}
    for (arm, target), search in found.items():
        ((key, best),) = search["best"].items()
        sign = 1 if target == "pretrain" else -1
        costs = {t["settings"][key]: sign * (t["value"] or math.inf) for t in search["trials"]}
        assert costs[best] == min(costs.values()) and min(costs) < best < max(costs)
        label = f"{arm}, seed 0" + ("" if target == "pretrain" else ": pets")
        settings = json.loads((searched.stage(label) / "stage.json").read_text())["settings"]
        assert best == (settings[key] if target == "pretrain" else settings["eval.rate"])
    for folder in searched.done():
        stage = json.loads((folder / "stage.json").read_text())
        if "trying" in stage["label"]:
            settings = stage["settings"]
            assert settings.get("seed") == TUNING_SEED or settings["split"] == "validation"
    assert {seed for _, seed, _, _ in searched.scores()} == {0}
    assert "train.rate" not in json.loads(searched.report("study.json"))["confounds"]


def test_a_trial_that_diverges_is_a_result_and_no_failure(searched):
    states = {
        t["settings"]["train.rate"]: t["state"]
        for t in searches(searched)["b", "pretrain"]["trials"]
    }
    assert states[0.02] == "failed" and "FAILED" not in searched.command.errors
    assert "0 failed, 0 waiting" in searched.run("status").output
    assert "and 0 are to run" in searched.run("run", "study.yaml").errors


def test_the_dry_run_counts_the_search(searched):
    assert "6 pre-training and 6 fine-tuning trial(s)" in searched.dry_run


def test_a_chosen_rate_gives_the_run_that_it_would_if_it_were_given(searched, here):
    rate = searches(searched)["a", "pretrain"]["best"]["train.rate"]
    here.run("run", here.study("evals: []"), f"train.rate={rate}")
    assert here.stage("run, seed 0").name == searched.stage("a, seed 0").name
    assert largest_gap(here.weights("run, seed 0"), searched.weights("a, seed 0")) == 0
    assert len(here.done("pretrain")) == 1


def test_a_pack_carries_the_search(searched, here):
    here.write("steep.py", STEEP)
    here.run("merge", str(searched.folder))
    assert "and 0 are to run" in here.run("run", here.study(STUDY)).errors
    assert searches(here) == searches(searched)


@pytest.mark.lengthy
def test_parts_by_arm_search_their_own_rates_and_merge(searched, here):
    here.write("steep.py", STEEP)
    for arm in "ab":
        here.run("run", here.study(STUDY), "--only", arm, f"out={arm}")
    here.run("merge", "a", "b")
    here.run("report", "study")
    assert here.scores() == searched.scores() and searches(here) == searches(searched)
    assert "0 failed, 0 waiting" in here.run("status").output


def test_a_ladder_searches_its_highest_rung_once(here):
    ladder = "ladder=[{train.tokens:2560},{train.tokens:5120}]"
    plan = Plan.of(resolve_study(here.study(""), ["train.rate=auto", ladder]))
    assert [plan.stages[path].settings["train.tokens"] for path in plan.rates.trials] == [5120] * 2
    assert {stage.path for stage in plan.to_run() if stage.kind == "pretrain"} == set(
        plan.rates.trials
    )


def test_a_given_rate_is_used_also_after_a_search(here):
    space = "{train.rate: [1e-2, 2e-2], train.clip: [0.5, 2]}"
    study = here.study(f"evals: []\ntune: {{sampler: grid, space: {space}}}")
    here.run("tune", study)
    assert "Keeps the given train.rate" in here.run("run", study, "train.rate=5e-4").errors
    settings = json.loads((here.stage("run, seed 0") / "stage.json").read_text())["settings"]
    assert settings["train.rate"] == 5e-4 and settings["train.clip"] in (0.5, 2)
