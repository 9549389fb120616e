"""No result is served after what it came from has changed, or from damaged files."""

import os

import pytest

OBJECTIVE = """
    import sys
    from pathlib import Path

    from lm_ablate import MaskedLM

    HERE = Path(__file__).parent
    sys.path.insert(0, str(HERE.parent / "lib"))
    import shared_rate

    EARLY = float((HERE / "early.txt").read_text())

    class Own(MaskedLM):
        depends_on_files = ["declared.*"]

        def __init__(self, backbone):
            late = float((HERE / "late.txt").read_text())
            super().__init__(backbone, rate=shared_rate.RATE + EARLY + late)
    """
LOSS = ("run", 0, "cloze", "loss")


@pytest.mark.lengthy
def test_an_objective_runs_again_when_anything_that_it_loads_changes(here):
    files = {"lib/shared_rate.py": "RATE = 0.1", "own/early.txt": "0.1", "own/late.txt": "0.1"}
    for name, text in (files | {"own/own.py": OBJECTIVE, "own/declared.bin": "1"}).items():
        here.write(name, text)
    words = ["run", here.study(""), "objective=own/own.py:Own"]
    here.run(*words)
    losses = {here.scores()[LOSS]}
    assert "0 are to run" in here.run(*words).errors
    for name, text in files.items():
        here.write(name, text.replace("0.1", "0.21"))
        assert f"{name} has changed" in here.run("status").output
        here.run(*words)
        losses.add(here.scores()[LOSS])
        assert "has changed" not in here.report("table.md")
    here.run(*words, "out=afresh")
    assert len(losses) == 4
    assert here.scores()[LOSS] in (here.folder / "afresh/results/study/scores.csv").read_text()
    here.write("own/declared.bin", "2")
    assert "1 of them pre-training" in here.run(*words).errors


@pytest.mark.parametrize("has_checksums", [True, False])
def test_a_damaged_store_is_rebuilt_before_it_is_trained_on(here, has_checksums):
    study = here.study("evals: []")
    here.run("run", study)
    (store,) = here.done("store")
    tokens = store / "tokens.bin"
    whole, times = tokens.read_bytes(), tokens.stat()
    tokens.write_bytes(whole[:5000] + bytes(6) + whole[5006:])
    os.utime(tokens, ns=(times.st_atime_ns, times.st_mtime_ns))
    if not has_checksums:
        (store / "contents.json").unlink()
    assert "'token store' runs again" in here.run("run", study, "seeds=2").errors
    assert tokens.read_bytes() == whole and len(here.done("pretrain")) == 2
    assert "runs/replaced/store-" in here.run("clean").output


def test_a_damaged_result_is_named_and_made_again_and_the_rest_reported(here):
    study = here.study("seeds: 2")
    here.run("run", study)
    scores = here.scores()
    (here.stage("run, seed 1") / "weights.pt").unlink()  # To make room, which is no damage.
    for name in ("result.json", "done.json", "examples.parquet"):
        stage = here.stage("run, seed 0: cloze")
        (stage / name).write_text('{"format": 1, "sco')
        assert f"eval/{stage.name}, {name} is damaged" in " ".join(
            here.run("report").output.split()
        )
        assert here.scores() == {k: v for k, v in scores.items() if k[1:3] != (0, "cloze")}
        assert "1 failed" in here.run("status").output
        assert "1 are to run, 0 of them pre-training" in here.run("run", study).errors
        assert here.scores() == scores
        here.run("clean", "--yes")


def test_report_and_status_say_which_inputs_have_changed(here):
    here.write("text/a.jsonl", (here.folder / "text.jsonl").read_text())
    words = ["run", here.study("evals: [pets]"), "corpus.path=text"]
    here.run(*words)
    assert "changed" not in here.run("status").output
    here.write("text/b.txt", "More.")
    here.write("pets/dev.tsv", (here.folder / "pets/dev.tsv").read_text() + "a dog\t1\n")
    for command in ("status", "report"):
        said = " ".join(here.run(command).output.split())
        assert "pets/dev.tsv has changed, text/b.txt is new" in said


def test_clean_spares_the_real_runs_after_one_with_an_override(here):
    study = here.study("evals: []")
    here.run("run", study)
    real = here.done()
    here.run("run", study, "train.tokens=1280")
    assert "Deleted 0 stage(s)" in here.run("clean", "--yes").output
    here.run("run", study)
    here.run("clean", "--yes", "--only-last")
    assert here.done() == real


def test_an_empty_lock_has_no_owner(here):
    study = here.study("evals: []")
    here.run("run", study)
    stage = here.stage("run, seed 0: heldout")
    (stage / "done.json").unlink()
    (stage / "lock.1").write_text("")
    here.run("run", study)
    assert stage in here.done()
