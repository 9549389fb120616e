"""The scores and differences as booktabs tables, to `\\input` into a paper."""

import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from lm_ablate.report.content import Report
from lm_ablate.report.layout import Cell, Table, split_table
from lm_ablate.report.sections.tables import scores_table
from lm_ablate.report.wording import one_line

# What fits the text block of the article class at \scriptsize, in characters and in lines.
_ROOM, _LINES_PER_FLOAT = 94, 52
_TABLES = ("differences", "grid", "slopes", "trends", "multipliers", "rungs")
_NEEDS = r"% Needs \usepackage{booktabs}, and for names in Chinese also CJKutf8 or xeCJK."
_REPLACEMENTS = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"{}`",
    "±": r"$\pm$",
    "×": r"$\times$",
    "↓": r"$\downarrow$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "▲": r"$\bigtriangleup$",
    "▼": r"$\bigtriangledown$",
    "−": "$-$",
    "–": "--",
}


def render_latex(report: Report) -> str:
    lines = [f"% {one_line(report.command)}", _NEEDS]
    for heading, items in ({"Findings": report.findings} | report.lists).items():
        lines += [f"% {heading}: {one_line(item)}" for item in items]
    tables = [scores_table(report.results, report.columns, report.flagged, medians=False)]
    tables += [report.tables[name] for name in _TABLES if name in report.tables]
    for table in tables:
        caption = f"{table.title}: {report.results.name} ({report.summary})."
        for index, parts in enumerate(_floats(table)):
            text = f"{table.title}, continued." if index else " ".join([caption, *table.legend])
            lines += ["", r"\begin{table}[tp]", r"\centering", rf"\caption{{{escape(text)}}}"]
            lines += [r"\scriptsize", r"\setlength{\tabcolsep}{3pt}"]
            for part in parts:
                lines += [r"\par\medskip", *_tabular(part)]
            lines.append(r"\end{table}")
    return "\n".join(lines) + "\n"


def escape(text: str) -> str:
    unjoined = re.split(r"(?<=-)(?=-)", one_line(text))  # Two hyphens would become a dash.
    return "{}".join("".join(_REPLACEMENTS.get(c, c) for c in part) for part in unjoined)


def _floats(table: Table) -> list[list[Table]]:
    floats: list[list[Table]] = []
    used = _LINES_PER_FLOAT
    for part in split_table(table, _ROOM):
        height = 2 + sum(max(len(c.stacked) for c in row) for row in (part.header, *part.rows))
        if used + height > _LINES_PER_FLOAT:
            floats.append([])
            used = 0
        floats[-1].append(part)
        used += height
    return floats


def _tabular(table: Table) -> Iterator[str]:
    yield rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    yield r"\toprule"
    yield from _row(table.header, numbers=False)
    yield r"\midrule"
    for index, row in enumerate(table.rows):
        if index and len(row[0].stacked) > 1:
            yield r"\addlinespace[2pt]"
        yield from _row(row, numbers=True)
    yield from (r"\bottomrule", r"\end{tabular}")


def _row(cells: Sequence[Cell], *, numbers: bool) -> Iterator[str]:
    label, *others = cells
    columns = [[(r"\quad " if i else "") + escape(line) for i, line in enumerate(label.stacked)]]
    for cell in others:
        lines = [escape(line.replace("-", "−") if numbers else line) for line in cell.stacked]
        if cell.has_a_verdict:
            lines[-1] = rf"\textbf{{{lines[-1]}}}"
        columns.append(lines)
    for first, *rest in zip_longest(*columns, fillvalue=""):
        # The braces keep a leading [ or * from being read as an option of the line above.
        yield " & ".join([f"{{{first}}}", *rest]) + r" \\"
