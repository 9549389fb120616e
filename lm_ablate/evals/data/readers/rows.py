"""A task's file, in any format, as rows that know their file and line."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

from lm_ablate.errors import InputError
from lm_ablate.evals.data.groups import text_id
from lm_ablate.evals.data.readers.delimited import (
    MAX_ROW_CHARS,
    DelimitedFile,
    column_name,
    find_table,
    missing_column_advice,
    title_lines,
)
from lm_ablate.evals.data.split_files import subset_in
from lm_ablate.evals.options import RowData, TaskData
from lm_ablate.text.reading.files import (
    MAX_LINE_CHARS,
    content_suffix,
    is_binary,
    is_parquet,
    read_lines,
)
from lm_ablate.text.reading.records import JsonReader, ParquetReader

_JSON_START = re.compile(r'\s*(\{\s*("|$)|\[\s*(\{|$|\[\s*(["[]|$)))')
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NUMBER = re.compile(r"[+-]?\d{1,18}([.,]0*|(\.\d+)?[eE]\+?\d{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_METADATA_KEYS = {"header", "meta", "metadata", "info", "version", "dataset", "split", "format"}
_LINE_END = re.compile("\r\n?")
_LABEL_OPTIONS = ("label_column", "answer_column")
ID_COLUMNS = {"", "id", "idx", "index", "unnamed0", "indexlevel0"}
# Columns of published data sets that are no input: ids, parses and single annotators' labels.
_BOOKKEEPING = re.compile(r"(q|u|pair|prompt|caption|example|question)id\d?|.*parse|label\d")
_REPEATED = object()  # Stands for the cells of two columns with one name.

SEVERAL_LABELS = "Examples with several labels are not supported."

_cached_column_name = lru_cache(4096)(column_name)


class MissingLabels(InputError):
    """Kept apart from other errors, since a published test file often has no labels.

    `advice` is what to do if the file does have them.
    """

    def __init__(self, place: str, cause: str, advice: str = "") -> None:
        super().__init__(f"{place}: {cause} {advice}".rstrip())
        self.place, self.cause = place, cause


@dataclass(slots=True)
class Row:
    place: str  # File and line, for messages.
    cells: dict[str, Any]  # By `column_name`.

    @classmethod
    def of(cls, place: str, value: Any) -> "Row":
        if not isinstance(value, dict):
            raise InputError(f"{place}: expected an object, but found {str(value)[:40]!r}.")
        return cls.paired(
            place, [_cached_column_name(name) for name in value], list(value.values())
        )

    @classmethod
    def by_position(cls, place: str, values: list[Any]) -> "Row":
        return cls(place, {str(number): value for number, value in enumerate(values, 1)})

    @classmethod
    def paired(cls, place: str, names: list[str], values: Sequence[Any]) -> "Row":
        cells = dict(zip(names, values, strict=True))
        if len(cells) < len(names):
            cells |= {name: _REPEATED for name in cells if names.count(name) > 1}
        return cls(place, cells)

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def has(self, column: str) -> bool:
        value = self.cells.get(column)
        return value is not None and value == value  # pandas writes NaN for an empty cell.

    def value(self, column: str) -> Any:
        if not self.has(column):
            raise self.error(f"there is no value for '{column}'.")
        if self.cells[column] is _REPEATED:
            raise self.error(f"two columns are named '{column}'.")
        return self.cells[column]

    def items(self, column: str) -> list[Any]:
        if not isinstance(value := self.value(column), list):
            raise self.error(f"'{column}' must be a list.")
        return value

    def raw_text(self, column: str) -> str:
        return self.as_text(self.value(column), column)

    def text(self, column: str) -> str:
        return tidied(self.raw_text(column))

    def label(self, column: str) -> str:
        """A label or an answer, on one line. A list may hold one."""
        value = self.value(column) if self.has(column) else []
        values = value if isinstance(value, list) else [value]
        if len(values) > 1:
            raise self.error(f"'{column}' is {str(value)[:40]}. {SEVERAL_LABELS}")
        if not self.has(column):
            raise MissingLabels(self.place, f"there is no value for '{column}'.")
        label = " ".join(self.as_text(values[0], column).split()) if values else ""
        if not label:
            raise MissingLabels(self.place, f"the {column} is empty.")
        return label

    def number(self, column: str, what: str) -> float:
        text = self.label(column)
        try:
            number = float(unicodedata.normalize("NFKC", text).replace(",", ".").replace("−", "-"))
        except ValueError:
            number = math.nan
        if not math.isfinite(number):
            raise self.error(f"the {what} {text!r} is not a number.")
        return number

    def optional_text(self, *columns: str) -> str:
        return next((self.text(column) for column in columns if self.has(column)), "")

    def as_text(self, value: Any, column: str) -> str:
        if not isinstance(value, str | int | float):
            raise self.error(f"'{column}' must be text, but is {str(value)[:40]}.")
        text = str(value)
        # JSON can spell half of an emoji, which no tokenizer accepts.
        return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)

    def first_of(self, *columns: str) -> str | None:
        return next((column for column in columns if column in self.cells), None)


@dataclass(frozen=True)
class Field:
    """A column that the user may name by `option`, and that otherwise has a customary name."""

    option: str
    given: str | None
    customary: Sequence[str]
    decisive: int = 0  # The first so many names win, even if a row has a later one too.

    @cached_property
    def names(self) -> list[str]:
        return [
            _cached_column_name(name) for name in ([self.given] if self.given else self.customary)
        ]

    def within(self, row: Row, key: str) -> str:
        """The name that this column has in the row. `key` is `evals.NAME`, for messages."""
        if found := self.if_within(row, key):
            return found
        raise self.absence(row.place, key, f"The columns are: {', '.join(row.cells)}.")

    def if_within(self, row: Row, key: str) -> str | None:
        if not (found := [name for name in self.names if name in row.cells]):
            return None
        if len(found) > 1 and self.option and found[0] not in self.names[: self.decisive]:
            differing = [name for name in found if row.cells[name] != row.cells[found[0]]]
            if differing:
                what = self.option.removesuffix("_column")
                raise row.error(
                    f"the {what} may be {' or '.join([found[0], *differing])}. "
                    f"Set {key}.{self.option}."
                )
        return found[0]

    def absence(self, place: str, key: str, advice: str) -> InputError:
        names = [self.given] if self.given else self.customary
        cause = f"no column is named {' or '.join(map(repr, names))}."
        if self.option:
            advice = f"Set {key}.{self.option}. {advice}"
        if self.option in _LABEL_OPTIONS:
            return MissingLabels(place, cause, advice)
        return InputError(f"{place}: {cause} {advice}")


@dataclass
class ReadingLog:
    """What a task's readers found and chose, for the user. The dicts are ordered sets."""

    notes: dict[str, None] = field(default_factory=dict)
    choices: dict[str, None] = field(default_factory=dict)
    guessed_headers: set[Path] = field(default_factory=set)
    unread: dict[str, None] = field(default_factory=dict)  # Columns that hold something.

    def note(self, text: str) -> None:
        self.notes[text] = None

    def note_unread(self, row: Row, read: Iterable[str | None]) -> None:
        for name in row.cells.keys() - self.unread.keys() - ID_COLUMNS - set(read):
            if row.has(name) and row.cells[name] != "" and not _BOOKKEEPING.fullmatch(name):
                self.unread[name] = None

    def choose(self, what: str, *choices: str | None) -> None:
        self.choices[f"{what}: {', '.join(filter(None, choices)) or 'none'}"] = None


