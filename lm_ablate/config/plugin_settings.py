"""An arm's further classes: its optimiser, callbacks and loggers, and a pretrained model's."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from lm_ablate.config.study import Arm
from lm_ablate.config.written.layers import PLUGIN_LISTS, Given, Layer
from lm_ablate.errors import InputError
from lm_ablate.models.origins import classes_of
from lm_ablate.models.user_code import UserClass
from lm_ablate.optimizers.optimization import OPTIMIZERS, optimizer_class

if TYPE_CHECKING:
    from lm_ablate.config.arm_settings import Resolver

_REMEDY = "Name it, as in pretrained_classes={}."


def add_plugins(resolver: "Resolver", arm: Arm, layer: Layer) -> None:
    """A class in the user's files is replaced by its label, so that its code reaches the keys."""
    settings = arm.settings

    def labelled(target: str, key: str) -> str:
        if user := resolver.own_class(layer[key]._replace(value=target)):
            arm.plugins[user.label] = user
        return user.label if user else target

    if (name := settings["train.optimizer"]) not in OPTIMIZERS:
        settings["train.optimizer"] = name = labelled(name, "train.optimizer")
        if name not in arm.plugins:
            optimizer_class(name)
    if isinstance(own := arm.classes["objective"], UserClass) and own.has_its_own_optimizer:
        arm.notes.append(
            "Has its own configure_optimizers, so the optimiser and schedule in train.* hold only "
            "as far as that uses them."
        )
    for key in PLUGIN_LISTS:
        entries = [json.loads(t) if t.startswith("{") else {"_target_": t} for t in settings[key]]
        for entry in entries:
            if not isinstance(entry.get("_target_"), str):
                raise InputError(f"{layer[key].place}: each entry of {key} needs a `_target_`.")
            entry["_target_"] = labelled(entry["_target_"], key)
        settings[key] = [json.dumps(entry, ensure_ascii=False, sort_keys=True) for entry in entries]


def add_inherited(resolver: "Resolver", arm: Arm, layer: Layer) -> None:
    if not arm.settings["pretrained"]:
        return
    given = [
        layer["pretrained_classes"]._replace(value=v) for v in arm.settings["pretrained_classes"]
    ]
    given += [each for each in [layer.get("backbone", Given("", ""))] if ".py:" in each.value]
    named = [each for each in arm.classes.values() if isinstance(each, UserClass)]
    named += [resolver.user_class(each, None) for each in given]
    folders = [each for each in (resolver.folder, Path(), resolver.groups.user_folder) if each]
    arm.inherited = classes_of(Path(arm.settings["pretrained"]), named, folders, _REMEDY)
