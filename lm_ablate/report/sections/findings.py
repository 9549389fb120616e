"""The few sentences with which a report opens."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from lm_ablate.report import wording
from lm_ablate.report.sections.health import Flag
from lm_ablate.report.sections.theory import theory_finding
from lm_ablate.report.stats.analysis import Column, Effect, Verdict
from lm_ablate.report.stats.estimate import FEWEST_SEEDS
from lm_ablate.report.stats.ladder import Climb, Ladder, Trend
from lm_ablate.study_results import StudyResults

WARNING = "Warning: "  # A study's note that starts so stands among the findings.
_MOST_COMPARISONS, _MOST_WARNINGS = 7, 3
_RELATIONS = {
    Verdict.BETTER: "better than",
    Verdict.WORSE: "worse than",
    Verdict.SAME: "the same as",
}
_WITHOUT_GROUNDS = (Verdict.STUCK, Verdict.NO_EXAMPLES, Verdict.SAME_RUNS)

Row = list[tuple[Column, Effect]]  # One comparison, in the columns where it has a difference.


def findings_of(
    results: StudyResults,
    columns: Sequence[Column],
    ladder: Ladder | None,
    health: Sequence[Flag],
    confounds: Mapping[tuple[str, str], str],
) -> list[str]:
    """Each leads with the primary column or the first, so that none is picked for its verdict."""
    controls = {arm.name for arm in results.arms if arm.is_control}
    rows = _rows(sorted(columns, key=lambda column: not column.is_primary))
    rows = [row for row in rows if controls.isdisjoint(row[0][1].contrast.weights)] or rows
    shown = rows[:_MOST_COMPARISONS]
    lines = [" ".join(_sentences(row, columns, ladder, confounds)) for row in shown]
    if more := len(rows) - len(shown):
        lines.append(f"The tables have {wording.counted(more, 'more comparison')}.")
    if results.theory:
        lines.insert(0, theory_finding(results, columns))
    elif not rows:
        is_alone = bool(columns) and not any(column.effects for column in columns)
        lines.append(
            "No arm is compared with another." if is_alone else "No comparison has a result."
        )
    return lines + [WARNING + text for text in _warnings(results, columns, shown, health)]


def _rows(columns: Sequence[Column]) -> list[Row]:
    """A grid is told by its main effects, in place of its many pairs."""
    rows: dict[str, Row] = defaultdict(list)
    for column in columns:
        main = [effect for effect in column.grid_effects if effect.contrast.kind == "main effect"]
        in_grid = {arm for effect in main for arm in effect.contrast.weights}
        pairs = [e for e in column.differences if not in_grid >= e.contrast.weights.keys()]
        for effect in main + pairs:
            has_grounds = effect.difference is not None and effect.verdict is not Verdict.SAME_RUNS
            rows[effect.contrast.label] += [(column, effect)] * has_grounds
    return list(filter(None, rows.values()))


def _sentences(
    row: Row,
    columns: Sequence[Column],
    ladder: Ladder | None,
    confounds: Mapping[tuple[str, str], str],
) -> Iterator[str]:
    (column, effect), *others = row
    yield _lead(column, effect, len(columns) > 1)
    if ladder and (climb := ladder.climb(effect.contrast, column)):
        yield from _worth(climb)
    names = defaultdict(list)
    for other, each in others:
        names[each.verdict if each.survives else None].append(wording.column_name(other))
    parts = [
        f"{'the ' * (verdict is Verdict.SAME)}{verdict} on {wording.listed(names[verdict])}"
        for verdict in _RELATIONS
        if verdict in names
    ]
    if parts:
        yield f"Corrected for the whole table, it is {'; '.join(parts)}."
    if confound := confounds.get((effect.contrast.subject, effect.contrast.against)):
        yield confound


def _lead(column: Column, effect: Effect, has_others: bool) -> str:
    assert effect.difference is not None
    arm, baseline, name = (
        effect.contrast.subject,
        effect.contrast.against,
        wording.column_name(column),
    )
    size = wording.score(effect.difference, column.measure, signed=True)
    size = f"{size} {wording.bounds(effect, column.measure)}".rstrip()
    if effect.verdict not in _RELATIONS:
        reason = f" ({effect.verdict})" * (effect.verdict in _WITHOUT_GROUNDS)
        return f"{arm} against {baseline} is open on {name}: {size}{reason}."
    within = f", within ±{column.margin:g}" * (effect.verdict is Verdict.SAME)
    is_frail = has_others and not (effect.survives or column.is_primary)
    doubt = ", though not once the whole table is corrected for" * is_frail
    return f"{arm} is {_RELATIONS[effect.verdict]} {baseline} on {name}: {size}{within}{doubt}."


def _worth(climb: Climb) -> Iterator[str]:
    if climb.trend is not Trend.UNRESOLVED:
        yield f"The gap {climb.trend} as compute grows."
    elif climb.change.interval:
        yield "How the gap changes with compute is unresolved."
    if climb.multiplier and (words := wording.multiple(climb.multiplier))[0] != "open":
        amount = " ".join(words).rstrip()
        yield f"{climb.contrast.against} needs {amount} the compute to match it."


def _warnings(
    results: StudyResults, columns: Sequence[Column], rows: Sequence[Row], health: Sequence[Flag]
) -> Iterator[str]:
    yield from (note.removeprefix(WARNING) for note in results.notes if note.startswith(WARNING))
    if results.holes:
        yield f"{wording.counted(len(results.holes), 'stage')} without a result may change this."
    if any(row[0][1].verdict is Verdict.FEW_SEEDS for row in rows):
        yield f"A verdict needs {FEWEST_SEEDS} seeds, so these differences may be noise."
    if floors := [wording.column_name(column) for column in columns if column.floor]:
        yield f"No arm gets off the floor on {wording.listed(floors)}."
    cited = [(c, e) for row in rows for n, (c, e) in enumerate(row) if e.survives or not n]
    cells = {(arm, column.key) for column, effect in cited for arm in effect.contrast.weights}
    names = {column.eval.title for column, _ in cited}
    texts = [flag.text for flag in health if _undermines(flag, cells, names)]
    yield from texts[:_MOST_WARNINGS]
    if more := len(texts[_MOST_WARNINGS:]):
        yield f"{wording.counted(more, 'more flag')} under Health."


def _undermines(flag: Flag, cells: Collection[tuple[str, str]], titles: Collection[str]) -> bool:
    if flag.kind in ("few groups", "pseudo", "rate", "few steps"):
        return any(title in flag.text for title in titles)
    return flag.kind == "one model" or any(
        cell in cells for cell in flag.cells + flag.cells_elsewhere
    )