@dataclass(frozen=True)
class Source:
    """One of a task's files."""

    path: Path
    name: str  # Within the task's folder.
    key: str  # `evals.NAME`
    data: TaskData
    answers: Path | None = None  # A file beside it that may hold its answers.
    log: ReadingLog = field(default_factory=ReadingLog, compare=False)

    @property
    def subset(self) -> str:
        return subset_in(self.name, self.data)

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each line's place, for messages, and its text without the line end."""
        if is_binary(self.path, self.data.encoding):
            raise InputError(f"{self.path} is not text{self._utf16_hint}")
        lines = enumerate(self._lines_of_at_most(MAX_ROW_CHARS), 1)
        return ((f"{self.path}, line {number}", line.rstrip("\n")) for number, line in lines)

    def _line_parts(self) -> Iterator[str]:
        """Lines, of which those too long for a row come in several parts."""
        return read_lines(self.path, self.data.encoding, self.key, MAX_ROW_CHARS + 1)

    def _lines_of_at_most(self, limit: int) -> Iterator[str]:
        number, length = 1, 0
        for part in self._line_parts():
            ends_line = part.endswith("\n")
            length += len(part) - 1 if ends_line else len(part)
            if length > limit:
                raise InputError(
                    f"{self.path}, line {number}: this line has over {limit:,} characters, which "
                    "is the most that a task's file may have."
                )
            yield part
            if ends_line:
                number, length = number + 1, 0

    @property
    def _utf16_hint(self) -> str:
        return f". If it is UTF-16 without a byte-order mark, set {self.key}.encoding=utf-16-le."

    def rows(self, anchor: Field) -> Iterator[Row]:
        """A table's header is recognised by the `anchor` column."""
        if (rows := self.rows_if_any(anchor)) is not None:
            return rows
        if isinstance(self.data, RowData):
            advice = missing_column_advice(self._delimited_file(anchor), anchor.option)
        else:  # It has no `header` to suggest.
            advice = f"The file starts with {self._first_line().strip()[:80]!r}."
        raise anchor.absence(str(self.path), self.key, advice)

    def rows_if_any(self, anchor: Field) -> Iterator[Row] | None:
        """None if it is a text file that is no table, or has no `anchor` column."""
        if is_parquet(self.path):
            self.log.choose("Format", "Parquet")
            return self._parquet_rows()
        if is_binary(self.path, self.data.encoding):
            raise InputError(f"{self.path} is not text, nor Parquet{self._utf16_hint}")
        if not any(map(str.strip, self._line_parts())):
            return iter(())
        if self._is_json():
            self.log.choose("Format", "JSON")
            return self._json_rows(anchor)
        header = getattr(self.data, "header", None)
        table = find_table(self._delimited_file(anchor), anchor.names, header)
        return None if table is None else self.rows_of(table)

    def table_without_header(self) -> DelimitedFile | None:
        """The file as a table whose columns go by position, if it can be read so."""
        if is_binary(self.path, self.data.encoding) or self._is_json():
            return None
        return self._delimited_file(Field("", None, ())).without_header()

    def _is_json(self) -> bool:
        first = self._first_line()
        return content_suffix(self.path) in _JSON_SUFFIXES or bool(_JSON_START.match(first))

    def _first_line(self) -> str:
        """The first that is not blank."""
        return next(filter(str.strip, self._line_parts()), "")

    def rows_of(self, table: DelimitedFile) -> Iterator[Row]:
        self._note_format(table)
        return (
            Row.paired(f"{self.path}, line {number}", table.header, cells)
            for number, cells in table.records(self.data.quotes)
        )

    def _delimited_file(self, anchor: Field) -> DelimitedFile:
        lines = partial(self._lines_of_at_most, MAX_ROW_CHARS)
        delimiter = getattr(self.data, "delimiter", None) or ""
        return DelimitedFile(self.path, self.key, lines, delimiter, anchor.given == "2")

    def _note_format(self, table: DelimitedFile) -> None:
        header = "a header" if table.header_line else "no header"
        self.log.choose("Format", f"a table cut at {table.delimiter!r}", f"with {header}")
        if count := len(title_lines(table)):
            self.log.note(f"{count} line(s) above the header of {self.name} are left out.")
        if table.header_line and getattr(self.data, "header", None) is None:
            self.log.guessed_headers.add(self.path)

    def _parquet_rows(self) -> Iterator[Row]:
        table = ParquetReader(self.path)
        names = [column_name(name) for name in table.columns]
        for place, cells in table.rows():
            yield Row.paired(place, names, cells)

    def _json_rows(self, anchor: Field) -> Iterator[Row]:
        """A row is an object, or a list of cells. Lists may follow one that names the columns."""
        items = self._json_items()
        if (first := next(items, None)) is None:
            return
        names, header = _names_in(first[1]), getattr(self.data, "header", None)
        is_named = not anchor.names[0].isdecimal() and not set(anchor.names).isdisjoint(names)
        has_header = is_named if header is None else bool(header and names)
        if not has_header:
            names, items = [], chain([first], items)
        elif header is None:
            self.log.guessed_headers.add(self.path)
        for place, value in items:
            if not isinstance(value, list):
                yield Row.of(place, value)
            elif not names:
                yield Row.by_position(place, value)
            elif len(value) == len(names):
                yield Row.paired(place, names, value)
            else:
                raise InputError(f"{place}: {len(value)} cell(s), and {len(names)} are named.")

    def _json_items(self) -> Iterator[tuple[str, Any]]:
        """One row after another, whether on a line each or not, or a list of them."""
        # One line may be a whole data set, so it may be longer than a table's.
        reader = JsonReader(self.path, self._lines_of_at_most(MAX_LINE_CHARS))
        is_first = True
        while reader.peek():
            line, value = reader.line, reader.value()
            is_whole_file = is_first and not reader.peek()
            is_first = False
            if isinstance(value, dict) and isinstance(value.get("data"), list):
                if _names_in(value.get("columns")):  # As pandas' `orient="split"` writes it.
                    yield f"{self.path}, line {line}", value["columns"]
                value = value["data"]
            elif isinstance(value, dict) and value and value.keys() <= _METADATA_KEYS:
                self.log.note(f"Line {line} of {self.name} is about the file, and is left out.")
                continue
            if _holds_rows(value, is_whole_file):
                for number, item in enumerate(value, 1):
                    yield f"{self.path}, item {number}", item
            else:
                yield f"{self.path}, line {line}", value


