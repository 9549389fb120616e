"""What each release stored still opens. `record.py` made the archives."""

import csv
import json
import tarfile
from pathlib import Path

import pytest

import lm_ablate
from lm_ablate.evals.outcome import read_example_values
from lm_ablate.models.user_code import UserClass
from lm_ablate.store.outcomes import read_examples
from lm_ablate.text.store import TokenStore
from tests.workspace import Workspace

FORMATS = ("format1", "format2", "format3")
STUDIES = [(name, study) for name in FORMATS for study in ("finished", "searched")]
STUDIES += [("format2", "ladder"), ("format3", "ladder"), ("format3", "automatic")]


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    workspace = Workspace(tmp_path / "work")
    with tarfile.open(Path(__file__).with_name(release) / "stored.tar.xz") as archive:
        archive.extractall(workspace.folder, filter="data")
    monkeypatch.chdir(workspace.folder)
    return workspace


def rows_of(file):
    return list(csv.DictReader(Path(file).read_text("utf-8-sig").splitlines()))


def scores_in(file):
    key = ("arm", "rung", "seed", "eval", "metric")
    return {tuple(map(row.get, key)): row["value"] for row in rows_of(file)}


def differences_in(file):
    key = ("arm", "baseline", "rung", "eval", "metric")
    return {tuple(row.get(k) or "" for k in key): row["difference"] for row in rows_of(file)}


@pytest.mark.parametrize(("release", "study"), STUDIES)
def test_stored_results_are_reported_with_the_same_scores(stored, study):
    scores, stages = scores_in(f"results/{study}/scores.csv"), stored.done()
    stored.run("report", study)
    assert scores and scores_in(f"results/{study}/scores.csv") == scores
    assert stored.done() == stages
    assert "0 failed, 0 waiting" in stored.run("status", study).output


@pytest.mark.parametrize("release", FORMATS)
def test_stored_results_keep_their_differences(stored):
    before = differences_in("results/finished/effects.csv")
    stored.run("report", "finished")
    assert before and differences_in("results/finished/effects.csv") == before
    assert "squared loss ↓" in stored.report("table.md", "finished")


@pytest.mark.parametrize(("release", "study"), STUDIES)
def test_stored_results_can_be_packed_and_merged(stored, study):
    stored.run("pack", study, "again.pack")
    stored.run("merge", "again.pack", "out=new")
    stored.run("report", study, "out=new")
    assert scores_in(f"new/results/{study}/scores.csv") == scores_in(f"results/{study}/scores.csv")


@pytest.mark.parametrize(("release", "study"), [each for each in STUDIES if each[0] != "format1"])
def test_a_stored_pack_merges(stored, study):
    stored.run("merge", f"{study}.pack", "out=new")
    stored.run("report", study, "out=new")
    assert scores_in(f"new/results/{study}/scores.csv") == scores_in(f"results/{study}/scores.csv")


@pytest.mark.parametrize("release", ["format3"])
def test_a_stored_comparison_is_reported_against_its_baseline(stored):
    before = differences_in("results/outside/effects.csv")
    Path("results/outside/effects.csv").unlink()
    stored.run("report", "outside")
    assert differences_in("results/outside/effects.csv") == before
    assert [key[:2] for key in before] == [("old", "new")]


@pytest.mark.parametrize("release", ["format3"])
def test_stored_searches_and_added_seeds_are_not_run_again(stored):
    before = differences_in("results/automatic/effects.csv")
    assert "0 are to run" in stored.run("run", "automatic.yaml").errors
    assert before and differences_in("results/automatic/effects.csv") == before
    assert ("first", 3, "heldout", "loss") in stored.scores("automatic")


@pytest.mark.parametrize("release", ["format3"])
@pytest.mark.lengthy
def test_a_stopped_run_goes_on_from_its_checkpoint(stored):
    stored.run("run", "stopped.yaml", "trainer.checkpoint_minutes=5")
    logs = (file.read_text() for file in Path().glob("runs/pretrain/*/log.txt"))
    assert any("Resuming at step" in log for log in logs)
    assert stored.scores("stopped")


@pytest.mark.parametrize("release", ["format1"])
def test_reading_scores_of_format_1_are_grouped_by_article(stored):
    folder = stored.stage("own, seed 0: answers")
    assert read_examples(folder).groups.max() + 1 == 4 < read_example_values(folder).groups.max()


@pytest.mark.parametrize("release", FORMATS)
def test_stored_models_load_with_their_weights(stored):
    own = UserClass.read(Path("own.py"), "Forward").load()
    folders = stored.done("pretrain")
    assert len(folders) >= 9
    for folder in folders:
        model = lm_ablate.load(folder, [own])
        weights = stored.weights_in(folder)
        assert all(weights[name].equal(each) for name, each in model.state_dict().items())
        assert model.embed(["The old cat sees the dog."]).isfinite().all()


@pytest.mark.parametrize("release", FORMATS)
def test_a_stored_tokenizer_and_token_store_open(stored):
    (folder,) = stored.done("store")
    store = TokenStore(folder)
    first = store.tokenizer.decode(store.tokens[: store.offsets[1] - 1].tolist())
    assert json.dumps({"text": first}) in Path("text.jsonl").read_text().lower().splitlines()


@pytest.mark.parametrize(("release", "study"), STUDIES)
@pytest.mark.lengthy
def test_a_stored_study_file_runs_and_loses_nothing(stored, study):
    stages = stored.done()
    if study == "searched":
        stored.run("tune", "searched.yaml")
    stored.run("run", f"{study}.yaml", "seeds=1")
    assert stages.items() <= stored.done().items()
    assert rows_of(f"results/{study}/scores.csv")
