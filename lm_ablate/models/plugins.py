"""The optimiser, callbacks and loggers that a study names, built."""

import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_class, instantiate
from lightning import Callback
from lightning.pytorch.loggers import Logger
from omegaconf import OmegaConf

from lm_ablate.errors import InputError
from lm_ablate.models.registry import OPTIMIZER, class_named
from lm_ablate.models.user_code import UserClass
from lm_ablate.optimizers.optimization import Optimization, arguments_of
from lm_ablate.settings import section
from lm_ablate.storage import folder_name

Classes = Mapping[str, UserClass]  # A plugin of the user's stands under its `label`.
_BASES = {"callbacks": Callback, "loggers": Logger}
_NO_SETTINGS = ("tokens", "batch", "echo", "optimizer_arguments")


def build_optimization(settings: Mapping[str, Any], classes: Classes, steps: int) -> Optimization:
    train = section(settings, "train")
    own = {key: value for key, value in train.items() if key not in _NO_SETTINGS}
    if own.get("optimizer") in classes:
        own["optimizer"] = classes[own["optimizer"]].load()
    arguments = OmegaConf.to_container(OmegaConf.from_dotlist(train.get("optimizer_arguments", [])))
    return class_named(OPTIMIZER)(**own, arguments=arguments, steps=steps)


def build_callbacks(entries: Sequence[str], classes: Classes) -> list[Callback]:
    return [_built("callbacks", *_parts("callbacks", entry, classes)) for entry in entries]


def build_loggers(
    entries: Sequence[str], classes: Classes, folder: Path, study: str, run: str, step: int
) -> list[Logger]:
    """Each run gets a name of its own, and so does each resume, or it would replace the log."""
    name = f"{run} {folder.name[:6]}" + f" from step {step}" * bool(step)
    loggers = []
    for kind, given in (_parts("loggers", entry, classes) for entry in entries):
        ours = {"run_name": name, "version": folder_name(name), "experiment_name": study}
        ours |= {"name": name if "project" in arguments_of(kind) else folder_name(study)}
        ours = {key: value for key, value in ours.items() if key in arguments_of(kind)}
        place = inspect.signature(kind).parameters.get("save_dir")
        ours |= {"save_dir": str(folder)} if place and place.default is place.empty else {}
        loggers.append(_built("loggers", kind, ours | given))
    return loggers


def check_plugins(settings: Mapping[str, Any], classes: Classes) -> None:
    """Loggers are not built, since that may write a file or open a connection."""
    build_callbacks(settings.get("trainer.callbacks", ()), classes)
    for kind, given in (_parts("loggers", each, classes) for each in settings["trainer.loggers"]):
        try:
            inspect.signature(kind).bind_partial(**given)
        except TypeError as error:
            raise InputError(f"trainer.loggers: {kind.__name__} {error}.") from error
    if settings.get("train.optimizer", "adamw") != "adamw" or settings.get(
        "train.optimizer_arguments"
    ):
        _try_optimizer(build_optimization(settings, classes, steps=1))


def _try_optimizer(optimization: Optimization) -> None:
    weights = [torch.ones(2, 2, requires_grad=True), torch.ones(2, requires_grad=True)]
    torch.stack([each.sum() for each in weights]).sum().backward()
    try:
        optimization.build([{"params": weights}], may_fuse=False).step(lambda: torch.ones(()))
    except (RuntimeError, TypeError, AttributeError) as error:
        raise InputError(f"train.optimizer cannot take a step: {error}") from error


def _parts(role: str, entry: str, classes: Classes) -> tuple[type, dict[str, Any]]:
    given = json.loads(entry)
    target = given.pop("_target_")
    try:
        kind = classes[target].load() if target in classes else get_class(target)
    except (ImportError, ValueError) as error:
        raise InputError(f"trainer.{role}: there is no class '{target}'.") from error
    if not issubclass(kind, base := _BASES[role]):
        raise InputError(f"trainer.{role}: {kind.__name__} is no {base.__name__} of lightning's.")
    return kind, given


def _built(role: str, kind: type, arguments: dict[str, Any]) -> Any:
    try:
        return instantiate({"_target_": kind, **arguments}, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"trainer.{role}: {kind.__name__}: {error.__cause__ or error}") from error