def _holds_rows(value: Any, is_whole_file: bool) -> bool:
    """A list on one of several lines is itself a row, unless it holds only objects."""
    if not isinstance(value, list):
        return False
    if all(isinstance(item, dict) for item in value):
        return True
    return is_whole_file and (isinstance(value[0], dict) or isinstance(value[-1], list))


def _names_in(value: Any) -> list[str]:
    """The column names, if this JSON value could be a header."""
    if isinstance(value, list) and all(isinstance(cell, str) for cell in value):
        return [column_name(cell) for cell in value]
    return []


def column_names(*written: str | None) -> list[str]:
    """The names by which a row knows the columns that settings give. Unset ones are left out."""
    return [_cached_column_name(name) for name in written if name]


def tidied(text: str) -> str:
    """A cell's padding goes, and line ends are normalised. All other white space is text."""
    return _LINE_END.sub("\n", text.strip())


def group_of(text: str) -> str:
    """A passage's id. Copies that differ only in white space get the same."""
    return text_id(" ".join(text.split()))


def refuse_unclear_commas(written: Sequence[tuple[str, str]]) -> None:
    """`1,250` is read as 1.25 only if another number shows that the comma is a decimal one.

    `written` has a column's numbers as they are written, each with its place.
    """
    with_comma = [(text, place) for text, place in written if "," in text]
    if 0 < len(with_comma) < len(written) and all(
        _THOUSANDS.fullmatch(text) for text, _ in with_comma
    ):
        text, place = with_comma[0]
        raise InputError(
            f"{place}: the comma in {text} may mark thousands or decimals. Save the numbers with a "
            "decimal point, and without a mark for thousands."
        )


def whole_number(text: str) -> int | None:
    """1 for `1`, for a spreadsheet's `1.0` or `1,0`, and for NumPy's `1.000e+00`."""
    if not _NUMBER.fullmatch(text := text.strip()):
        return None
    number = Decimal(text.replace(",", "."))
    return int(number) if number == int(number) else None


def given_group(row: Row, column: str | None, key: str) -> str | None:
    if column is None:
        return None
    if not (group := row.text(Field("group_column", column, ()).within(row, key))):
        raise row.error(f"there is no value for '{column}'.")
    return group
