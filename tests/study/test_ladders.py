"""Ladders from the study file to the report, and their trunks."""

import csv
import json
import signal

import pytest
import torch

import lm_ablate
from lm_ablate.config.resolve import resolve_study
from lm_ablate.errors import InputError
from lm_ablate.plan.graph import Plan
from tests.workspace import XLNET, largest_gap

STEPS = 128  # Tokens in one.
OWN = "from lm_ablate import MaskedLM\n\nclass Own(MaskedLM):\n    def pose(self, window):\n{}"


def ladder(*steps):
    return f"ladder=[{','.join(f'{{train.tokens:{STEPS * each}}}' for each in steps)}]"


def settings(*more):
    return ["train.schedule=wsd", "train.warmup=3", "train.echo=2", "backbone.dropout=0.1", *more]


def rows(here, file):
    return list(csv.DictReader(here.report(file).splitlines()))


def steps_trained(here):
    """By all stages together, as their logs tell."""
    total = 0
    for folder in [*here.done("trunk"), *here.done("pretrain")]:
        log, forks = (folder / "log.txt").read_text(), sorted(folder.glob("fork-*.pt"))
        start = int(log.partition("Resuming at step ")[2].partition(" ")[0] or 0)
        end = (
            int(forks[-1].stem[5:])
            if forks
            else json.loads((folder / "training.json").read_text())["steps"]
        )
        total += end - start
    return total


@pytest.mark.parametrize(
    "arm",
    [
        XLNET,
        pytest.param(
            "objective: ar, train.optimizer: muon, trainer: {devices: 2, micro_batch: 1}",
            marks=pytest.mark.slow,
        ),
    ],
)
@pytest.mark.lengthy
def test_a_branch_is_the_run_made_alone_and_a_higher_rung_goes_on_from_the_trunk(here, arm):
    study = here.study(f"evals: []\narms: {{a: {{{arm}}}}}")
    here.run("run", study, *settings(ladder(10, 20)))
    assert steps_trained(here) == 16 + 2 + 4
    lower = here.done("pretrain")
    here.run("run", study, *settings(ladder(10, 20, 40)))
    assert lower.items() <= here.done("pretrain").items()
    assert steps_trained(here) == 46 <= 0.7 * (10 + 20 + 40)
    for rung, steps in enumerate((10, 20, 40)):
        here.run("run", study, *settings(f"train.tokens={STEPS * steps}", "out=alone"))
        branch = here.stage(f"a, rung {rung}, seed 0")
        alone = here.folder / "alone/runs/pretrain" / branch.name
        weights = (torch.load(each / "weights.pt", weights_only=True) for each in (branch, alone))
        assert largest_gap(*weights) == 0
        records = [json.loads((each / "training.json").read_text()) for each in (branch, alone)]
        assert (
            len({(r["predicted"], r["fresh_tokens"], r["curve"][-1]["step"]) for r in records}) == 1
        )


@pytest.mark.lengthy
def test_a_lower_rung_a_stopped_trunk_and_a_damaged_fork_change_no_result(here):
    study = here.study("evals: []")
    first = here.start("run", study, *settings(ladder(200, 400)))
    here.wait_for("runs/trunk/*/fork-*.pt")
    first.signal(signal.SIGTERM).wait()
    here.run("run", study, *settings(ladder(200, 400)))
    assert "Resuming" in (min(here.done("trunk")) / "log.txt").read_text()
    max(here.folder.glob("runs/trunk/*/fork-*.pt")).write_bytes(b"damaged")
    here.run("run", study, *settings(ladder(100, 200, 400, 420)))
    found = {key[2:]: value for key, value in here.scores().items()}
    here.run("run", study, *settings(f"train.tokens={STEPS * 420}", "out=alone"))
    alone = csv.DictReader(
        (here.folder / "alone/results/study/scores.csv").read_text().splitlines()
    )
    assert found == {(row["eval"], row["metric"]): row["value"] for row in alone}


@pytest.mark.lengthy
def test_a_ladders_report_pack_and_models(here):
    study = here.study("""
        seeds: 3
        evals: [cloze]
        primary: cloze.loss
        margins: {cloze.loss: 5}
        ladder:
          - train.tokens: 2560
          - train.tokens: 5120
          - {train.tokens: 5120, backbone.width: 32, evals: [cloze, pets]}
        arms:
          slow: {objective: ar, train.rate: 1e-2}
          quick: {from: slow, train.rate: 2e-2}
          control: {objective: none}
        """)
    command = here.run("run", study, *settings())
    assert command.output.startswith("Findings\n- quick is the same as slow on Cloze loss")
    assert len(here.done("trunk")) == 2 * 3 and len(here.done("pretrain")) == (2 * 3 + 2) * 3
    scores = rows(here, "scores.csv")
    assert {row["rung"] for row in scores if row["eval"] == "cloze"} == {"0", "1", "2"}
    assert {row["rung"] for row in scores if row["eval"] == "pets"} == {"2"}
    found = lm_ablate.results("study")
    assert ",".join(found.multipliers) == "arm,baseline,eval,metric,multiplier,low,high,rung"
    assert "holds" in set(found.effects.query("kind == 'trend' and primary").verdict)
    assert [found.model("quick", rung=n).backbone.width for n in (0, None)] == [16, 32]
    assert "Effects by rung" in here.report("table.tex")
    every, primary = (here.report(f"figures/{name}.svg") for name in ("ladder", "primary"))
    assert "accuracy" in every and "accuracy" not in primary and "quick vs slow" in primary
    assert list(here.folder.glob("runs/tensorboard/study/quick, rung 1/seed2/pretrain/events*"))
    assert "Open comparisons" in here.run("power", "study").output

    here.run("pack", "study", "all.pack")
    here.run("merge", "all.pack", "out=there")
    here.run("report", "study", "out=there")
    for file in ("multipliers.csv", "effects.csv", "table.md"):
        assert (here.folder / "there/results/study" / file).read_text("utf-8") == here.report(file)
    assert "0 are to run" in here.run("run", study, *settings("out=there")).errors


