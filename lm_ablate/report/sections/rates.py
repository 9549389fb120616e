"""The fine-tuning rate that each model chose from a list."""

from collections import Counter
from typing import Any

from lm_ablate.report import wording
from lm_ablate.report.layout import Cell, Table
from lm_ablate.study_results import Measurement, StudyResults

_EDGE = "*"


def rate_choices(results: StudyResults, arm: str, name: str) -> list[Measurement]:
    return [run for run in results.measured(arm, name) if "rate_choice" in run.details]


def end_of_list(choice: dict[str, Any]) -> str:
    """The end at which the chosen rate lies, "lowest" or "highest". Else empty."""
    ends = {min(choice["rates"]): "lowest", max(choice["rates"]): "highest"}
    return ends.get(choice["chosen"], "")


def rates_table(results: StudyResults) -> Table | None:
    names = {run.eval for run in results.measurements if "rate_choice" in run.details}
    if not (evals := [info for info in results.evals if info.name in names]):
        return None
    rows = [
        [Cell(arm.name), *(_cell(rate_choices(results, arm.name, info.name)) for info in evals)]
        for arm in results.arms
    ]
    legend = ["The rate that each run chose on the validation part, and how many runs chose it."]
    if any(cell.tone for row in rows for cell in row):
        legend.append(f"{_EDGE} At an end of its list.")
    header = [Cell("Arm"), *(Cell(info.title) for info in evals)]
    return Table("rates", "Fine-tuning rates", header, rows, legend)


def _cell(runs: list[Measurement]) -> Cell:
    choices = [run.details["rate_choice"] for run in runs]
    counts = sorted(Counter((each["chosen"], bool(end_of_list(each))) for each in choices).items())
    text = ", ".join(f"{rate:g}{_EDGE * is_end} ×{count}" for (rate, is_end), count in counts)
    return Cell(text or wording.ABSENT, tone="flagged" * (_EDGE in text))
