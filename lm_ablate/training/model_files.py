"""A model as a folder: its settings, weights and tokenizer."""

from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from lm_ablate.errors import InputError
from lm_ablate.objectives.base import Objective
from lm_ablate.rebuildable import Rebuildable
from lm_ablate.storage import atomic_file, read_record, write_record
from lm_ablate.text.layout import Layout
from lm_ablate.text.tokenizer import load_tokenizer

FORMAT = 1
RECORD_FILE = "model.json"
WEIGHTS_FILE = "weights.pt"
_CLASS = "<class>"

# Saved models name their classes by these keys, so that modules can move, and so that a file
# can never choose what is imported.
CLASSES = {
    "AutoregressiveLM": "objectives.autoregressive",
    "DiffusionLM": "objectives.diffusion",
    "Electra": "objectives.electra",
    "ELMo": "objectives.elmo",
    "GloVe": "objectives.glove",
    "SkipGram": "objectives.skipgram",
    "RecurrentNetwork": "backbones.recurrent",
    "StaticVectors": "backbones.static",
    "Mixture": "objectives.mixture",
    "PrefixLM": "objectives.prefix",
    "QueryMaskedLM": "objectives.query_masked",
    "SelfHiddenLM": "objectives.self_hidden",
    "MaskedLM": "objectives.masked",
    "NoPretraining": "objectives.control",
    "PermutationLM": "objectives.permutation",
    "TransformerXL": "backbones.xl",
    "VanillaTransformer": "backbones.vanilla",
    "ClassificationHead": "evals.heads",
    "BertSpanHead": "evals.heads",
    "XLNetSpanHead": "evals.heads",
}


def class_named(name: str, classes: Sequence[type] = ()) -> Any:
    if own := [each for each in classes if each.__name__ == name]:
        return own[0]
    if name not in CLASSES:
        raise InputError(
            f"'{name}' is not one of lm_ablate's classes. Pass classes=[{name}], or --classes "
            f"FILE.py:{name}."
        )
    return getattr(import_module(f"lm_ablate.{CLASSES[name]}"), name)


def save(model: Objective, folder: Path) -> None:
    parts: dict[str, Any] = {
        "objective": model,
        "backbone": model.backbone,
        "task_head": model.task_head,
    }
    record: dict[str, Any] = {
        role: {"class": type(part).__name__, "settings": _stored(part.settings)}
        for role, part in parts.items()
        if isinstance(part, Rebuildable)
    }
    with atomic_file(folder / WEIGHTS_FILE) as file:
        torch.save({name: tensor.cpu() for name, tensor in model.state_dict().items()}, file)
    model.tokenizer.save(folder)
    write_record(folder / RECORD_FILE, record | {"layout": asdict(model.layout)}, FORMAT)


def load(path: str | Path, classes: Sequence[type] = ()) -> Objective:
    """The model in a pre-training run's folder, with its `tokenizer`, in evaluation mode.

    No code is ever loaded from the folder, so pass any `classes` of your own that it was made of.
    """
    folder = Path(path)
    if not (folder / RECORD_FILE).is_file():
        raise InputError(f"{folder} holds no finished model: there is no {RECORD_FILE} in it.")
    record = read_record(folder / RECORD_FILE, FORMAT)

    def build(role: str, *arguments: Any) -> Any:
        settings = _restored(record[role]["settings"], classes)
        return class_named(record[role]["class"], classes)(*arguments, **settings)

    with torch.random.fork_rng(devices=[]):  # Loading leaves the caller's random numbers alone.
        model: Objective = build("objective", build("backbone"))
        model.task_head = build("task_head") if "task_head" in record else None
    try:
        model.load_state_dict(torch.load(folder / WEIGHTS_FILE, weights_only=True))
    except Exception as error:  # Damage can surface as nearly any type.
        raise InputError(
            f"{folder / WEIGHTS_FILE} is damaged, is another model's, or holds more than tensors."
        ) from error
    model.attach(load_tokenizer(folder), Layout(**record["layout"]))
    return model.eval()


def _stored(value: Any) -> Any:
    """A mixture's settings hold classes."""
    if isinstance(value, dict):
        return {key: _stored(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_stored(each) for each in value]
    return {_CLASS: value.__name__} if isinstance(value, type) else value


def _restored(value: Any, classes: Sequence[type]) -> Any:
    if isinstance(value, dict) and _CLASS in value:
        return class_named(value[_CLASS], classes)
    if isinstance(value, dict):
        return {key: _restored(each, classes) for key, each in value.items()}
    return [_restored(each, classes) for each in value] if isinstance(value, list) else value
