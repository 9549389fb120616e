"""The `launcher` and its keys, which are the fields of its class."""

from dataclasses import is_dataclass
from typing import Any, get_type_hints

from hydra.utils import get_class

from lm_ablate.config.arm_settings import Resolver
from lm_ablate.config.values import key_types
from lm_ablate.config.written.groups import Groups
from lm_ablate.config.written.interpolation import resolved_alone
from lm_ablate.config.written.layers import COMMAND_LINE, Given, Layer
from lm_ablate.errors import InputError, suggestion
from lm_ablate.settings import section

SHIPPED = ("local", "slurm")
_TARGET, _KIND = "launcher._target_", "launcher.kind"


def shipped_launcher(name: str) -> type:
    return get_class(Groups().settings("launcher", name)[_TARGET])


def sections_of(launcher: type) -> dict[str, type]:
    nested: dict[str, Any] = {
        name: hint for name, hint in get_type_hints(launcher).items() if is_dataclass(hint)
    }
    return {"launcher": launcher} | {f"launcher.{name}": hint for name, hint in nested.items()}


def read_launcher(resolver: Resolver, base: Layer) -> tuple[Any, dict[str, Any]]:
    """The launcher, if its keys are sound, and their values."""
    choice = resolved_alone("launcher", base.get("launcher", Given("local", "the defaults")))
    is_file = ".py:" in str(choice.value)
    preset = {_TARGET: choice} if is_file else dict(resolver.groups.layer("launcher", choice))
    name, kind = _class_of(resolver, preset, choice)
    written = preset | {key: given for key, given in base.items() if key.startswith("launcher.")}
    settings: dict[str, Any] = {"launcher": name}
    for owner, schema in sections_of(kind).items():
        settings |= resolver.fill(owner, schema, [section(written, owner)])
    for key in (key for key in written if key not in settings):
        sections = (each for one in SHIPPED for each in sections_of(shipped_launcher(one)).items())
        known = {f"{owner}.{leaf}" for owner, schema in sections for leaf in key_types(schema)}
        if key not in known:
            hint = suggestion(key, known | settings.keys())
            resolver.problems.append(f"{written[key].place}: unknown key '{key}'.{hint}")
        # A file may hold both launchers' keys, so that changing `launcher` is all it takes.
        elif written[key].place == COMMAND_LINE:
            resolver.problems.append(f"{COMMAND_LINE}: {key} has no effect with launcher={name}.")
    if resolver.problems:
        return None, settings
    nested = {
        owner.removeprefix("launcher."): schema(**section(settings, owner))
        for owner, schema in sections_of(kind).items()
        if owner != "launcher"
    }
    return kind(**section(settings, "launcher"), **nested), settings


def _class_of(resolver: Resolver, preset: Layer, choice: Given) -> tuple[str, type]:
    """Takes `_target_` out of the preset, or the `kind` that stands for a shipped one's."""
    target, name = preset.pop(_TARGET, None), preset.pop(_KIND, choice).value
    if target and ".py:" in target.value:
        folder = None if target is choice else resolver.groups.user_folder
        kind = resolver.user_class(target, folder).load()
    elif name in SHIPPED:
        kind = shipped_launcher(name)
    else:
        try:
            kind = get_class(target.value if target else "")
        except (ImportError, ValueError) as error:
            raise InputError(f"launcher/{name}.yaml needs a `_target_` that exists.") from error
    if not hasattr(kind, "spans_nodes"):
        raise InputError(f"{choice.place}: {kind.__name__} must be a lm_ablate.Launcher.")
    return name, kind
