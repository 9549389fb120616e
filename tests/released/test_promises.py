"""What each release stored and offered still holds. `record.py` made the folders."""

import csv
import json
import tarfile
from dataclasses import dataclass, fields
from pathlib import Path

import pytest

import lm_ablate
from lm_ablate.config import schema
from lm_ablate.config.resolve import resolve_study
from lm_ablate.evals.kinds import KINDS
from lm_ablate.evals.outcome import read_example_values
from lm_ablate.models.registry import CLASS_KEYS
from lm_ablate.plan.graph import Plan
from lm_ablate.settings import added, neutral_values
from lm_ablate.stages.outcomes import read_examples
from lm_ablate.text.store import TokenStore
from tests.released import surface
from tests.support import REPOSITORY
from tests.workspace import Workspace

RELEASE = Path(__file__).parent / "format1"
STAGE_KEYS = json.loads((RELEASE / "stage_keys.json").read_text())
INTERFACE = json.loads((RELEASE / "interface.json").read_text())
# Their outcomes have grown since. Scoring them again takes seconds, and trains nothing.
RESCORED = ("cloze", "heldout", "blimp")
FRAGILE_ARM = "repeats, 1 layer"  # Its released settings left some seeds on the plateau.
DEMOS_CONTROL = ("demo", "no pre-training")  # It trained nothing.


@pytest.fixture
def stored(tmp_path, monkeypatch):
    workspace = Workspace(tmp_path / "work")
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(workspace.folder, filter="data")
    monkeypatch.chdir(workspace.folder)
    return workspace


def is_rescored(label):
    # RACE is fetched, and underscores inside its words were taken for blanks.
    is_misread = "race" in label and not label.startswith(("fetch", "check"))
    return is_misread or label.rpartition(": ")[2].partition("@")[0] in RESCORED


@pytest.mark.parametrize("command", STAGE_KEYS)
def test_released_study_files_keep_their_stage_keys(stored, command):
    name, *arguments = command.split()
    today = surface.planned_stages(f"sweeps/{name}.yaml", arguments)
    kept = {path: label for path, label in STAGE_KEYS[command].items() if not is_rescored(label)}
    assert {path: label for path, label in today.items() if not is_rescored(label)} == kept
    assert len(today) == len(STAGE_KEYS[command])


@pytest.mark.parametrize("command", STAGE_KEYS)
def test_shipped_studies_keep_their_pretraining(stored, command):
    name, *arguments = command.split()
    released = {
        path
        for path, label in STAGE_KEYS[command].items()
        if path.startswith("pretrain/") and not label.startswith(FRAGILE_ARM)
        if (name, label.partition(",")[0]) != DEMOS_CONTROL
    }
    assert released <= surface.planned_stages(name, arguments).keys()


def test_the_interface_only_grows():
    today = surface.interface()
    for name, released in INTERFACE["python"].items():
        old, new = ((each or "").split("; ") for each in (released, today["python"][name]))
        positional = [each for each in old if "POSITIONAL" in each]
        assert new[: len(positional)] == positional and set(old) <= set(new), name
        assert all(" = " in each or "VAR_" in each for each in set(new) - set(old)), name
    for part in ("flags", "choices"):
        for name, released in INTERFACE[part].items():
            assert set(released) <= set(today[part][name]), name
    for heading, released in INTERFACE["keys"].items():
        assert released.items() <= today["keys"][heading].items(), heading


def test_every_new_key_of_a_released_section_is_neutral():
    schemas = [
        schema.StudyKeys,
        *schema.SECTIONS.values(),
        *(kind.options for kind in KINDS.values()),
    ]
    schemas += [each for choices in CLASS_KEYS.values() for each in choices.values()]
    neutral = {key for each in schemas for key in neutral_values(each)}
    today = surface.interface()["keys"]
    new = {
        key.rpartition(".")[2]
        for heading, released in INTERFACE["keys"].items()
        for key in today[heading].keys() - released.keys()
    }
    assert new and new <= neutral


