"""The classes that a study or a saved model may name, by role. Importing this needs no torch.

Stage keys and saved models hold these names, so that modules can move, and so that a file can
never choose what is imported.
"""

from collections.abc import Sequence
from typing import Any

from hydra.utils import get_class

from lm_ablate.errors import InputError
from lm_ablate.models import keys

FROM_CHECKPOINT = "pretrained"  # In place of a class: whatever the `pretrained` model has.
CONTROL, MIXTURE = "NoPretraining", "Mixture"
CLASS_KEYS: dict[str, dict[str, type]] = {
    "objective": {
        "MaskedLM": keys.MaskedKeys,
        "AutoregressiveLM": keys.PickerlessKeys,
        "PrefixLM": keys.PickerlessKeys,
        "DiffusionLM": keys.PickerlessKeys,
        "SelfHiddenLM": keys.PickerlessKeys,
        "QueryMaskedLM": keys.QueryMaskedKeys,
        "Electra": keys.ElectraKeys,
        MIXTURE: keys.MixtureKeys,
        "PermutationLM": keys.PermutationKeys,
        "GPTBERT": keys.GPTBERTKeys,
        "MPNet": keys.QueryMaskedKeys,
        "ELMo": keys.PickerlessKeys,
        "SkipGram": keys.SkipGramKeys,
        "GloVe": keys.GloVeKeys,
        CONTROL: keys.NoKeys,
        FROM_CHECKPOINT: keys.NoKeys,
    },
    "backbone": {
        "VanillaTransformer": keys.VanillaKeys,
        "TransformerXL": keys.XLKeys,
        "RecurrentNetwork": keys.RecurrentKeys,
        "StaticVectors": keys.StaticKeys,
        FROM_CHECKPOINT: keys.PretrainedBackboneKeys,
    },
}
CLASS_MARK = "<class>"  # The key under which a saved setting names a class.
OPTIMIZER = "Optimization"
_EXPORTED = {*CLASS_KEYS["objective"], *CLASS_KEYS["backbone"], OPTIMIZER} - {FROM_CHECKPOINT}
_TASK_HEADS = ("ClassificationHead", "BertSpanHead", "XLNetSpanHead")
_TARGETS = {name: f"lm_ablate.{name}" for name in _EXPORTED}
_TARGETS |= {name: f"lm_ablate.evals.finetune.heads.{name}" for name in _TASK_HEADS}


def class_named(name: str, classes: Sequence[type] = ()) -> Any:
    """The user's own `classes` come first."""
    if own := [each for each in classes if each.__name__ == name]:
        return own[0]
    if name not in _TARGETS:
        raise InputError(
            f"'{name}' is not one of lm_ablate's classes. Pass classes=[{name}], or --classes "
            f"FILE.py:{name}."
        )
    return get_class(_TARGETS[name])


def foreign_classes(record: Any) -> set[str]:
    """The user's classes that a saved model's record names, a mixture's parts included."""
    if not isinstance(record, dict | list):
        return set()
    named = (
        {record.get(key) for key in ("class", CLASS_MARK)} if isinstance(record, dict) else set()
    )
    inner = map(foreign_classes, record.values() if isinstance(record, dict) else record)
    return {name for name in named if isinstance(name, str)}.union(*inner) - _TARGETS.keys()
