"""TSV and CSV files: their separator, their header if they have one, and their rows.

Where a line could be a header or data, the user is asked, so that no row is ever lost as a header.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from lm_ablate.errors import InputError

_DELIMITERS = ("\t", ",", ";", "|")
_LONG_DELIMITERS = ("|||", "_!_", "+++$+++", "::")
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
LINES_ABOVE_HEADER = 50
MAX_ROW_CHARS = 10_000_000  # Parsing takes several times a row's size in memory.
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_NUMBER = re.compile(r"[+-]?[\d.,]+")
_MAX_NAME_CHARS = 40
_ANNOTATOR_COLUMN = re.compile(r"label\d")

Records = Iterator[tuple[int, list[str]]]  # The line on which each starts, and its cells.


class _UnclosedQuote(InputError):
    pass


def column_name(name: str) -> str:
    """The same for `gold_label`, `Gold Label` and `goldLabel`."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass
class DelimitedFile:
    path: Path
    key: str  # `evals.NAME`
    lines: Callable[[], Iterator[str]]  # Read afresh for each pass, since a file may be large.
    delimiter: str = ""  # Empty while unknown.
    label_is_last: bool = False  # With `space`, a line is cut once: at its last space, or first.
    header_line: int = 0  # 0 for none.
    header: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        csv.field_size_limit(MAX_ROW_CHARS)
        self.delimiter = _DELIMITER_NAMES.get(self.delimiter, self.delimiter)

    def with_header(self, anchors: Collection[str]) -> "DelimitedFile | None":
        """The header is the first line that has one of `anchors` among two or more cells."""
        for number, line in enumerate(islice(self.lines(), LINES_ABOVE_HEADER), 1):
            for table in self._candidates(_DELIMITERS + _LONG_DELIMITERS):
                names = [column_name(cell) for cell in table.cells_of(line)]
                if sum(map(bool, names)) > 1 and any(name in anchors for name in names):
                    return replace(table, header_line=number, header=_without_empty_end(names))
        return None

    def without_header(self) -> "DelimitedFile | None":
        """By the separator that gives most of the first lines one width. Columns count from 1."""
        fits = []
        for table in self._candidates((_DELIMITERS[0], *_LONG_DELIMITERS, *_DELIMITERS[1:])):
            fraction, width = max(table._commonest_width(is_quoted) for is_quoted in (False, True))
            if fraction > 0.5 or (self.delimiter and width > 1):
                fits.append((fraction, replace(table, header=[str(n + 1) for n in range(width)])))
        highest = max((fraction for fraction, _ in fits), default=0.0)
        best = [table for fraction, table in fits if fraction == highest]
        if len(best) > 1 and best[0].delimiter in _DELIMITERS[1:]:
            marks = " or ".join(repr(table.delimiter) for table in best)
            raise InputError(f"{self.path} may be cut at {marks}. Set {self.key}.delimiter.")
        return next(iter(best), None)

    def cells_of(self, line: str) -> list[str]:
        return next(self._reader([line], True, strict=False), [])

    def first_rows(self) -> list[list[str]]:
        """Its first rows, with quotes read in the way that makes more of them fit the header."""
        readings = [self._first_rows(is_quoted) for is_quoted in (True, False)]
        fitted = max(
            ([self._fit_to_header(cells) for cells in rows] for rows in readings),
            key=lambda rows: (len(rows) - rows.count(None)) / max(len(rows), 1),
        )
        return [cells or [""] for cells in fitted]

    def records(self, quotes: str) -> Records:
        """Rows as wide as the header."""
        is_quoted = self._has_quoted_cells() if quotes == "auto" else quotes == "csv"
        for number, cells in self._parsed(is_quoted):
            if (fitted := self._fit_to_header(cells)) is None:
                other = (
                    f"the header on line {self.header_line} has"
                    if self.header_line
                    else "most have"
                )
                raise InputError(
                    f"{self.path}, line {number}: {len(cells)} cell(s), but {other} "
                    f"{len(self.header)}. A cell that holds a line break or {self.delimiter!r} "
                    f"must be in double quotes. For another separator, set {self.key}.delimiter."
                )
            yield number, fitted

    def _candidates(self, delimiters: Iterable[str]) -> list["DelimitedFile"]:
        return [self] if self.delimiter else [replace(self, delimiter=each) for each in delimiters]

    def _first_rows(self, is_quoted: bool) -> list[list[str]]:
        try:
            return [cells for _, cells in islice(self._parsed(is_quoted), LINES_ABOVE_HEADER)]
        except _UnclosedQuote:
            return []

    def _commonest_width(self, is_quoted: bool) -> tuple[float, int]:
        """The fraction of the first rows that have the commonest width, and that width."""
        rows = self._first_rows(is_quoted)
        if not rows:
            return 0.0, 0
        width, count = Counter(map(len, rows)).most_common(1)[0]
        filled = max(len(_without_empty_end(cells)) for cells in rows if len(cells) == width)
        fraction = count / len(rows) if filled > 1 else 0.0
        return fraction, filled

    def _has_quoted_cells(self) -> bool:
        """Whether quotes enclose cells. In GLUE's files they are text, and often never closed."""
        if not any('"' in line for line in self._body()):
            return False
        literal, quoted = self._row_start_lines(False), self._row_start_lines(True)
        if literal is None:
            return quoted is not None or self.delimiter != "\t"
        if quoted is None:
            return False
        if self.delimiter == "\t":
            cells = (cell.strip() for _, row in self._parsed(False) for cell in row if '"' in cell)
            return all(map(_QUOTED_CELL.fullmatch, cells))
        if doubtful := literal - quoted:
            raise InputError(
                f"{self.path}, line {min(doubtful)}: this is either a row, or the rest of a quoted "
                f"cell from above. Set {self.key}.quotes to literal or to csv."
            )
        return True

    def _row_start_lines(self, is_quoted: bool) -> set[int] | None:
        """The lines on which rows start, or None unless all rows fit the header."""
        with suppress(_UnclosedQuote):
            fits = {
                number: self._fit_to_header(cells) is not None
                for number, cells in self._parsed(is_quoted)
            }
            return set(fits) if all(fits.values()) else None
        return None

    def _parsed(self, is_quoted: bool) -> Records:
        reader, number = self._reader(self._body(), is_quoted), self.header_line + 1
        try:
            for cells in reader:
                if self._is_row(cells):
                    yield number, cells
                number = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise _UnclosedQuote(
                f"{self.path}, line {number}: a quote is not closed at the end of its cell. Inside "
                'a quoted cell, write a quote as "". If quotes are text, set '
                f"{self.key}.quotes=literal."
            ) from error

    def _reader(self, lines: Iterable[str], is_quoted: bool, strict: bool = True) -> Any:
        delimiter = self.delimiter
        if delimiter == " ":
            cut = str.rsplit if self.label_is_last else str.split
            lines, delimiter = ("\x1f".join(cut(line.strip(), None, 1)) for line in lines), "\x1f"
        return _csv_reader(lines, delimiter, is_quoted, strict)

    def _body(self) -> Iterator[str]:
        return islice(self.lines(), self.header_line, None)

    def _is_row(self, cells: list[str]) -> bool:
        """Not empty, and not the header again, as in files that were joined."""
        if not any(cell.strip() for cell in cells):
            return False
        if not self.header_line or len(cells) < len(self.header):
            return True
        pairs = zip(reversed(cells[: len(self.header)]), reversed(self.header), strict=False)
        return any(column_name(cell) != name for cell, name in pairs)

    def _fit_to_header(self, cells: list[str]) -> list[str] | None:
        """The cells, as many as the header has, or None if they do not fit it."""
        width = len(self.header)
        if len(cells) == width:
            return cells
        filled = _without_empty_end(cells)
        if self.header[-1] == "goldlabel" and _ANNOTATOR_COLUMN.fullmatch(self.header[-2]):
            # MNLI and SNLI have a varying number of annotators' labels before the last cell.
            first = next(i for i, name in enumerate(self.header) if _ANNOTATOR_COLUMN.match(name))
            if len(filled) > first:
                return filled[:first] + [""] * (width - first - 1) + filled[-1:]
        return cells[:width] if len(filled) <= width < len(cells) else None


