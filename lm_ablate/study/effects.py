"""When a setting does nothing. Writing such a setting is an error, and it stays out of keys."""

from lm_ablate.study.model import Arm
from lm_ablate.study.schema import SHARED_SWITCHES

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
    "eval_at",
    "expect_leak",
)
_HUB_KEYS = ("corpus.dataset", "corpus.dataset_config", "corpus.split", "corpus.revision")


def reads_corpus(arm: Arm) -> bool:
    on_the_corpus = (
        arm.kind_of(name).reads != "files" and not arm.settings.get(f"evals.{name}.path")
        for name in arm.evals
    )
    return not arm.settings["pretrained"] or arm.trains or any(on_the_corpus)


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
    return None
