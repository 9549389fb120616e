"""A paper's numbers beside ours, and whether its differences point the same way."""

import statistics
from collections.abc import Sequence

from lm_ablate.report import wording
from lm_ablate.report.layout import Cell, Table
from lm_ablate.report.sections.tables import column_header
from lm_ablate.report.stats.analysis import Column, Effect
from lm_ablate.study_results import ORACLE, ORACLE_THRESHOLD, OTHER_DATA, Published, StudyResults

_THEIR_WAY, _FLATTERED = "↳ the paper's way", "*"


def published_table(results: StudyResults, columns: Sequence[Column]) -> Table | None:
    paper = results.published
    if paper is None:
        return None
    shown = [c for c in columns if any(c.key in scores for scores in paper.scores.values())]
    shown = [column for column in shown if not column.eval.title.endswith(OTHER_DATA)]
    if not shown:
        return None
    rows = []
    for arm in results.arms:
        if arm.name in paper.scores:
            compared = [effect.contrast for effect in _effects_of(paper, arm.name, shown[0])]
            label = Cell(arm.name, tuple(f"vs {contrast.against}" for contrast in compared))
            rows.append([label, *(_cell(paper, arm.name, column) for column in shown)])
            ways = [_their_way(paper, results, arm.name, column) for column in shown]
            if any(ways):
                rows.append([Cell(_THEIR_WAY, tone="muted"), *map(Cell, ways)])
    legend = [
        f"Ours / published ({paper.source}). Below each score: the differences from the baseline, "
        "and whether their signs are the same or opposite. ? Our difference is not resolved, so "
        "its sign may be chance."
    ]
    if any(row[0].main == _THEIR_WAY for row in rows):
        legend.append(
            f"{_THEIR_WAY}: the {'median' if paper.median else 'mean'} of our runs. Where marked "
            f"{_FLATTERED}, the scored split made the choices, which flatters."
        )
    title = "Beside the published numbers"
    header = column_header("Arm", shown)
    return Table("published", title, header, rows, legend, _notices(paper, shown))


def _notices(paper: Published, columns: Sequence[Column]) -> list[str]:
    reasons = list(paper.differences)
    other = dict.fromkeys(c.eval.title for c in columns if not c.eval.is_published_data)
    if other:
        reasons.append(f"Scored on other data than the paper's: {', '.join(other)}.")
    lead = "This is not the paper's experiment, so the scores are not expected to match."
    return [" ".join([lead, *reasons])] if reasons else []


def _effects_of(paper: Published, arm: str, column: Column) -> list[Effect]:
    own = (effect for effect in column.differences if effect.contrast.subject == arm)
    return [effect for effect in own if effect.contrast.against in paper.scores]


def _cell(paper: Published, arm: str, column: Column) -> Cell:
    sample, theirs = column.samples.get(arm), paper.scores[arm].get(column.key)
    ours = wording.score(sample.mean, column.measure) if sample else wording.ABSENT
    published = wording.ABSENT if theirs is None else wording.score(theirs, column.measure)
    effects = _effects_of(paper, arm, column)
    return Cell(f"{ours} / {published}", tuple(_signs(paper, e, column) for e in effects))


def _their_way(paper: Published, results: StudyResults, arm: str, column: Column) -> str:
    """Empty if it is our way too."""
    runs = [run.scores for run in results.measured(arm, column.eval.name)]
    for suffix in (ORACLE, ORACLE_THRESHOLD, *[""] * paper.median):
        if scores := [s for run in runs if (s := run.get(column.metric + suffix)) is not None]:
            summary = statistics.median(scores) if paper.median else statistics.fmean(scores)
            return wording.score(summary, column.measure) + _FLATTERED * bool(suffix)
    return ""


def _signs(paper: Published, effect: Effect, column: Column) -> str:
    new = paper.scores[effect.contrast.subject].get(column.key)
    old = paper.scores[effect.contrast.against].get(column.key)
    theirs = None if new is None or old is None else new - old
    text = " / ".join(
        wording.ABSENT if value is None else wording.score(value, column.measure, signed=True)
        for value in (effect.difference, theirs)
    )
    if theirs is None or effect.difference is None:
        return text
    if min(abs(theirs), abs(effect.difference)) < 1e-9:
        return f"{text} tie"
    agreement = "same" if (theirs > 0) == (effect.difference > 0) else "opposite"
    return f"{text} {agreement}{'' if effect.verdict.resolved else '?'}"
