"""A task's data set from the Hugging Face Hub, as Parquet files."""

from pathlib import Path
from typing import Any

from lm_ablate.errors import InputError, first_line, missing_extra
from lm_ablate.evals.data.task_files import named_splits, reported_splits
from lm_ablate.evals.options import LabelledData, TaskData
from lm_ablate.storage import atomic_file
from lm_ablate.text.reading.sources import Tell

EVERY_CONFIG = "*"  # BLiMP keeps each paradigm in a config of its own.


def write_dataset(name: str, data: TaskData, folder: Path, tell: Tell) -> None:
    """The Hub's cache keeps what has arrived, so a second try fetches only the rest."""
    remedy = f"Set evals.{name}.path to a copy of the data"
    if not data.dataset:
        raise InputError(f"The eval '{name}' has no data set to download. {remedy}.")
    try:
        import datasets
    except ImportError as error:
        raise missing_extra(f"{remedy}. Downloading {data.dataset}", "hf") from error
    datasets.disable_progress_bars()
    try:
        configs = [data.dataset_config]
        if data.dataset_config == EVERY_CONFIG:
            configs = datasets.get_dataset_config_names(data.dataset, revision=data.revision)
        loaded: list[Any] = []
        for config in configs:
            tell(len(loaded) / len(configs), 0)
            loaded.append(datasets.load_dataset(data.dataset, config, revision=data.revision))
    except Exception as error:  # The hub's client, its transport and `datasets` share no base.
        reason = first_line(error)[:200]
        raise InputError(f"{data.dataset} could not be downloaded ({reason}). {remedy}.") from error
    for number, splits in enumerate(loaded):
        for split in _wanted(name, data, [str(each) for each in splits]):
            with atomic_file(folder / f"{split}-{number:05}-of-{len(loaded):05}.parquet") as file:
                splits[split].to_parquet(file)


def _wanted(name: str, data: TaskData, splits: list[str]) -> list[str]:
    if not isinstance(data, LabelledData):
        return splits
    if not (reported := reported_splits(splits, data)):
        raise InputError(f"evals.{name}.test_split: {data.dataset} has only {', '.join(splits)}.")
    return named_splits(splits, data.train_split, data) + reported
