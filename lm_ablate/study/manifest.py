"""A study's plan as a file, from which status and reports are made without planning again."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lm_ablate.errors import InputError, suggestion
from lm_ablate.storage import digest, folder_name, read_record, write_record
from lm_ablate.study.keys import deciding_settings
from lm_ablate.study.model import Arm
from lm_ablate.study.overrides import is_path_key
from lm_ablate.study.plan import Cell, Plan, checkpoint_shares, model_settings
from lm_ablate.study.results import ArmInfo, Prediction, Published, Trial, Tuning
from lm_ablate.study.stage import StageFolder
from lm_ablate.study.user_code import UserClass

FORMAT = 1
_PROBLEM_KEYS = (
    "objective",
    "targets.spans",
    "targets.unit",
    "data.",
    "backbone.mem_len",
    "backbone.carry",
)


@dataclass
class Column:
    name: str
    title: str
    metrics: list[str]
    finetune_seeds: int
    tasks: list[str]  # The paths of the stages that describe its data.
    overlaps: list[str]


@dataclass
class Manifest:
    name: str
    command: list[str]
    hold: str
    arms: list[ArmInfo]
    columns: list[Column]
    cells: list[Cell]
    stages: dict[str, dict[str, Any]]  # path -> its `label` and `needs`
    fingerprints: dict[str, str]
    published: Published | None = None
    tunings: list[Tuning] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    theory: list[Prediction] = field(default_factory=list)

    @classmethod
    def of(cls, plan: Plan, tunings: list[Tuning] | None = None) -> "Manifest":
        study = plan.study
        arms = [_arm_info(arm, plan) for arm in study.arms]
        fingerprints: dict[str, str] = {}
        for arm in arms:
            for key, value in arm.settings.items():
                if is_path_key(key) and value and fingerprints.setdefault(key, value) != value:
                    fingerprints[f"{key} ({arm.name})"] = value
        return cls(
            study.name,
            study.command,
            study.hold,
            arms,
            _columns(plan),
            plan.cells,
            _outline(plan),
            fingerprints,
            study.published,
            tunings or [],
            study.notes,
            study.theory,
        )

    @classmethod
    def of_tuning(cls, plan: Plan) -> "Manifest":
        """Trials have stages to follow and to keep, but no place in the table."""
        study = plan.study
        return cls(study.name, study.command, study.hold, [], [], [], _outline(plan), {})

    def save(self, runs: Path, file: str = "plan") -> None:
        write_record(study_folder(runs, self.name) / f"{file}.json", asdict(self), FORMAT)

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        record = read_record(path, FORMAT)
        record["arms"] = [ArmInfo(**_with_tuples(arm)) for arm in record["arms"]]
        record["columns"] = [Column(**column) for column in record["columns"]]
        record["cells"] = [Cell(*cell) for cell in record["cells"]]
        record["published"] = record["published"] and Published(**_with_tuples(record["published"]))
        record["tunings"] = [tuning_from(each) for each in record["tunings"]]
        record["theory"] = [Prediction(**each) for each in record.get("theory", ())]
        return cls(**record)


def tuning_from(record: dict[str, Any]) -> Tuning:
    return Tuning(**_with_tuples(record | {"trials": [Trial(**each) for each in record["trials"]]}))


def study_folder(runs: Path, name: str) -> Path:
    return runs / "studies" / folder_name(name)


def last_job_folder(runs: Path, study: str, command: str) -> StageFolder:
    """Holds the id of the job that writes the report, or that goes on with a tuning."""
    return StageFolder(study_folder(runs, study), f"{command}-job")


def saved_manifests(runs: Path, name: str | None = None) -> list[Path]:
    """A study has one for `run` and one for `tune`. Oldest first."""
    files = [*runs.glob("studies/*/plan.json"), *runs.glob("studies/*/tuning.json")]
    found = [file for file in files if name is None or file.parent == study_folder(runs, name)]
    if not found:
        what = "No study" if name is None else f"No study '{name}'"
        hint = suggestion(name, {file.parent.name for file in files}) if name else ""
        raise InputError(
            f"{what} has been run in {runs.parent}. If it ran elsewhere, give out=FOLDER.{hint}"
        )
    return sorted(found, key=lambda file: file.stat().st_mtime)


def _outline(plan: Plan) -> dict[str, dict[str, Any]]:
    return {
        path: {"label": stage.label, "needs": stage.needs} for path, stage in plan.stages.items()
    }


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {
        key: tuple(value) if isinstance(value, list) else value for key, value in record.items()
    }


def _arm_info(arm: Arm, plan: Plan) -> ArmInfo:
    settings = deciding_settings(arm.settings)
    for key, value in settings.items():
        # What a file holds decides a result, and where it lies is nobody's business.
        if is_path_key(key) and value and (source := plan.source_of(arm, key)).inputs:
            settings[key] = f"content {digest(source.identity)}"
    for role, choice in arm.classes.items():
        if isinstance(choice, UserClass):
            settings[f"{role}.source"] = choice.digest
    settings.pop("eval_at", None)
    problem = {k: v for k, v in model_settings(arm).items() if k.startswith(_PROBLEM_KEYS) and v}
    shares = {share for other in plan.study.arms for share in checkpoint_shares(other)}
    suffixes = {"": True} | {
        f"@{share:g}": share in checkpoint_shares(arm) for share in sorted(shares)
    }
    return ArmInfo(
        arm.name,
        tuple(plan.study.seeds_of(arm)),
        tuple(arm.baselines),
        settings,
        arm.levels,
        {f"heldout{suffix}.loss": digest([problem, plan.store(arm)]) for suffix in suffixes},
        tuple(
            name + suffix
            for name in plan.study.evals
            for suffix, is_scored in suffixes.items()
            if not (is_scored and name in arm.evals)
        ),
        tuple(arm.notes),
        bool(arm.settings.get("expect_leak")),
    )


def _columns(plan: Plan) -> list[Column]:
    columns = []
    for name in plan.study.evals:
        if not (arms := [arm for arm in plan.study.arms if name in arm.evals]):
            continue
        options = arms[0].section(f"evals.{name}")
        tasks = list(dict.fromkeys(path for arm in arms for path in plan.task(arm, name).values()))
        overlaps = list(dict.fromkeys(s.path for arm in arms if (s := plan.overlap(arm, name))))
        seeds = max(arm.settings.get(f"evals.{name}.seeds", 1) for arm in arms)
        shares = sorted({share for arm in arms for share in checkpoint_shares(arm)})
        for column in [*(f"{name}@{share:g}" for share in shares), name]:
            columns.append(
                Column(column, options["title"] or name, options["metrics"], seeds, tasks, overlaps)
            )
    return columns
