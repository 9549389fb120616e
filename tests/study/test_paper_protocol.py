"""The paper's way of scoring beside ours, and a study's settings for one scale."""

import json

import pytest
import yaml

RECIPE = ["finetune.epochs=12", "evals.pets.validation_share=0.3"]
PLAIN, ORACLE = (("run", 0, "pets", metric) for metric in ("accuracy", "accuracy_oracle"))


@pytest.mark.lengthy
def test_the_oracle_takes_the_best_rate_on_the_scored_split_and_changes_no_other_score(here):
    def scores(*more):
        here.run("run", here.study("evals: [pets]"), *RECIPE, *more)
        return {key: float(value) for key, value in here.scores().items()}

    alone = [scores(f"finetune.rate={rate}")[PLAIN] for rate in (5e-3, 1e-9)]
    assert alone[0] > alone[1]
    listed = "finetune.rate=[5e-3,1e-9,1e30]"
    found = scores(listed, "finetune.oracle=4", "evals.pets.metrics=[accuracy,accuracy_oracle]")
    assert found.pop(ORACLE) >= alone[0]
    assert "accuracy oracle" in here.report("table.md")
    assert found == scores(listed)
    assert scores(listed, "finetune.oracle=1")[ORACLE] == alone[0]


def test_a_scales_block_holds_at_its_scale_and_gives_way_to_the_command_line(here):
    study = here.study(
        """
        evals: [pets]
        scales: {tiny: {finetune.epochs: 7, evals.pets: {batch: 5}}}
        """
    )

    def recipe(*more):
        arm = yaml.safe_load(here.run("run", study, "--cfg", *more).output)["arms"]["run"]
        return json.dumps(arm)

    assert '"evals.pets.epochs": 7' in recipe("scale=tiny")
    assert '"evals.pets.batch": 5' in recipe("scale=tiny")
    assert '"evals.pets.epochs": 7' not in recipe()
    assert '"evals.pets.epochs": 9' in recipe("scale=tiny", "finetune.epochs=9")


@pytest.mark.parametrize(
    ("block", "words"),
    [
        ("scales: {bsae: {finetune.epochs: 1}}", "there is no scale 'bsae'"),
        ("scales: {base: {evals.sst2.rat: 1}}", "Did you mean 'evals.sst2.rate'"),
        ("scales: {base: {train.rate: 1}}", "not 'train.rate'"),
        ("scales: [base]", "scales must be a mapping"),
        ("published: {summary: best}", "must be mean or median"),
    ],
)
def test_a_mistake_is_named_with_its_line(here, block, words):
    errors = here.run("run", here.study(f"evals: []\n{block}"), status=2).errors
    assert words in errors and "study.yaml, line" in errors
