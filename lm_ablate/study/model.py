"""A study with every setting resolved."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lm_ablate.evals.options import KINDS, Recipe
from lm_ablate.study.results import Prediction, Published
from lm_ablate.study.schema import CLASS_KEYS, CONTROL
from lm_ablate.study.user_code import UserClass


def section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """The keys directly below `name`, without that prefix."""
    parts = ((key.rpartition("."), value) for key, value in settings.items())
    return {leaf: value for (owner, _, leaf), value in parts if owner == name}


def schema_of(role: str, choice: str | UserClass) -> type:
    if isinstance(choice, UserClass):
        return choice.schema()
    return CLASS_KEYS[role.partition(".")[0]][choice]


@dataclass
class Arm:
    name: str
    settings: dict[str, Any]  # By dotted key; only those that have an effect on this arm.
    # Of "objective", "backbone", and a mixture's parts as "objective.NAME".
    classes: dict[str, str | UserClass]
    evals: list[str] = field(default_factory=list)
    baselines: list[str] = field(default_factory=list)
    levels: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tasks: dict[str, UserClass] = field(default_factory=dict)  # By the eval's name.

    def section(self, name: str) -> dict[str, Any]:
        return section(self.settings, name)

    @property
    def is_control(self) -> bool:
        return self.classes["objective"] == CONTROL

    @property
    def trains(self) -> bool:
        return bool(self.settings.get("train.tokens"))

    def is_finetuned_on(self, name: str) -> bool:
        return issubclass(KINDS[self.settings[f"evals.{name}.kind"]], Recipe)

    def with_settings(self, changes: dict[str, Any]) -> "Arm":
        return replace(self, settings=self.settings | changes)


@dataclass(frozen=True)
class Range:
    """What one key is searched over: `values`, or else `low` to `high`."""

    values: tuple[Any, ...] = ()
    low: float = 0
    high: float = 0
    log: bool = False


@dataclass(frozen=True)
class Search:
    space: dict[str, Range]
    trials: int
    sampler: str
    prune: bool
    parallel: int
    metric: str  # "EVAL.METRIC", by which pre-training settings are chosen.


@dataclass
class Study:
    name: str
    out: Path
    command: list[str]
    seeds: int
    evals: list[str]
    hold: str
    arms: list[Arm]
    launcher: dict[str, Any]  # `launcher` and the keys below it.
    published: Published | None = None
    search: Search | None = None
    theory: list[Prediction] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def runs(self) -> Path:
        return self.out / "runs"

    def seeds_of(self, arm: Arm) -> range:
        offset = arm.settings["seed_offset"]
        return range(offset, offset + self.seeds)
