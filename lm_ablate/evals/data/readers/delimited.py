"""TSV and CSV files, whose quotes may enclose cells or be part of the text."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from lm_ablate.errors import InputError
from lm_ablate.text.reading.files import MAX_LINE_CHARS

_DELIMITERS = "\t,;|"
LINES_ABOVE_HEADER = 50
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_ANNOTATOR_COLUMN = re.compile(r"label\d")

Records = Iterator[tuple[int, list[str]]]  # The line on which each starts, and its cells.


def column_name(name: str) -> str:
    """The same for `gold_label`, `Gold Label` and `goldLabel`."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass
class DelimitedFile:
    path: Path
    lines: Callable[[], Iterator[str]]  # Read afresh for each pass, since a file may be large.
    delimiter: str
    header_line: int
    header: list[str]

    @classmethod
    def find(
        cls, path: Path, lines: Callable[[], Iterator[str]], anchors: Collection[str]
    ) -> "DelimitedFile | None":
        """The header is the first line that has one of `anchors` among two or more cells."""
        csv.field_size_limit(MAX_LINE_CHARS)
        for number, line in enumerate(islice(lines(), LINES_ABOVE_HEADER), 1):
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                names = [column_name(cell) for cell in cells]
                if sum(map(bool, names)) > 1 and any(name in anchors for name in names):
                    return cls(path, lines, delimiter, number, _without_empty_end(names))
        return None

    def records(self, quotes: str, key: str) -> Records:
        """Rows as wide as the header."""
        if quotes == "auto":
            quotes = self._quoting(key)
        for number, cells in self._csv() if quotes == "csv" else self._literal():
            if (fitted := self._fit(cells)) is None:
                raise InputError(
                    f"{self.path}, line {number}: {len(cells)} cell(s), but the header on line "
                    f"{self.header_line} has {len(self.header)}. A cell that holds a line break "
                    f"or {self.delimiter!r} must be in double quotes."
                )
            yield number, fitted

    def _quoting(self, key: str) -> str:
        quoted = well_formed = 0
        lines_are_rows = True
        for _, cells in self._literal():
            lines_are_rows = lines_are_rows and self._fit(cells) is not None
            with_quotes = [cell.strip() for cell in cells if '"' in cell]
            quoted += len(with_quotes)
            well_formed += sum(bool(_QUOTED_CELL.fullmatch(cell)) for cell in with_quotes)
        if quoted == well_formed:
            return "csv" if quoted else "literal"
        if not lines_are_rows:
            return "csv" if self._is_csv() or self.delimiter != "\t" else "literal"
        if self.delimiter == "\t" or not self._is_csv():
            return "literal"  # As in GLUE, where a quote is often never closed.
        for (line, _), (other, _) in zip(self._literal(), [*self._csv(), (0, [])], strict=False):
            if line != other:
                raise InputError(
                    f"{self.path}, line {line}: this is either a row, or the rest of a quoted "
                    f"cell from above. Set {key}.quotes to literal or to csv."
                )
        return "csv"

    def _is_csv(self) -> bool:
        try:
            return all(self._fit(cells) is not None for _, cells in self._csv())
        except InputError:
            return False

    def _literal(self) -> Records:
        for number, line in enumerate(self._body(), self.header_line + 1):
            if self._is_row(cells := line.rstrip("\n").split(self.delimiter)):
                yield number, cells

    def _csv(self) -> Records:
        # Spaces after the last closing quote would make the strict reader fail.
        body = (re.sub(r'(?<=") +$', "", line) for line in self._body())
        reader = csv.reader(body, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        number = self.header_line + 1
        try:
            for cells in reader:
                if self._is_row(cells):
                    yield number, cells
                number = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {number}: a quote is not closed at the end of its cell. "
                'Inside a quoted cell, write a quote as "".'
            ) from error

    def _body(self) -> Iterator[str]:
        return islice(self.lines(), self.header_line, None)

    def _is_row(self, cells: list[str]) -> bool:
        """Not empty, and not the header again, as in files that were joined."""
        if not any(cell.strip() for cell in cells):
            return False
        pairs = zip(reversed(cells[: len(self.header)]), reversed(self.header), strict=False)
        return len(cells) < len(self.header) or any(column_name(c) != name for c, name in pairs)

    def _fit(self, cells: list[str]) -> list[str] | None:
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


def _without_empty_end(cells: list[str]) -> list[str]:
    stop = len(cells)
    while stop and not cells[stop - 1].strip():
        stop -= 1
    return cells[:stop]
