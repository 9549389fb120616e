"""Settings as they were written, each with its place, and how one layer goes over another."""

import json
import re
from typing import Any, NamedTuple

COMMAND_LINE = "the command line"
PLUGIN_LISTS = ("trainer.callbacks", "trainer.loggers")
_OPTIMIZER = "train.optimizer"
_ARGUMENTS = re.compile(r"(.*\.torchmetrics|train\.optimizer)\.(.+)")


class Given(NamedTuple):
    """A value as it was written: text, a list of texts, or None. YAML never guesses its type."""

    value: Any
    place: str  # For messages: "study.yaml, line 7" or "the command line".
    unsets: bool = False  # Hydra's `~key`.


Layer = dict[str, Given]  # By dotted key.


def entry(key: str, given: Given) -> Layer:
    """Hydra asks for a `+` before a new key, which changes nothing here."""
    if key.startswith("~") or ".~" in key:
        return {key.replace("~", ""): Given(None, given.place, unsets=True)}
    return {_OPTIMIZER if key.endswith(f"{_OPTIMIZER}._target_") else key.lstrip("+"): given}


def merged(lower: Layer, upper: Layer) -> Layer:
    """`~key` takes out what the layer below sets. If that is nothing, it goes on downwards."""
    kept, above = dict(lower), dict(upper)
    if _OPTIMIZER in upper and upper[_OPTIMIZER].value != lower.get(_OPTIMIZER, [None])[0]:
        kept = {k: given for k, given in kept.items() if not k.startswith(f"{_OPTIMIZER}.")}
    for key in (key for key, given in upper.items() if given.unsets):
        below = [k for k, g in kept.items() if f"{k}.".startswith(f"{key}.") and not g.unsets]
        listed = kept.get("evals", Given([], ""))
        names = [listed.value] if isinstance(listed.value, str) else listed.value or []
        if is_listed := key in (f"evals.{name}" for name in names):
            kept["evals"] = listed._replace(value=[n for n in names if f"evals.{n}" != key])
        if below or is_listed:
            kept = {k: given for k, given in kept.items() if k not in below}
            del above[key]
    return kept | above


def under_optimizer(preset: Layer, written: Layer) -> tuple[Layer, Layer]:
    """Of folded layers. A preset's arguments are for its own optimiser, and yield one by one."""
    preset, key = dict(preset), f"{_OPTIMIZER}_arguments"
    below, chosen = preset.pop(key, None), written.get(_OPTIMIZER, preset.get(_OPTIMIZER))
    if below is None or (chosen and chosen.value != preset.get(_OPTIMIZER, chosen).value):
        return preset, written
    if key not in written or written[key].unsets:
        return preset | {key: below}, written
    lines = {line.partition("=")[0]: line for line in [*below.value, *written[key].value]}
    return preset, written | {key: written[key]._replace(value=sorted(lines.values()))}


def is_path_key(key: str) -> bool:
    return key in ("out", "pretrained", "targets.phrases") or key.endswith(".path")


def folded(layer: Layer) -> Layer:
    """Any class's arguments, as below a `torchmetrics`, become one list of texts."""
    kept: Layer = {}
    for key, given in layer.items():
        if key == f"{_OPTIMIZER}._target_":
            key = _OPTIMIZER
        elif parts := _ARGUMENTS.fullmatch(key):
            key = parts[1] + "_arguments" * (parts[1] == _OPTIMIZER)
            line = f"{parts[2]}={'null' if given.value is None else given.value}".replace("'", "")
            given = given._replace(value=sorted([*kept.get(key, Given([], "")).value, line]))
        elif key in PLUGIN_LISTS and isinstance(given.value, list):
            texts = [json.dumps(each) if isinstance(each, dict) else each for each in given.value]
            given = given._replace(value=texts)
        kept[key] = given
    return kept
