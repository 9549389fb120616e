"""Everything that a report says, before it is given a format."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from lm_ablate.report import wording
from lm_ablate.report.layout import Table
from lm_ablate.report.sections import audit, tables
from lm_ablate.report.sections.health import Flag, check_health
from lm_ablate.report.sections.instruments import instruments_table
from lm_ablate.report.sections.paper import published_table
from lm_ablate.report.sections.rates import rates_table
from lm_ablate.report.sections.searches import tuning_table
from lm_ablate.report.sections.theory import theory_table
from lm_ablate.report.stats.analysis import Column, analyse
from lm_ablate.study_results import StudyResults


@dataclass(frozen=True)
class Report:
    results: StudyResults
    columns: list[Column]
    summary: str
    command: str
    tables: dict[str, Table]  # By name, in reading order; only those that have rows.
    health: list[Flag]
    flagged: set[tuple[str, str]]  # (arm, column key)
    confounds: list[str]
    confounded: set[tuple[str, str]]  # (arm, baseline)
    notes: list[str]

    @property
    def lists(self) -> dict[str, list[str]]:
        """What goes with the tables in the text formats, by heading."""
        lists = {
            "Notes": self.notes,
            "Confounds": self.confounds,
            "Health": [flag.text for flag in self.health],
        }
        return {heading: items for heading, items in lists.items() if items}


def build_report(results: StudyResults) -> Report:
    columns = analyse(results)
    health = check_health(results, columns)
    flagged = {cell for flag in health for cell in flag.cells}
    audits = audit.audit_study(results)
    confounded = {(a.contrast.subject, a.contrast.against) for a in audits if a.warnings}
    found = [
        tables.scores_table(results, columns, flagged),
        tables.differences_table(columns, flagged, confounded),
        tables.grid_table(columns, flagged),
        tables.slopes_table(columns, flagged),
        published_table(results, columns),
        theory_table(results, columns),
        rates_table(results),
        instruments_table(results, columns),
        audit.settings_table(audits),
        audit.costs_table(results, audits),
        audit.sources_table(results),
        tuning_table(results.tunings),
    ]
    return Report(
        results=results,
        columns=columns,
        summary=_summary(results),
        command=shlex.join(("lm-ablate", *results.command)),
        tables={table.name: table for table in found if table and table.rows},
        health=health,
        flagged=flagged,
        confounds=[f"{a.contrast.label}: {' '.join(a.warnings)}" for a in audits if a.warnings],
        confounded=confounded,
        notes=_notes(results) + _method_notes(columns),
    )


def _summary(results: StudyResults) -> str:
    parts = [wording.counted(len(results.arms), "arm")]
    if counts := sorted({len(arm.seeds) for arm in results.arms}):
        fewest = f"{counts[0]} to " if len(counts) > 1 else ""
        parts.append(f"{fewest}{wording.counted(counts[-1], 'seed')}")
    if len(results.arms) > 1:
        parts.append(f"{audit.HELD[results.hold]} held equal")
    if results.holes:
        parts.append(f"INCOMPLETE: {wording.counted(len(results.holes), 'stage')} without a result")
    return ", ".join(parts)


def _notes(results: StudyResults) -> list[str]:
    names = [arm.name for arm in results.arms]
    notes = list(results.notes)
    arms_of_note = defaultdict(list)
    for arm in results.arms:
        for note in arm.notes:
            arms_of_note[note].append(arm.name)
    notes += [f"{wording.arm_list(arms, names)}: {note}" for note, arms in arms_of_note.items()]
    for info in results.evals:
        notes += [f"{info.title}: {note}" for note in info.notes]
        if info.finetune_seeds > 1:
            notes.append(
                f"{info.title}: each seed is a mean of {info.finetune_seeds} fine-tunings."
            )
        runs = [run for run in results.measurements if run.eval == info.name]
        for note in sorted({note for run in runs for note in run.notes} - set(info.notes)):
            arms = {run.arm for run in runs if note in run.notes}
            everyone = arms == {run.arm for run in runs}
            where = "" if everyone else f" ({wording.arm_list(arms, names)})"
            notes.append(f"{info.title}{where}: {note}")
    return list(dict.fromkeys(notes))


def _method_notes(columns: Sequence[Column]) -> list[str]:
    """Say where an interval departs from the pooled seed variance, since it looks out of line."""
    reasons = {
        "own": "the arms' seeds vary too unequally to pool, so these use their own variance",
        "paired": "these arms share their pre-trained models, so their seeds are paired",
    }
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for column in columns:
        for effect in column.differences:
            if effect.interval and effect.interval.method in reasons:
                key = wording.column_name(column), effect.interval.method
                places[key].append(effect.contrast.label)
    return [
        f"{name}: {reasons[method]}: {'; '.join(labels)}."
        for (name, method), labels in places.items()
    ]