@pytest.mark.lengthy
def test_the_lowest_rung_is_searched_for_those_that_only_train_longer(here):
    study = here.study("""
        evals: []
        ladder:
          - train.tokens: 640
          - train.tokens: 1280
          - {train.tokens: 1280, backbone.width: 32}
        tune: {sampler: grid, prune: false, space: {train.rate: [1.0e-5, 1.0e-2]}}
        """)
    here.run("tune", study, *settings())
    assert len(here.done("pretrain")) == 2 * 2
    here.run("run", study, *settings())
    record = json.loads(here.report("study.json"))
    assert [each["arm"] for each in record["tunings"]] == ["run, rung 0", "run, rung 2"]
    narrow, wide = (each["best"]["train.rate"] for each in record["tunings"])
    assert [arm["settings"]["train.rate"] for arm in record["arms"]] == [narrow, narrow, wide]
    assert len(here.done("trunk")) == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("train.warmup=0.1", "train.warmup is a share"),
        ("train.echo=0.1", "train.echo is a share"),
        ("objective.final_rate=0.05", "objective.final_rate follows"),
        ("objective=gpt_bert", "objective.final_rate follows"),
        ("eval_at=[0.5]", "eval_at follows"),
        ("objective=late.py:Own", "by `progress`"),
        ("objective=plain.py:Own", None),
    ],
)
def test_what_follows_a_runs_length_shares_no_trunk_and_says_so(here, change, reason):
    here.write("plain.py", OWN.format("        return super().pose(window)\n"))
    here.write(
        "late.py", OWN.format("        return super().pose(window) if window.progress else 0\n")
    )
    study = resolve_study(here.study(""), settings(ladder(10, 20), change))
    kinds = {stage.kind for stage in Plan.of(study).stages.values()}
    assert ("trunk" in kinds) == (reason is None)
    notes = [note for note in study.notes if "share no trunk" in note]
    assert [reason in note for note in notes] == [True] * bool(reason)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ladder: [{train.tokens: 1k}]", "two rungs or more"),
        ("ladder: [1k, 2k]", "line 13: a rung must be a mapping"),
        ("ladder: {train.tokens: [1k, 2k]}", "ladder must be a list"),
        ("ladder: [{train.tokens: 2k}, {train.tokens: 1k}]", "smallest to the largest"),
        ("ladder: [{}, {train.tokns: 9k}]", "unknown key 'train.tokns'"),
        ("ladder: [{}, {train.tokens: 9k, seeds: 2}]", "not for one rung"),
        ("ladder: [{}, {train.tokens: 9k, backbone.mem_len: 8}]", "mem_len has no effect"),
        ("primary: cloze.los", "line 13: 'cloze.los' is no EVAL.METRIC.*cloze.loss"),
        ("margins: {cloze.loss: -1}", "a number above 0"),
        ("margins: {sst2.accuracy: 1}", "'sst2.accuracy' is no EVAL.METRIC"),
        ("margins: 0.1", "margins needs"),
    ],
)
def test_a_mistake_is_named(here, text, message):
    with pytest.raises(InputError, match=message):
        resolve_study(here.study(text))


def test_the_command_line_can_drop_the_ladder_and_the_primary_eval(here):
    study = here.study("primary: cloze.loss\nladder: [{train.tokens: 1k}, {train.tokens: 2k}]")
    assert [arm.rung for arm in resolve_study(study).arms] == [0, 1]
    for word in ("ladder=[]", "~ladder"):
        assert [arm.rung for arm in resolve_study(study, [word]).arms] == [None]
    assert resolve_study(study, ["evals=[pets]"]).primary is None
    with pytest.raises(InputError, match="every arm or rung sets its own"):
        resolve_study(study, ["train.tokens=5k"])


def test_a_study_that_is_shortened_to_below_its_ladder_runs_without_it():
    short, longer = (resolve_study("demo", [f"train.tokens={n}"]) for n in ("20k", "200k"))
    assert {(arm.rung, arm.settings["train.tokens"]) for arm in short.arms} == {(None, 20_000)}
    assert any("The ladder is left out" in note for note in short.notes)
    assert {arm.settings["train.tokens"] for arm in longer.arms} == {100_000, 200_000}


def test_the_dry_run_counts_a_trunk_once(here):
    def flops(*words):
        printed = here.run("run", here.study(""), *words, ladder(100, 200, 400), "--dry-run").output
        return float(printed.partition("still to do: ")[2].split()[0])

    assert flops(*settings()) / flops() == pytest.approx(4.6 / 7, abs=0.01)
