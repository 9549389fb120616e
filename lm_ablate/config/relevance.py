"""Which settings matter. One with no effect is an error, and only deciding ones reach keys."""

import json
import re
from contextlib import suppress
from typing import Any

from lm_ablate.config.study import Arm
from lm_ablate.errors import InputError
from lm_ablate.models.keys import SHARED_SWITCHES
from lm_ablate.optimizers.optimization import OPTIMIZERS, arguments_of, optimizer_class

# What still shapes a model that is never pre-trained here.
_UNTRAINED = {"train.tokens", "data.length", "data.cls", "data.segments", "data.direction"}
_CONTROL = {"data.length", "data.cls"}
_TRAINING = (
    "train.",
    "data.",
    "objective.",
    "targets.",
    "backbone.dropout",
    "backbone.carry",
    "corpus.tokens",
    "corpus.weights",
    "trainer.callbacks",
    "eval_at",
    "expect_leak",
)
_HUB_KEYS = ("corpus.dataset", "corpus.dataset_config", "corpus.split", "corpus.revision")
# For a key, those that must have that value, or with True any but 0.
_DEPENDS_ON: dict[str, dict[str, Any]] = {
    "train.cooldown": {"train.schedule": "wsd"},
    "backbone.rope_base": {"backbone.positions": "rope"},
    "backbone.local_rope_base": {"backbone.positions": "rope", "backbone.window": True},
    "backbone.global_every": {"backbone.window": True},
}
_OPTIMIZERS_ARGUMENTS = {
    "train.beta1": "betas",
    "train.beta2": "betas",
    "train.epsilon": "eps",
    "train.weight_decay": "weight_decay",
}
_WATCHING = re.compile(
    r"lightning\.[\w.]*(Monitor|ModelSummary|ProgressBar|ModelCheckpoint)", re.ASCII
)
# Of an eval's options.
_PRESENTATION = ("title", "metrics", "micro_batch", "seeds", "skip", "get_from", "pretrain_seeds")


def reads_corpus(arm: Arm) -> bool:
    on_the_corpus = (
        arm.kind_of(name).reads != "files" and not arm.settings.get(f"evals.{name}.path")
        for name in arm.evals
    )
    return not arm.settings["pretrained"] or arm.trains or any(on_the_corpus)


def acting_callbacks(arm: Arm) -> list[str]:
    """A callback may change a run, so all count but those known only to watch."""
    entries = arm.settings["trainer.callbacks"]
    return [each for each in entries if not _WATCHING.fullmatch(json.loads(each)["_target_"])]


def reason_for_no_effect(key: str, arm: Arm, switches: tuple[str, ...]) -> str | None:
    settings = arm.settings
    if key in SHARED_SWITCHES and key not in switches:
        return f"objective={settings['objective']} has no such switch"
    if key in ("targets.phrases", "targets.find_phrases") and (
        settings["targets.unit"] != "phrase" or "targets.unit" not in switches
    ):
        return "targets.unit is not phrase"
    if arm.is_control and key.startswith((*_TRAINING, "backbone.mem_len")) and key not in _CONTROL:
        return "objective=none does not pre-train"
    if key == "pretrained_classes":  # Their code reaches the keys, and not where it lies.
        return None if settings["pretrained"] else "there is no `pretrained`"
    if settings["pretrained"] and key.startswith(("tokenizer.", "head.")):
        return "the pretrained model fixes it"
    if not arm.is_control and not arm.trains and key.startswith(_TRAINING):
        shapes_model = key == "train.tokens" if settings["pretrained"] else key in _UNTRAINED
        return None if shapes_model else "train.tokens is 0"
    if key.startswith("tokenizer.") and key != "tokenizer.path" and settings["tokenizer.path"]:
        return "tokenizer.path gives a finished tokenizer"
    if key.startswith("corpus.") and not reads_corpus(arm):
        return "nothing here reads a corpus"
    if key in (*_HUB_KEYS, "corpus.builtin") and settings["corpus.path"]:
        return "corpus.path gives the text"
    return _switched_off(key, arm)


def _switched_off(key: str, arm: Arm) -> str | None:
    for other, wanted in _DEPENDS_ON.get(key, {}).items():
        value = arm.settings.get(other, wanted)
        if value != wanted if isinstance(wanted, str) else not value:
            return f"{other} is {value}"
    name = arm.settings["train.optimizer"]
    if key in _OPTIMIZERS_ARGUMENTS and name not in OPTIMIZERS:
        with suppress(InputError):  # One that does not exist has been reported.
            kind = arm.plugins[name].load() if name in arm.plugins else optimizer_class(name)
            if _OPTIMIZERS_ARGUMENTS[key] not in arguments_of(kind):
                return f"{kind.__name__} takes no `{_OPTIMIZERS_ARGUMENTS[key]}`"
    return None


def decides_result(key: str) -> bool:
    if key.startswith("evals."):
        return key.rpartition(".")[2] not in _PRESENTATION
    is_aside = key.startswith(("trainer.", "expect_leak", "pretrained_classes"))
    return key in ("trainer.precision", "trainer.callbacks") or not is_aside


def deciding_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if decides_result(key)}
