"""The one module that knows earlier formats of stage records, plans and outcomes.

A record is migrated by its format number as it is read, and stays unchanged on disk.
`pipeline/reuse.py` then gives the work of a migrated stage to the planned stage that has the same
settings, under the new key.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from lm_ablate.evals.outcome import BOTH_SIDES, EXAMPLE, TEXT_AFTER, TEXT_BEFORE, TOKEN, Conditions
from lm_ablate.storage import digest

STAGE_FORMAT = 2
PLAN_FORMAT = 4

Record = dict[str, Any]

# For each setting that the records of some release lack, the value that was in effect there. A new
# setting needs an entry, or all stored runs of its section would be trained again.
# `tests/released/test_migrations.py` fails until it has one.
VALUES_BEFORE: dict[str, dict[str, Any]] = {
    "backbone": {
        "bias": True,
        "feed_forward": "dense",
        "mixer": "attention",
        # These have an effect only beside other values of those two, so no old record lacks them.
        "active_experts": 2,
        "balance_weight": 0.01,
        "experts": 8,
        "kernel_size": 3,
        "epsilon": None,
        "gated": False,
        "global_every": 0,
        "kv_heads": None,
        "local_rope_base": None,
        "norm": "layer",
        "norm_first": None,
        "positions": "learned",
        "qk_norm": False,
        "rope_base": 10_000.0,
        "segments": None,
        "tied": True,
        "window": 0,
    },
    "corpus": {
        "cooldown_weights": [],
        "deduplicate": False,
        "dtype": "auto",
        "filter": None,
        "separator": None,
        "weights": [],
    },
    "data": {"mask_documents": False},
    "eval": {"delimiter": None, "optimizer": "adamw", "train_windows": 0},
    "head": {"bias": True},
    "objective": {"final_rate": None, "final_shares": []},
    "targets": {},
    "tokenizer": {},
    "train": {"cooldown": 0.2, "echo": 0.0, "optimizer": "adamw", "schedule": "linear"},
    "trainer": {"callbacks": []},
}


def filled_in(stored: Mapping[str, Any], planned: Mapping[str, Any]) -> Record:
    """A stored stage's settings, with those of the `planned` ones that did not exist yet."""
    filled = dict(stored)
    for key in planned.keys() - stored.keys():
        owner, _, name = key.rpartition(".")
        # The table cannot speak for an optimiser's arguments, or for a class of the user's.
        if owner == "train.optimizer" or _is_users_class(planned.get(owner)):
            continue
        sections = (VALUES_BEFORE[each] for each in owner.split(".") if each in VALUES_BEFORE)
        section = next(sections, {})
        if name in section:
            filled[key] = section[name]
    return filled


def _is_users_class(setting: Any) -> bool:
    """Its name is followed by the hash of its code."""
    return isinstance(setting, str) and " " in setting


# Stage records

_REPORTED_IN_FORMAT_1 = {
    "task": ["task.json"],
    "text": ["task.json"],
    "overlap": ["overlap.json"],
    "check": [],
    "pretrain": ["training.json"],
    "eval": ["result.json", "examples.parquet"],
}
_UNKEYED_IN_FORMAT_1: Record = {"eval_at": [], "targets.unit": "token", "corpus.tokens": None}
_UNUSED_BY_SOME_OPTIMIZERS = {  # Format 1 then left them out. Later formats hold these values.
    "train.beta1": 0.9,
    "train.beta2": 0.999,
    "train.epsilon": 1e-6,
    "train.weight_decay": 0.01,
}
_REVISIONS_IN_FORMAT_1 = (1, 2)
_SOUND_PRETRAINING = 2  # The revision whose runs equal those of 0.1, but for some of its ladders.


def migrate_done(found: int, record: Record, kind: str) -> Record:
    if found == 1:
        return record | {"reported": _REPORTED_IN_FORMAT_1.get(kind)}
    return record


def migrate_stage(found: int, record: Record, key: str) -> Record:
    """With the `revision` whose results it equals, or 0 if no later release would make it."""
    if found > 1:
        return record
    if record.get("kind") in ("pretrain", "trunk"):
        settings = _pretraining_settings(record["settings"])
        is_wrong = _may_be_a_wrong_branch(record, key) or _may_be_muon_as_a_class(settings)
        return record | {"settings": settings, "revision": 0 if is_wrong else _SOUND_PRETRAINING}
    if record.get("kind") == "download":
        old = record["settings"]
        settings = dict(old["corpus"]) if "corpus" in old else {"source": old["task"]}
        if "revision" in settings:
            settings["commit"] = settings.pop("revision")
        return record | {"settings": settings, "revision": 1}
    return record | {"revision": 0}


