"""TensorBoard's HParams table: a row for each arm and seed, with settings and final scores."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import metadata, plugin_data_pb2
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.summary.writer.record_writer import RecordWriter

from lm_ablate.report import wording
from lm_ablate.results import ArmInfo, StudyResults
from lm_ablate.storage import atomic_file, folder_name

_EVENTS = "events.out.tfevents.{}.hparams"
_OPENING_COLUMNS = 5  # How many settings TensorBoard shows until the user ticks others.


def write_hparams(results: StudyResults, folder: Path) -> None:
    """Write one events file in each `folder/ARM/seedN`, in place of any that this wrote before."""
    earlier = list(folder.glob(f"*/seed*/{_EVENTS.format('*')}"))
    settings = _differing_settings(results.arms)
    scores = _final_scores(results)
    rows = {
        (arm.name, seed): {"arm": arm.name, "seed": str(seed)} | settings[arm.name]
        for arm in results.arms
        for seed in arm.seeds
    }
    shown = [f"score/{info.name}/{metric}" for info in results.evals for metric in info.metrics]
    tags = dict.fromkeys(shown + sorted({tag for found in scores.values() for tag in found}))
    # TensorBoard takes the table's columns from any one run, so every run declares them all.
    columns = hparams.hparams_config_pb(
        [
            _column(key, [row[key] for row in rows.values()])
            for key in next(iter(rows.values()), ())
        ],
        [hparams.Metric(tag, display_name=tag.removeprefix("score/")) for tag in tags],
    )
    _show_first(columns, ["arm", *_chosen_keys(settings)][:_OPENING_COLUMNS])
    # A TensorBoard that is running notices a file with a later name, but not a replaced one.
    name = _EVENTS.format(time.time_ns())
    for (arm, seed), row in rows.items():
        run = f"{folder_name(arm)}/seed{seed}"
        values = [Summary.Value(tag=tag, simple_value=v) for tag, v in scores[arm, seed].items()]
        summaries = [columns, hparams.hparams_pb(row, trial_id=run), Summary(value=values)]
        _write_events(folder / run / name, summaries)
    for path in earlier:
        if path.name != name:
            path.unlink(missing_ok=True)


def _differing_settings(arms: Sequence[ArmInfo]) -> dict[str, dict[str, Any]]:
    """arm -> key -> value. A column has one type, so it is text unless all are numbers."""
    table: dict[str, dict[str, Any]] = {arm.name: {} for arm in arms}
    keys = {key for arm in arms for key in arm.settings}
    for key in sorted(keys, key=lambda key: ("." in key, key)):
        values = [arm.settings.get(key, wording.UNSET) for arm in arms]
        if any(value != values[0] for value in values):
            numeric = all(type(value) in (int, float) for value in values)
            for arm, value in zip(arms, values, strict=True):
                table[arm.name][key] = value if numeric else wording.setting(value)
    return table


def _chosen_keys(settings: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """The keys with several values, as against those that merely do not apply to some arms."""
    keys = next(iter(settings.values()), ())
    return [k for k in keys if len({row[k] for row in settings.values()} - {wording.UNSET}) > 1]


def _show_first(columns: Summary, keys: Sequence[str]) -> None:
    """TensorBoard orders columns by name, but puts those marked `differs` first."""
    (value,) = columns.value
    experiment = metadata.parse_experiment_plugin_data(value.metadata.plugin_data.content)
    for column in experiment.hparam_infos:
        column.differs = column.name in keys
    content = plugin_data_pb2.HParamsPluginData(experiment=experiment)
    value.metadata.CopyFrom(metadata.create_summary_metadata(content))


def _final_scores(results: StudyResults) -> Mapping[tuple[str, int], dict[str, float]]:
    """(arm, seed) -> tag -> mean over fine-tuning seeds."""
    found = defaultdict(list)
    for run in results.measurements:
        for metric, value in run.scores.items():
            if value is not None:
                found[run.arm, run.seed, f"score/{run.eval}/{metric}"].append(value)
    scores: dict[tuple[str, int], dict[str, float]] = defaultdict(dict)
    for (arm, seed, tag), values in found.items():
        scores[arm, seed][tag] = fmean(values)
    return scores


def _column(key: str, values: Sequence[Any]) -> hparams.HParam:
    # TensorBoard knows a column's type only from its domain.
    if isinstance(values[0], str):
        return hparams.HParam(key, hparams.Discrete(set(values)))
    return hparams.HParam(key, hparams.Discrete({float(value) for value in values}))


def _write_events(path: Path, summaries: Sequence[Summary]) -> None:
    now = time.time()
    events = [Event(wall_time=now, file_version="brain.Event:2")]
    events += [Event(wall_time=now, step=0, summary=summary) for summary in summaries]
    with atomic_file(path, durable=False) as file:
        writer = RecordWriter(file)
        for event in events:
            writer.write(event.SerializeToString())
