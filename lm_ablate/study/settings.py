"""One arm's settings: class defaults, then its groups, then what the user wrote."""

import glob
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_ablate.errors import InputError, suggestion
from lm_ablate.evals.options import (
    AT_RANDOM,
    BY_IMPORTANCE,
    CUSTOM,
    CUSTOM_KEYS,
    HEADS,
    KINDS,
    NEED_HIDE,
    Recipe,
)
from lm_ablate.study.effects import reason_for_no_effect
from lm_ablate.study.groups import ARM_GROUPS, Groups
from lm_ablate.study.model import Arm, schema_of, section
from lm_ablate.study.overrides import PLACE, is_path_key
from lm_ablate.study.schema import CLASS_KEYS, FROM_CHECKPOINT, MIXTURE, SECTIONS
from lm_ablate.study.study_file import Layer
from lm_ablate.study.user_code import UserClass
from lm_ablate.study.values import Given, convert, defaults, key_types

_DEFAULT_CHOICES = {"objective": "mlm", "backbone": "vanilla", "corpus": "files", "scale": "tiny"}


@dataclass
class Resolved:
    arm: Arm
    unused: dict[str, str]  # Written keys that do nothing here, each with the reason.
    problems: list[str]


@dataclass
class Resolver:
    groups: Groups
    evals: list[str]
    folder: Path | None  # Of the study file.
    problems: list[str] = field(default_factory=list)

    def resolve(self, name: str, written: Layer) -> Resolved:
        self.problems = []
        choices, preset, classes = self._choose(written)
        schemas = SECTIONS | {role: schema_of(role, choice) for role, choice in classes.items()}
        settings: dict[str, Any] = dict(choices)
        for owner, schema in schemas.items():
            settings |= self.fill(owner, schema, [section(preset, owner), section(written, owner)])
        arm = Arm(name, settings, classes)
        if classes["backbone"] != FROM_CHECKPOINT:
            settings["data.segments"] = _or(settings["data.segments"], 1)
            settings["data.cls"] = _or(settings["data.cls"], "last")
        objectives = [schemas[role] for role in classes if role.startswith("objective")]
        used = self._add_evals(arm, written, preset, objectives[-1])

        switches = tuple(key for each in objectives for key in getattr(each, "switches", ()))
        reasons = {key: reason_for_no_effect(key, arm, switches) for key in settings}
        arm.settings = {key: value for key, value in settings.items() if not reasons[key]}
        unused = {}
        for key, given in written.items():
            if key not in arm.settings and key not in used:
                if reason := reasons.get(key) or self._foreign_reason(key, arm):
                    unused[key] = reason
                else:
                    hint = suggestion(
                        key, [*settings, *(f"finetune.{k}" for k in key_types(Recipe))]
                    )
                    self.problems.append(f"{given.place}: unknown key '{key}'.{hint}")
        return Resolved(arm, unused, self.problems)

    def fill(self, owner: str, schema: type, layers: Any) -> dict[str, Any]:
        """A section's typed values. Keys that the schema lacks are left for others to judge."""
        prefix = f"{owner}." if owner else ""
        values = dict(defaults(schema))
        written = {key: given for layer in layers for key, given in layer.items() if key in values}
        for key, given in written.items():
            try:
                values[key] = convert(schema, key, given.value)
                if is_path_key(prefix + key) and key != "out":
                    values[key] = self._locate(values[key], given)
            except InputError as error:
                self.problems.append(f"{given.place}: {prefix}{key} {error}.")
        try:
            schema(**values)
        except InputError as error:
            self.problems.append(f"{prefix if owner.startswith('evals.') else ''}{error}")
        return {prefix + key: value for key, value in values.items()}

    def preset(self, group: str, given: Given) -> Layer:
        if not isinstance(given.value, str):
            raise InputError(f"{given.place}: {group} needs one name.")
        try:
            settings = self.groups.settings(group, given.value)
        except InputError as error:
            raise InputError(f"{given.place}: {error}") from error
        return {key: Given(value, f"{group}/{given.value}.yaml") for key, value in settings.items()}

    def _choose(self, written: Layer) -> tuple[dict[str, str], Layer, dict[str, str | UserClass]]:
        is_pretrained = "pretrained" in written and written["pretrained"].value is not None
        choices: dict[str, str] = {}
        preset: Layer = {}
        classes: dict[str, str | UserClass] = {}
        for group in ARM_GROUPS:
            # An objective's file may name the backbone that it needs.
            default = preset.pop(group, Given(_DEFAULT_CHOICES[group], "the defaults"))
            given = written.get(group, default)
            if group == "corpus" and self._is_replaced_by_files(given, written):
                given = Given("files", given.place)
            choices[group] = given.value
            if is_pretrained and (
                group == "backbone" or (group, group in written) == ("objective", False)
            ):
                choices[group] = classes[group] = FROM_CHECKPOINT
            elif group in CLASS_KEYS and ".py:" in str(given.value):
                classes[group] = self._user_class(given, None)
                choices[group] = given.value.rpartition(":")[2]
            else:
                preset |= self.preset(group, given)
                if group in CLASS_KEYS:
                    classes[group] = self._class_of(
                        group, preset.pop(f"{group}._target_", None), given
                    )
        if classes["objective"] == MIXTURE:
            self._add_parts((preset | written).get("objective.parts"), preset, classes)
        for key, given in preset.items():
            if not (key.startswith(("evals.", "finetune.")) or self._is_known(key, classes)):
                self.problems.append(f"{given.place}: unknown key '{key}'.")
        if is_pretrained:
            preset = {
                key: given for key, given in preset.items() if not key.startswith("backbone.")
            }
        return choices, preset, classes

    def _add_parts(self, parts: Given | None, preset: Layer, classes: dict[str, Any]) -> None:
        """Each is a choice of objective, whose keys move to `objective.NAME.KEY`."""
        if parts is None or not isinstance(parts.value, list):
            raise InputError(
                "objective=mixture needs a list in objective.parts, such as [ar, mlm]."
            )
        for choice in (Given(value, parts.place) for value in parts.value):
            role = f"objective.{str(choice.value).rpartition(':')[2]}"
            if role in classes:
                raise InputError(
                    f"{parts.place}: objective.parts has '{choice.value}' twice. For other "
                    "settings, "
                    "add an objective of another name with --config-dir."
                )
            if ".py:" in str(choice.value):
                classes[role] = self._user_class(choice, None)
                continue
            own = section(self.preset("objective", choice), "objective")
            classes[role] = self._class_of("objective", own.pop("_target_", None), choice)
            preset |= {f"{role}.{key}": given for key, given in own.items()}

    def _is_replaced_by_files(self, corpus: Given, written: Layer) -> bool:
        """A download's settings, such as its held-out share, would not suit the user's text."""
        has_files = "corpus.path" in written and bool(written["corpus.path"].value)
        sources = {"corpus.dataset", "corpus.builtin"}
        return has_files and bool(sources & self.preset("corpus", corpus).keys())

    def _class_of(self, role: str, target: Given | None, choice: Given) -> str | UserClass:
        if target and ".py:" in target.value:
            return self._user_class(target, self.groups.user_folder)
        name = target.value.removeprefix("lm_ablate.") if target else None
        if name not in CLASS_KEYS[role]:
            raise InputError(f"{role}/{choice.value}.yaml needs `_target_: FILE.py:Class`.")
        return str(name)

    def _user_class(self, given: Given, folder: Path | None) -> UserClass:
        file, _, name = given.value.rpartition(":")
        try:
            user = UserClass.read(
                folder / file if folder else Path(self._locate(file, given)), name
            )
            user.load()
        except InputError as error:
            raise InputError(f"{given.place}: {error}") from error
        return user

    def _is_known(self, key: str, classes: dict[str, str | UserClass]) -> bool:
        """Whether this arm, or one with other shipped classes, has the key."""
        owner, _, leaf = key.rpartition(".")
        schemas = [SECTIONS[owner]] if owner in SECTIONS else [*CLASS_KEYS.get(owner, {}).values()]
        schemas += [schema_of(owner, classes[owner])] if owner in classes else []
        return any(leaf in key_types(schema) for schema in schemas)

    def _add_evals(self, arm: Arm, written: Layer, preset: Layer, objective: type) -> set[str]:
        """Returns the keys that reached an eval under another name, such as `finetune.*`."""
        used: set[str] = set()
        for name in dict.fromkeys([*self.evals, *(["heldout"] if _will_train(arm) else [])]):
            owner = f"evals.{name}"
            layers = self._eval_layers(name, written, preset)
            if (layers[0] | layers[2])["kind"].value == HEADS:
                layers = self._pruning_layers(name, layers, written, preset, used)
            kind = (layers[0] | layers[2])["kind"]
            if ".py:" in str(kind.value):
                kind = self._add_task(arm, name, kind, layers)
            elif not isinstance(kind.value, str) or kind.value not in KINDS.keys() - {CUSTOM}:
                hint = suggestion(str(kind.value), {*KINDS, HEADS} - {CUSTOM})
                raise InputError(f"{kind.place}: there is no kind of eval '{kind.value}'.{hint}")
            schema: Any = KINDS[kind.value]
            if arm.is_control and schema.is_zero_shot:
                continue
            if reason := _inapplicable(kind.value, layers, objective, arm):
                arm.notes.append(f"Has no {name}, since {reason}.")
                continue
            if issubclass(schema, Recipe):
                general = section(written, "finetune")
                layers = [layers[0], section(preset, "finetune"), layers[1], general, layers[2]]
                used |= {f"finetune.{key}" for key in general if key in key_types(schema)}
                if "epochs" in general | layers[-1]:  # A scale's `steps` would mute the user.
                    layers.insert(3, {"steps": Given(None, "")})
            values = self.fill(owner, schema, layers)
            if not values[f"{owner}.skip"]:
                arm.settings |= values
                arm.evals.append(name)
        return used

    def _eval_layers(self, name: str, written: Layer, preset: Layer) -> list[Layer]:
        """The eval's own file, the scale's keys for it, and the user's."""
        owner = f"evals.{name}"
        return [self._eval_preset(name, written), section(preset, owner), section(written, owner)]

    def _pruning_layers(
        self, name: str, own: list[Layer], written: Layer, preset: Layer, used: set[str]
    ) -> list[Layer]:
        """Those of the eval that `task` names, below its own."""
        task = (own[0] | own[2]).get("task", Given("sst2", "the defaults"))
        theirs = self._eval_layers(str(task.value), written, preset)
        kind = str((theirs[0] | theirs[2])["kind"].value)
        if ".py:" not in kind and not issubclass(KINDS.get(kind, object), Recipe):
            raise InputError(f"{task.place}: evals.{name}.task must name a fine-tuned eval.")
        used |= {f"evals.{task.value}.{key}" for key in theirs[2]}
        used |= {f"evals.{name}.task", f"evals.{name}.kind"}
        title = (theirs[0] | theirs[2]).get("title", task).value
        ours = {"prune_heads": "true", "title": f"Heads on {title}", "skip": "false"}
        theirs[2] |= {key: Given(value, "") for key, value in ours.items()}
        theirs[2]["metrics"] = Given([BY_IMPORTANCE, AT_RANDOM], "")
        own = [{k: v for k, v in layer.items() if k not in ("kind", "task")} for layer in own]
        return [theirs[0], theirs[1] | own[1], theirs[2] | own[0] | own[2]]

    def _add_task(self, arm: Arm, name: str, kind: Given, layers: list[Layer]) -> Given:
        """The user's class reads the files, so our readers' keys do not apply."""
        from lm_ablate.evals.custom import Task

        folder = self.groups.user_folder if "kind" not in layers[2] else None
        arm.tasks[name] = user = self._user_class(kind, folder)
        if not issubclass(task := user.load(), Task) or not task.metrics:
            raise InputError(f"{kind.place}: {user.name} must be a lm_ablate.Task with `metrics`.")
        for key, given in (layers[0] | layers[2]).items():
            if key not in CUSTOM_KEYS:
                hint = suggestion(key, CUSTOM_KEYS)
                raise InputError(f"{given.place}: {user.name} takes no evals.{name}.{key}.{hint}")
        layers[0] = {"metrics": Given(list(task.metrics), "")} | layers[0]
        source = Given(f"{user.name} {user.digest}", "")
        layers[2] = layers[2] | {"kind": Given(CUSTOM, kind.place), "source": source}
        return layers[2]["kind"]

    def _eval_preset(self, name: str, written: Layer) -> Layer:
        if name in self.groups.options("eval"):
            return section(self.preset("eval", Given(name, "evals")), "eval")
        if f"evals.{name}.kind" not in written:
            raise InputError(
                f"evals: there is no eval '{name}'.{suggestion(name, self.groups.options('eval'))} "
                f"For a task of your own, set evals.{name}.kind and evals.{name}.path."
            )
        return {}

    def _foreign_reason(self, key: str, arm: Arm) -> str | None:
        """Why a key that exists elsewhere does nothing here; None if it exists nowhere."""
        owner, _, leaf = key.rpartition(".")
        name = owner.removeprefix("evals.")
        kinds: Any = KINDS.values()
        is_option = any(leaf in key_types(schema) for schema in kinds)
        if owner == "finetune" and is_option:
            return "no fine-tuned eval takes it"
        if owner.startswith("evals.") and is_option and name not in arm.evals:
            is_eval = name in self.groups.options("eval") or name in self.evals
            return f"{name} is not among its evals" if is_eval or leaf in ("kind", "path") else None
        if owner.startswith("objective.") and owner not in arm.classes:
            return f"{owner.removeprefix('objective.')} is no part of its objective"
        if owner in CLASS_KEYS and self._is_known(key, {}):
            return f"{owner}={arm.settings[owner]} has no such setting"
        return None

    def _locate(self, value: Any, given: Given) -> Any:
        """A study file's path is taken from its own folder if it is there, else from here."""
        if isinstance(value, list):
            return [self._locate(item, given) for item in value]
        if value is None:
            return None
        here = Path(value).expanduser()
        if self.folder and given.place != PLACE:
            beside = self.folder / here
            if beside.exists() or glob.glob(str(here), root_dir=self.folder, recursive=True):  # noqa: PTH207
                return str(beside)
        return str(here) if value.startswith("~") else value


def _inapplicable(kind: str, layers: list[Layer], objective: type, arm: Arm) -> str | None:
    """Why the arm goes without an eval. `objective` is the class of its keys."""
    if kind in NEED_HIDE and not getattr(objective, "can_hide", True):
        return "its model predicts no hidden tokens"
    if kind == "heldout" and not getattr(objective, "has_heldout_loss", True):
        return "its loss is on counts of the training text"
    if kind in ("reach", "mask_shift") and not getattr(objective, "is_language_model", True):
        return "its vectors see no context"
    is_pruning = layers[2].get("prune_heads") == Given("true", "")
    backbone = schema_of("backbone", arm.classes["backbone"])
    if is_pruning and not getattr(backbone, "has_attention", True):
        return "its backbone has no attention heads"
    return None


def _will_train(arm: Arm) -> bool:
    return arm.trains and not arm.is_control


def _or(value: Any, default: Any) -> Any:
    return default if value is None else value