@pytest.mark.parametrize("section", ["corpus", "tokenizer", "data", "train", "targets", "head"])
def test_a_new_key_changes_stage_keys_only_away_from_its_default(stored, monkeypatch, section):
    """`hold` and the checks keep other arms' settings deep inside their own."""

    def keys(*settings):
        arguments = ["corpus.path=text.jsonl", "seeds=1", "hold=flops", "evals=[cloze]"]
        study = resolve_study(str(REPOSITORY / "sweeps/xlnet.yaml"), arguments)
        for arm in study.arms:
            arm.settings |= settings
        return set(Plan.of(study).stages)

    before = keys()

    @dataclass
    class Grown(schema.SECTIONS[section]):
        novel: int = added(3)

    assert "novel" in {each.name for each in fields(Grown)}
    monkeypatch.setitem(schema.SECTIONS, section, Grown)
    assert keys((f"{section}.novel", 3)) == before
    if section != "corpus":  # Each of its keys is handed to a stage by name.
        assert keys((f"{section}.novel", 4)) != before


def effects(workspace):
    rows = csv.DictReader(workspace.report("effects.csv", "finished").splitlines())
    return {f"{row['eval']}.{row['metric']}": row for row in rows}


def test_stored_results_are_reported_with_the_same_scores(stored):
    scores, before, stages = stored.scores("finished"), effects(stored), stored.done()
    stored.run("report", "finished")
    after = effects(stored)
    assert stored.scores("finished") == scores and stored.done() == stages
    assert {k: row["difference"] for k, row in after.items()} == {
        k: row["difference"] for k, row in before.items()
    }
    assert after["sizes.squared_loss"].items() >= before["sizes.squared_loss"].items()
    assert after["heldout.loss"]["verdict"] == "not comparable"  # Its outcome cannot tell.
    assert "squared loss ↓" in stored.report("table.md", "finished")
    assert "0 failed, 0 waiting" in stored.run("status", "finished").output


def test_stored_reading_scores_are_grouped_by_article_and_can_be_packed(stored):
    folder = stored.stage("own, seed 0: answers")
    assert read_examples(folder).groups.max() + 1 == 4 < read_example_values(folder).groups.max()
    stored.run("report", "finished")
    stored.run("pack", "finished", "old.pack")
    stored.run("merge", "old.pack", "out=new")
    stored.run("report", "finished", "out=new")
    merged = (stored.folder / "new/results/finished/effects.csv").read_text("utf-8")
    assert merged == stored.report("effects.csv", "finished")


@pytest.mark.parametrize("study", ["finished", "searched"])
def test_running_again_trains_nothing_and_keeps_every_score(stored, study):
    scores, stages = stored.scores(study), stored.done()
    stored.run("run", f"{study}.yaml")
    assert stages.items() <= stored.done().items()
    fresh = stored.done().keys() - stages.keys()
    assert all(is_rescored(json.loads((f / "stage.json").read_text())["label"]) for f in fresh)
    today = stored.scores(study)
    assert {key: float(today[key]) for key in scores} == pytest.approx(
        {key: float(value) for key, value in scores.items()}, abs=1e-4
    )


def test_a_stored_checkpoint_resumes_to_what_a_whole_run_gives(stored):
    (checkpoint, *_) = stored.folder.glob("runs/pretrain/*/checkpoint-*.pt")
    stored.run("run", "stopped.yaml")
    assert "esum" in checkpoint.with_name("log.txt").read_text()
    stored.run("run", "stopped.yaml", "out=whole")
    whole = lm_ablate.load(stored.folder / "whole/runs/pretrain" / checkpoint.parent.name)
    for name, weight in lm_ablate.load(checkpoint.parent).state_dict().items():
        assert (weight - whole.state_dict()[name]).abs().max() < 1e-3, name  # Processors differ.


def test_a_stored_tokenizer_and_token_store_open(stored):
    (folder,) = stored.done("store")
    store = TokenStore(folder)
    first = store.tokenizer.decode(store.tokens[: store.offsets[1] - 1].tolist())
    assert json.dumps({"text": first}) in Path("text.jsonl").read_text().lower().splitlines()
