"""Multiple-choice questions, in RACE's layout or one to a row."""

import json
import re
import string
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from lm_ablate.errors import InputError
from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.groups import text_id
from lm_ablate.evals.data.readers.rows import Field, Row, Source, given_group, whole_number
from lm_ablate.evals.data.task_files import subset_in
from lm_ablate.evals.options import ANSWER_FORMATS, ChoiceData

LETTERS = string.ascii_uppercase
_OPTION_COLUMN = re.compile(r"(answer|option|choice|ending|)(\d+|[a-z])")
_PASSAGE_COLUMNS = ("article", "context", "passage", "paragraph")


class Answered(NamedTuple):
    example: Example
    answer: str  # As written.
    place: str

    def label(self, answer_format: str) -> int | None:
        options = [option.casefold() for option in self.example.texts[2:]]
        names = options if answer_format == "text" else list(LETTERS[: len(options)].casefold())
        if answer_format in ("text", "letter"):
            return names.index(answer) if (answer := self.answer.casefold()) in names else None
        if (number := whole_number(self.answer)) is None:
            return None
        label = number - (answer_format == "from_1")
        return label if 0 <= label < len(options) else None


def read_choice(sources: dict[str, list[Source]], data: ChoiceData) -> Reading:
    read = {
        split: [question for source in files for question in _read(source, data)]
        for split, files in sources.items()
    }
    questions = [question for each in read.values() for question in each]
    labels = _labels(questions, data, sources["test"][0].key)
    for question, label in zip(questions, labels, strict=True):
        question.example.label = label
    most = max((len(question.example.texts) - 2 for question in questions), default=0)
    splits = {split: [question.example for question in each] for split, each in read.items()}
    empty = sum(not question.example.texts[0] for question in questions)
    notes = [f"{empty:,} question(s) have an empty passage."] if empty else []
    return Reading(splits, notes, {"most_options": most})


def _read(source: Source, data: ChoiceData) -> Iterator[Answered]:
    key = source.key
    passages = Field("passage_column", data.passage_column, _PASSAGE_COLUMNS)
    questions = Field("question_column", data.question_column, ("question", "query"))
    answers = Field("answer_column", data.answer_column, ("answer", "label", "answer_key"))
    for row in chain.from_iterable(map(_questions, source.rows(questions))):
        passage = row.text(passages.within(row, key))
        options = _options(row, data, key)
        if not 2 <= len(options) <= len(LETTERS):
            raise row.error(f"there are {len(options)} option(s), and must be from 2 to 26.")
        texts = [passage, row.text(questions.within(row, key)), *options]
        group = text_id(passage or "\n".join(texts))
        article = given_group(row, data.group_column, key) or group
        # The hub's copy of RACE tells the level only by the name of the file that a row came from.
        subset = source.subset or subset_in(row.optional_text("exampleid", "id"), data)
        example = Example("", texts, group, article, subset)
        yield Answered(example, row.text(answers.within(row, key)), row.place)


def _questions(row: Row) -> Iterator[Row]:
    """RACE has one object for each passage, with lists of questions, options and answers."""
    if "questions" not in row.cells:
        yield row
        return
    lists = [row.items(name) for name in ("questions", "options", "answers")]
    if len({len(each) for each in lists}) > 1:
        raise row.error("'questions', 'options' and 'answers' differ in length.")
    for number, (question, options, answer) in enumerate(zip(*lists, strict=True), 1):
        cells = {"question": question, "options": options, "answer": answer}
        yield Row(f"{row.place}, question {number}", row.cells | cells)


def _options(row: Row, data: ChoiceData, key: str) -> list[str]:
    columns = [Field("option_columns", name, ()).within(row, key) for name in data.option_columns]
    columns = columns or _option_columns(row, key)
    if len(columns) > 1:
        options = [row.optional_text(column) for column in columns]
        while options and not options[-1]:  # This question has fewer than others.
            options.pop()
        return options
    listed = row.value(columns[0])
    try:
        listed = json.loads(listed) if isinstance(listed, str) else listed
    except (ValueError, RecursionError):
        listed = None
    if not isinstance(listed, list):
        raise row.error(f"'{columns[0]}' must be a list, or in a table a list in JSON.")
    return [" ".join(row.as_text(option, columns[0]).split()) for option in listed]


def _option_columns(row: Row, key: str) -> list[str]:
    if listing := row.first_of("options", "choices", "endings"):
        return [listing]
    families: dict[str, dict[int, str]] = {}
    for name in row.cells:
        if match := _OPTION_COLUMN.fullmatch(name):
            stem, mark = match.groups()
            families.setdefault(stem, {})[int(mark) if mark.isdigit() else ord(mark)] = name
    runs = [
        [family[number] for number in sorted(family)]
        for family in families.values()
        if min(family) in (0, 1, ord("a")) and 0 < max(family) - min(family) == len(family) - 1
    ]
    if len(runs) != 1:
        raise row.error(
            f"it is unclear which columns hold the options. Set {key}.option_columns. "
            f"The columns are: {', '.join(row.cells)}."
        )
    return runs[0]


def _labels(questions: list[Answered], data: ChoiceData, key: str) -> list[int]:
    """By the one way of reading the answers that fits all of them."""
    formats = ANSWER_FORMATS if data.answer_format == "auto" else (data.answer_format,)
    readings = {each: [question.label(each) for question in questions] for each in formats}
    fitting = [each for each, labels in readings.items() if None not in labels]
    if not fitting:
        likeliest = min(readings, key=lambda each: readings[each].count(None))
        odd = questions[readings[likeliest].index(None)]
        raise InputError(
            f"{odd.place}: the answer '{odd.answer}' is none of the {len(odd.example.texts) - 2} "
            f"options, with {key}.answer_format taken to be {likeliest}."
        )
    if any(readings[each] != readings[fitting[0]] for each in fitting):
        raise InputError(
            f"{questions[0].place} onwards: the answers can be read in more than one way. Set "
            f"{key}.answer_format to {' or '.join(fitting)}."
        )
    return [label for label in readings[fitting[0]] if label is not None]
