"""From a study file and `key=value` arguments to a study, or to all of its problems at once."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_ablate.config.arm_settings import Resolver
from lm_ablate.config.arms import DraftArm, draft_arms
from lm_ablate.config.expectations import read_published, read_theory
from lm_ablate.config.launcher_settings import read_launcher
from lm_ablate.config.relevance import deciding_settings, reads_corpus
from lm_ablate.config.schema import StudyKeys
from lm_ablate.config.study import Arm, Study
from lm_ablate.config.tune_block import read_search
from lm_ablate.config.values import key_types
from lm_ablate.config.written.groups import ARM_GROUPS, Groups, shipped
from lm_ablate.config.written.layers import COMMAND_LINE, Layer, is_path_key, merged
from lm_ablate.config.written.overrides import expand_calls, parse_overrides
from lm_ablate.config.written.study_file import StudyFile, StudyText, read_study_file
from lm_ablate.errors import InputError, noted_in, raise_problems, suggestion
from lm_ablate.models.user_code import UserClass
from lm_ablate.settings import section
from lm_ablate.storage import digest
from lm_ablate.text.reading.files import find_files

# A command line that sets one of these may rightly leave some of the file's keys idle.
_RESHAPING_KEYS = {*ARM_GROUPS, "pretrained", "train.tokens", "tokenizer.path", "corpus.path"}


def find_study(name: str) -> Path:
    if Path(name).is_file():
        return Path(name)
    folders = [Path("sweeps"), shipped("sweeps")]
    for folder in folders:
        if (folder / f"{name}.yaml").is_file():
            return folder / f"{name}.yaml"
    names = {path.stem for folder in folders for path in folder.glob("*.yaml")}
    raise InputError(f"There is no study file '{name}'.{suggestion(name, names)}")


def resolve_study(
    study: str | None,
    arguments: Sequence[str] = (),
    config_dir: Path | None = None,
    *,
    needs_text: bool = True,
) -> Study:
    source = study if isinstance(study, StudyText) else study and find_study(study)
    file = read_study_file(source) if source else StudyFile()
    groups = Groups(config_dir)
    overrides, grid = parse_overrides(arguments, groups)
    base, swept = expand_calls(file.base, groups)
    swept = {key: given for key, given in swept.items() if key not in overrides}
    lists, called = expand_calls(file.grid, groups)
    file.grid = {key: (lists | called)[key] for key in file.grid if key not in grid}
    grid = swept | grid
    base = {k: given for k, given in base.items() if k not in groups.own_groups & overrides.keys()}
    base = merged(groups.expanded(base), groups.expanded(overrides))
    resolver = Resolver(groups, [], file.folder)
    whole = resolver.study_values = _study_values(resolver, base)
    problems, launcher = file.problems, None
    problems += resolver.problems
    launcher_settings: dict[str, Any] = {}
    with noted_in(problems):
        launcher, launcher_settings = resolver.interpolating(lambda: read_launcher(resolver, base))
    problems += resolver.problems + [
        f"evals: '{name}' may hold only letters, digits, `_` and `-`."
        for name in whole["evals"]
        if not re.fullmatch(r"[\w-]+", name)
    ]
    resolver.evals = list(dict.fromkeys(whole["evals"]))
    base = {key: given for key, given in base.items() if not _is_study_key(key)}

    drafts = []
    with noted_in(problems):
        drafts = draft_arms(file, grid)
    command = [*([study] if study else []), *arguments]
    command += ["--config-dir", str(config_dir)] if config_dir else []
    resolved = Study(
        whole["name"] or file.name,
        Path(whole["out"]).expanduser().absolute(),
        command,
        whole["seeds"],
        resolver.evals,
        whole["hold"],
        [],
        launcher,
        launcher_settings,
    )
    problems += _add_arms(resolved, drafts, base, resolver)
    if any("heldout" in arm.evals for arm in resolved.arms) and "heldout" not in resolved.evals:
        resolved.evals = [*resolved.evals, "heldout"]
    # A misspelt key can leave two arms alike, or the study without its corpus.
    is_as_meant = not problems
    problems += _twins(resolved, overrides) if is_as_meant else []
    problems += _impossible(resolved, needs_text and is_as_meant)
    if resolved.arms and len(resolved.arms) == len(drafts):
        with noted_in(problems):
            resolved.published = read_published(file.published, resolved, list(file.arms))
        with noted_in(problems):
            resolved.theory = read_theory(file.theory, resolved)
        with noted_in(problems):
            resolved.search = read_search(file.tune, resolved, groups)
    # Alone, a missing file is found by the plan, so that `--cfg` works without the data.
    raise_problems(problems and problems + _missing_files(resolved))
    return resolved


def _missing_files(study: Study) -> list[str]:
    paths = {
        (key, path): None
        for arm in study.arms
        for key, value in arm.settings.items()
        if is_path_key(key) and key != "pretrained" and value
        for path in (value if isinstance(value, list) else [value])
    }
    problems: list[str] = []
    for key, path in paths:
        with noted_in(problems):
            find_files([path], key)
    return problems


def _is_study_key(key: str) -> bool:
    return key in key_types(StudyKeys) or key.split(".")[0] == "launcher"


def _study_values(resolver: Resolver, base: Layer) -> dict[str, Any]:
    return resolver.interpolating(lambda: resolver.fill("", StudyKeys, [section(base, "")]))


def _add_arms(study: Study, drafts: list[DraftArm], base: Layer, resolver: Resolver) -> list[str]:
    problems: list[str] = []
    idle: dict[str, str] = dict.fromkeys(base if drafts else (), "every arm sets its own")
    for draft in drafts:
        draft.own, inherited = map(resolver.groups.expanded, (draft.own, draft.inherited))
        written = merged(inherited, draft.own)
        problems += [
            f"{given.place}: '{key}' is set for a whole study, not for one arm."
            for key, given in draft.own.items()
            if _is_study_key(key)
        ]
        written = {key: given for key, given in written.items() if not _is_study_key(key)}
        try:
            resolved = resolver.resolve(draft.name, merged(base, written))
        except InputError as error:
            problems += [*resolver.problems, str(error)]
            idle = {}
            continue
        problems += resolved.problems
        arm = replace(resolved.arm, baselines=draft.baselines, levels=draft.levels)
        study.arms.append(arm)
        if not (draft.is_whole and resolved.is_whole):  # What would have an effect is unknown.
            idle = {}
            continue
        for key, reason in resolved.unused.items():
            if key.startswith(("evals.", "finetune.")) or key not in written:
                continue
            if key in draft.own:
                problems.append(
                    f"{written[key].place}: {key} has no effect on arm '{arm.name}': {reason}."
                )
            else:
                arm.notes.append(f"Does not inherit {key}: {reason}.")
        for key in list(idle):
            if key in resolved.unused:
                idle[key] = resolved.unused[key]
            elif key not in written:
                del idle[key]
    return problems + _idle_base_keys(study, base, idle)


def _idle_base_keys(study: Study, base: Layer, idle: dict[str, str]) -> list[str]:
    is_reshaped = any(base[key].place == COMMAND_LINE for key in _RESHAPING_KEYS & base.keys())
    problems = []
    for key, reason in idle.items():
        is_typed = base[key].place == COMMAND_LINE
        # Spare data paths cannot change a number: the column or the corpus is plainly absent.
        is_spare = key.startswith(("evals.", "finetune.")) or key == "corpus.path"
        if is_spare or (is_reshaped and not is_typed):
            study.notes += [f"{key} is not used: {reason}."] if is_typed or not is_spare else []
        elif is_typed or reason != "every arm sets its own":
            problems.append(f"{base[key].place}: {key} has no effect: {reason}.")
    return problems


def _twins(study: Study, overrides: Layer) -> list[str]:
    """Arms that would be the same runs under two names."""
    problems = []
    seen: dict[str, list[Arm]] = {}
    for arm in study.arms:
        classes = [
            (c.name, c.digest) if isinstance(c, UserClass) else c for c in arm.classes.values()
        ]
        settings = deciding_settings(arm.settings)
        identity = digest(
            [classes, {k: v for k, v in settings.items() if k not in (*ARM_GROUPS, "seed_offset")}]
        )
        for other in seen.setdefault(identity, []):
            if abs(arm.settings["seed_offset"] - other.settings["seed_offset"]) < study.seeds:
                cause = " with these overrides" if overrides else ""
                problems.append(
                    f"Arms '{other.name}' and '{arm.name}' resolve to the same runs{cause}. Make "
                    f"them differ, or give one a seed_offset of {study.seeds} or more."
                )
        seen[identity].append(arm)
    return problems


def _impossible(study: Study, needs_text: bool) -> list[str]:
    problems = []
    for arm in study.arms:
        settings = arm.settings
        sources = (settings.get(f"corpus.{key}") for key in ("path", "dataset", "builtin"))
        if needs_text and reads_corpus(arm) and not any(sources):
            problems.append("There is no corpus. Set corpus.path to a file, a folder or a glob.")
        if settings["trainer.nodes"] > 1 and study.launcher and not study.launcher.spans_nodes:
            problems.append("trainer.nodes above 1 needs launcher=slurm.")
        ranks = settings["trainer.devices"] * settings["trainer.nodes"]
        if arm.trains and settings["train.batch"] % ranks:
            problems.append(
                f"train.batch {settings['train.batch']} is the global batch, and cannot be shared "
                f"equally by {ranks} devices."
            )
        if (
            arm.trains
            and settings["train.tokens"] < settings["train.batch"] * settings["data.length"]
        ):
            problems.append(
                f"train.tokens {settings['train.tokens']} is less than one batch of "
                f"{settings['train.batch']} windows of {settings['data.length']}."
            )
        if study.hold != "tokens" and arm.trains and settings["pretrained"]:
            problems.append(f"hold={study.hold} cannot be combined with `pretrained`.")
    return problems


def name_and_out(path: Path) -> tuple[str, Path]:
    """Where a study file's runs are kept, without resolving its arms."""
    file = read_study_file(path)
    resolver = Resolver(Groups(), [], file.folder)
    whole = _study_values(resolver, file.base)
    raise_problems(resolver.problems)
    return whole["name"] or file.name, Path(whole["out"]).expanduser().absolute()
