"""An eval stage's files as today's report needs them, whichever release wrote them."""

from pathlib import Path
from typing import Any

from lm_ablate.evals import outcome
from lm_ablate.evals.data.examples import TaskFolder
from lm_ablate.evals.kinds import KINDS
from lm_ablate.evals.outcome import ExampleValues
from lm_ablate.plan.stage import StageFolder
from lm_ablate.storage import read_record

_READING_KINDS = ("span", "choice")


def read_summary(folder: Path) -> dict[str, Any]:
    summary = read_record(folder / outcome.SUMMARY_FILE, outcome.FORMAT)
    if _is_format_1(summary):
        summary |= {"questions": {}, "scorers": {}}
        kind = KINDS.get(_stage_of(folder)["settings"]["options"]["kind"])
        if kind and kind.gives_answers and (folder / outcome.EXAMPLES_FILE).exists():
            answer = outcome.sole_answer(outcome.read_predictions(folder))
            summary["details"]["sole_answer"] = answer
    return summary


def read_examples(folder: Path) -> ExampleValues:
    """Format 1 grouped a reading task by passage. Its articles are in the task's stage."""
    if _is_format_1(read_record(folder / outcome.SUMMARY_FILE, outcome.FORMAT)):
        stage = _stage_of(folder)
        if stage["settings"]["options"]["kind"] in _READING_KINDS:
            task = TaskFolder(folder.parent.parent / stage["parents"]["task"])
            articles = [each.article for each in task.examples(stage["settings"]["split"])]
            return outcome.read_example_values(folder, articles)
    return outcome.read_example_values(folder)


def _is_format_1(summary: dict[str, Any]) -> bool:
    return "questions" not in summary


def _stage_of(folder: Path) -> dict[str, Any]:
    if (stage := StageFolder(folder, ".").read("stage")) is None:
        raise FileNotFoundError(folder / "stage.json")
    return stage