def cut_line(line: str, delimiter: str) -> list[str]:
    """The cells of a line that stands alone. Unlike in a table, `space` cuts at every space."""
    delimiter = _DELIMITER_NAMES.get(delimiter, delimiter)
    return next(_csv_reader([line], delimiter, is_quoted=True, strict=False), [])


def _csv_reader(lines: Iterable[str], delimiter: str, is_quoted: bool, strict: bool) -> Any:
    mark = delimiter
    if len(delimiter) > 1:  # `csv` takes only a single character.
        lines, mark = (line.replace(delimiter, "\x1f") for line in lines), "\x1f"
    if is_quoted:
        lines = _without_padding_after_quotes(lines)
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=mark, quoting=quoting, skipinitialspace=is_quoted, strict=strict
    )


def _without_padding_after_quotes(lines: Iterable[str]) -> Iterator[str]:
    """Spaces after a row's last closing quote would make the strict reader fail."""
    quotes = 0
    for line in lines:
        quotes += line.count('"')
        is_inside_cell = quotes % 2 and line.rstrip().endswith('""')
        yield line if is_inside_cell else re.sub(r'(?<=") +$', "", line)


def _without_empty_end(cells: list[str]) -> list[str]:
    stop = len(cells)
    while stop and not cells[stop - 1].strip():
        stop -= 1
    return cells[:stop]