def key_follows_from(found: int, record: Record, key: str) -> bool:
    """For a record as it was written, and not migrated."""
    if found > 1:
        keyed = [record[name] for name in ("kind", "revision", "settings", "parents")]
        return digest(keyed) == key
    return any(_key_in_format_1(record, revision) == key for revision in _REVISIONS_IN_FORMAT_1)


def _key_in_format_1(record: Record, revision: int) -> str:
    unkeyed = _UNKEYED_IN_FORMAT_1.items()
    keyed = {key: value for key, value in record["settings"].items() if (key, value) not in unkeyed}
    return digest([record["kind"], revision, keyed, record["parents"]])


def _pretraining_settings(old: Record) -> Record:
    old = dict(old)
    hold, validation = old.pop("hold", None), old.pop("validation", None)
    pruning = old.pop("prune_against", [])
    arguments = OmegaConf.from_dotlist(old.pop("train.optimizer_arguments", []))
    trainer = {
        "trainer.precision": old.pop("precision", "fp32"),
        "trainer.callbacks": [json.loads(each) for each in old.pop("callbacks", [])],
    }
    new: Record = {"seed": None, "undecided": False, "corpus.tokens": None, "eval_at": []}
    new |= _UNUSED_BY_SOME_OPTIMIZERS | _model_settings(old) | trainer
    typed: Any = OmegaConf.to_container(arguments)
    new |= {f"train.optimizer.{name}": value for name, value in typed.items()}
    if hold:
        new["hold.equal"] = hold["equal"]
        new |= {f"hold.to.{key}": value for key, value in _model_settings(hold["to"]).items()}
    else:
        new["hold"] = None
    if validation:
        new |= {"trial.validations": validation[0], "trial.tokens": validation[1]}
        new["trial.prune_against"] = pruning
    else:
        new["trial"] = None
    return new


def _model_settings(old: Record) -> Record:
    """A user's class was a pair of its name and hash, and its unset arguments were None."""
    own = {key for key, value in old.items() if _is_role(key, old) and isinstance(value, list)}
    new = {}
    for key, value in old.items():
        if key in own:
            new[key] = " ".join(value)
        elif value is not None or key.rpartition(".")[0] not in own:
            new[key] = value
    return new


def _is_role(key: str, settings: Record) -> bool:
    parts = [f"objective.{each.rpartition(':')[2]}" for each in settings.get("objective.parts", ())]
    return key in ("objective", "backbone", *parts)


def _may_be_a_wrong_branch(record: Record, key: str) -> bool:
    """0.1 let rungs share a trunk in some cases where a rung run alone would have differed."""
    settings = record["settings"]
    is_on_a_ladder = record["kind"] == "trunk" or ", rung " in record["label"]
    if not is_on_a_ladder or settings.get("train.schedule") != "wsd":
        return False
    if _key_in_format_1(record, _SOUND_PRETRAINING) == key:
        return False
    return (
        "imported" in record["parents"]
        or settings["objective"] == "Mixture"
        or settings.get("train.cooldown") == 0
        or any(isinstance(settings[role], list) for role in ("objective", "backbone"))
    )


def _may_be_muon_as_a_class(settings: Record) -> bool:
    """0.1 gave such an optimiser no hidden matrices, and so it trained as AdamW."""
    optimizer = settings.get("train.optimizer", "")
    return _is_users_class(optimizer) or optimizer.endswith(".Muon")


# Plans

_SETTINGS_OF_CHOICES: dict[str, Record] = {
    "modern": {
        "backbone.positions": "rope",
        "backbone.norm": "rms",
        "backbone.norm_first": True,
        "backbone.gated": True,
        "backbone.bias": False,
        "backbone.activation": "silu",
        "backbone.segments": 0,
    },
    "gpt_bert": {"objective.rate": 0.3, "objective.final_rate": 0.15},
    "elmo": {"data.direction": "both"},
}
_PARTS_OF_CHOICES = {
    "backbone.cell": "backbone",
    "objective.window": "objective",
    "train.optimizer_arguments": "train.optimizer",
}


def migrate_plan(found: int, record: Record) -> Record:
    if found < 2:
        _describe_metrics_and_controls(record)
    if found < 4:
        for arm in record["arms"]:
            arm["implied"] = _implied_settings(arm["settings"])
            arm["weights"] = arm["settings"].get("corpus.weights", [])
        for path, stage in record["stages"].items():
            kind = path.partition("/")[0]
            stage["is_result"] = kind in _REPORTED_IN_FORMAT_1
            stage["computes"] = kind in ("trunk", "pretrain", "eval")
    return record


