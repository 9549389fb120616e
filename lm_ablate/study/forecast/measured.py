"""What `doctor` measured of a model's steps, kept for the dry run."""

from pathlib import Path
from typing import NamedTuple

from lm_ablate.config.study import Arm, Study
from lm_ablate.plan.graph import model_settings
from lm_ablate.storage import digest, read_record, write_record

FORMAT = 1
_TRAINER_KEYS = (
    "precision",
    "accelerator",
    "devices",
    "nodes",
    "threads",
    "micro_batch",
    "kernels",
)
_KEYS = ("train.batch", "train.optimizer", "tokenizer.vocab_size", "tokenizer.path")
_KEYS_OF_THE_PLACE = ("partition", "constraint", "gpu_type")


class Measured(NamedTuple):
    """Of one process."""

    seconds_per_token: float
    peak_bytes: int
    device: str


def measurement_file(study: Study, arm: Arm) -> Path:
    """Arms share one if their steps cost the same in the same place."""
    keys = [*_KEYS, "trainer.recompute", *(f"trainer.{key}" for key in _TRAINER_KEYS)]
    places = [
        "launcher",
        "launcher.partition",
        *(f"launcher.pretrain.{k}" for k in _KEYS_OF_THE_PLACE),
    ]
    settings = [*map(arm.settings.get, keys), *map(study.launcher_settings.get, places)]
    return study.runs / "doctor" / f"{digest([model_settings(arm), settings])}.json"


def save_measured(file: Path, measured: Measured) -> None:
    write_record(file, measured._asdict(), FORMAT)


def read_measured(file: Path) -> Measured | None:
    return Measured(**read_record(file, FORMAT)) if file.exists() else None
