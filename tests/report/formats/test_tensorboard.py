from dataclasses import replace

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from lm_ablate.report.formats.tensorboard import write_hparams
from lm_ablate.storage import folder_name
from tests.report.studies import AWKWARD_NAMES, arm, awkward_study, measure, study


def read_run(folder):
    events = EventAccumulator(str(folder)).Reload()
    content = events.PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    row = {key: getattr(v, v.WhichOneof("kind")) for key, v in start.hparams.items()}
    scores = {tag: [e.value for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return row, scores


@pytest.fixture
def results(tmp_path):
    arms = [
        arm("a", seeds=1, settings={"width": 8, "rate": 0.5, "nsp": True}),
        arm("b", seeds=2, settings={"width": 8, "rate": 1, "nsp": False, "k": 6}),
    ]
    runs = [measure(tmp_path, "b", 1, [score], finetune_seed=n) for n, score in enumerate((60, 70))]
    return study(arms, runs)


def test_numbers_stay_numbers_and_each_run_has_its_final_scores(results, tmp_path):
    write_hparams(results, tmp_path / "board")
    assert read_run(tmp_path / "board/a/seed0") == (
        {"arm": "a", "seed": 0, "rate": 0.5, "nsp": "true"},
        {},
    )
    assert read_run(tmp_path / "board/b/seed1") == (
        {"arm": "b", "seed": 1, "rate": 1, "nsp": "false", "k": 6},
        {"score/task/accuracy": [65]},
    )


def test_settings_with_several_values_come_first_in_the_table(results, tmp_path):
    write_hparams(results, tmp_path / "board")
    content = (
        EventAccumulator(str(tmp_path / "board/a/seed0")).Reload().PluginTagToContent("hparams")
    )
    experiment = metadata.parse_experiment_plugin_data(content[metadata.EXPERIMENT_TAG])
    assert [info.name for info in experiment.hparam_infos if info.differs] == ["arm", "nsp", "rate"]


def test_writing_again_replaces_our_files_only(results, tmp_path):
    board, stage = tmp_path / "board", tmp_path / "trained"
    write_hparams(results, board)
    stage.mkdir()
    (stage / "events.out.tfevents.1.host").touch()
    (board / "b/seed1/pretrain").symlink_to(stage)

    later = replace(results, arms=results.arms[1:], measurements=results.measurements[:1])
    write_hparams(later, board)
    assert read_run(board / "b/seed1")[1] == {"score/task/accuracy": [60]}
    assert len(list((board / "b/seed1").glob("events*"))) == 1
    assert (board / "b/seed1/pretrain/events.out.tfevents.1.host").exists()
    assert not list((board / "a/seed0").iterdir())


def test_awkward_names_stay_in_the_folder(tmp_path):
    board = tmp_path / "x" / "y" / "board"
    write_hparams(awkward_study(tmp_path / "runs"), board)
    assert {path.parents[2] for path in tmp_path.rglob("events*")} == {board}
    for name in AWKWARD_NAMES:
        assert read_run(board / folder_name(name) / "seed0")[0]["arm"] == name