def _describe_metrics_and_controls(record: Record) -> None:
    from lm_ablate.evals.kinds import CUSTOM, KINDS

    for arm in record["arms"]:
        arm["is_control"] = arm["settings"].get("objective") in ("none", "NoPretraining")
    for column in record["columns"]:
        key = f"evals.{column['name'].partition('@')[0]}.kind"
        name = next(arm["settings"][key] for arm in record["arms"] if key in arm["settings"])
        kind = KINDS[name if name in KINDS else CUSTOM]
        column["measures"] = {metric: asdict(kind.metric(metric)) for metric in column["metrics"]}


def _implied_settings(settings: Record) -> dict[str, str]:
    implied = {key: choice for key, choice in _PARTS_OF_CHOICES.items() if key in settings}
    for choice in ("objective", "backbone"):
        preset = _SETTINGS_OF_CHOICES.get(settings.get(choice, ""), {})
        implied |= {key: choice for key, value in preset.items() if settings.get(key) == value}
    return implied


# Outcomes

FIRST_WITH_CONDITIONS = 3
GROUPED_BY_PASSAGE = ("span", "choice")  # The kinds that format 1 did not group by article.
KINDS_THAT_ANSWER = ("cloze", "lambada", "classification", "span", "choice")  # In format 1.
_BY_TOKEN = ("cloze", "context")  # Formats 1 and 2 scored single tokens.
_OF_THE_HEAD = (*_BY_TOKEN, "likelihood", "lambada", "blimp", "planted")
_ONE_SIDED = ("ar", "elmo", "prefix")
_TWO_SIDED = ("mlm", "plm", "query_mlm", "mpnet", "diffusion", "gpt_bert")


def conditions_before_format_3(
    summary: Record, name: str, settings: Mapping[str, Any], problem_ids: Mapping[str, str]
) -> dict[str, Conditions]:
    """By metric. They were not recorded, so they are worked out from the arm's `settings`."""
    owner = f"evals.{name.partition('@')[0]}"
    kind = settings.get(f"{owner}.kind")
    tokenizer = {k: v for k, v in settings.items() if k.startswith(("tokenizer.", "pretrained"))}

    def conditions_of(metric: str) -> Conditions:
        text = [summary.get("questions", {}).get(metric, summary["examples_id"])]
        text += [problem_ids.get(f"{name}.{metric}")]
        unit, context = EXAMPLE, f"length {settings.get(f'{owner}.length')}"
        scorer = summary.get("scorers", {}).get(metric, summary["details"].get("scorer", ""))
        if kind in _OF_THE_HEAD:  # Nothing recorded all that a tokenizer dropped.
            text, context = [*text, tokenizer, context], _sides(kind, metric, summary, settings)
        if kind in _BY_TOKEN:  # An arm that trained on spans or words lost on the inner tokens.
            has_spans = settings.get("targets.spans") or settings.get("objective") == "gpt_bert"
            targets = "span" if has_spans else settings.get("targets.unit", TOKEN)
            unit = f"a token after training on {targets}s"
        if kind == "span" and metric == "loss":
            scorer = f"{settings[f'{owner}.head']} head"
        return Conditions(digest(text), unit, context, scorer)

    return {metric: conditions_of(metric) for metric in summary["scores"]}


def _sides(kind: Any, metric: str, summary: Record, settings: Mapping[str, Any]) -> str:
    if kind == "cloze":
        if any("one side of the gap" in note for note in summary["notes"]):
            is_backward = settings.get("data.direction") == "backward"
            return TEXT_AFTER if is_backward else TEXT_BEFORE
        return BOTH_SIDES
    if kind == "context" and not metric.startswith(("copy", "unread")):
        return "one side"
    objective = (settings.get("objective.parts") or [settings.get("objective")])[-1]
    if objective in _ONE_SIDED or (kind == "lambada" and objective == "plm"):
        return "one side"
    if kind == "lambada" and objective in _TWO_SIDED:  # It got a mask for each of its tokens.
        return "one side and the word's length"
    return BOTH_SIDES if objective in _TWO_SIDED else f"as {objective} sees it"


# Study files


def without_removed_metrics(kind: str, metrics: list[str]) -> tuple[list[str], str]:
    """The metrics of an eval that a stored study file lists, and why one of them is gone."""
    if kind != "cloze" or "span_loss" not in metrics:
        return metrics, ""
    kept = [metric for metric in metrics if metric != "span_loss"]
    return kept or ["chain_loss"], "no span_loss, which was unfair to masked models"