def find_table(
    file: DelimitedFile, anchors: Sequence[str], header: bool | None
) -> DelimitedFile | None:
    """The file with its separator and its header found, or None if it is no such table.

    `anchors` are the names of a column that it must have, or that column's position.
    """
    if header is False:
        return file.without_header()
    if header is None and (table := _table_by_position(file, anchors)):
        return table
    if (table := file.with_header(anchors)) and header is None:
        _refuse_data_above(table, anchors)
    return table


def title_lines(table: DelimitedFile) -> list[str]:
    above = islice(table.lines(), max(table.header_line - 1, 0))
    return [line.strip() for line in above if any(map(str.isalnum, line))]


def missing_column_advice(file: DelimitedFile, option: str) -> str:
    """For a table in which the column of the key `option` was not found."""
    key, first = file.key, next(filter(str.strip, file.lines()))
    if (table := file.without_header()) is None:
        return (
            f"The file starts with {first.strip()[:80]!r}, and no separator cuts its lines alike. "
            f"Set {key}.delimiter, for example to `space`, and {key}.header=false if it has none."
        )
    cells = table.cells_of(first)
    if _looks_like_names(table):
        names = ", ".join(map(repr, cells))
        is_graded = option == "label_column" and "score" in map(str.casefold, cells)
        graded = f" For graded scores, set {key}.kind=regression." if is_graded else ""
        return f"The columns are: {names}.{graded} If that line is data, set {key}.header=false."
    listed = ", ".join(f"{number} {cell[:30]!r}" for number, cell in enumerate(cells, 1))
    return (
        f"It seems to have no header. If so, set {key}.header=false, and give {option} and the "
        f"other columns by position: {listed}."
    )


def _table_by_position(file: DelimitedFile, anchors: Sequence[str]) -> DelimitedFile | None:
    """The file as a table without a header, if the anchor is a position and not a name."""
    if not anchors[0].isdecimal() or (table := file.without_header()) is None:
        return None
    names = [column_name(each) for each in table.cells_of(next(filter(str.strip, file.lines())))]
    counted = "".join(names)
    is_numbered = counted.isdecimal() and counted in "0123456789" and anchors[0] in names
    if is_numbered or anchors[0] not in table.header:  # As pandas names columns, or by year.
        return None
    if _looks_like_names(table):
        if anchors[0] in names:
            return None
        raise InputError(
            f"{file.path} seems to start with a header. Name its columns, or if that line is data, "
            f"set {file.key}.header=false."
        )
    return table


def _looks_like_names(table: DelimitedFile) -> bool:
    """Whether the first line's cells are short, no numbers, and unlike all those below them."""
    lines = islice(filter(str.strip, table.lines()), 20 * LINES_ABOVE_HEADER)
    first, *rest = ([cell.strip() for cell in table.cells_of(line)] for line in lines)
    recurs = any(a == b != "" for row in rest for a, b in zip(first, row, strict=False))
    is_odd = any(len(cell) > _MAX_NAME_CHARS or _NUMBER.fullmatch(cell) for cell in first)
    return not (recurs or is_odd)


def _refuse_data_above(table: DelimitedFile, anchors: Sequence[str]) -> None:
    """A row that happens to hold a column's name would turn the rows above it into a title."""
    column = next(n for n, name in enumerate(table.header) if name in anchors)
    above = [table.cells_of(line) for line in title_lines(table)]
    values = {cells[column].strip() for cells in above if len(cells) >= len(table.header)} - {""}
    full = sum(len(cells) == len(table.header) > 2 and all(cells) for cells in above)
    below = (cells[column].strip() for _, cells in table.records("auto"))
    if full > 1 or (values and any(cell in values for cell in below)):
        raise InputError(
            f"{table.path}: line {table.header_line} reads like a header, but the lines above it "
            f"like data. If the file has no header, set {table.key}.header=false, and give its "
            f"columns by position, from 1. If those lines are a title, set {table.key}.header=true."
        )
