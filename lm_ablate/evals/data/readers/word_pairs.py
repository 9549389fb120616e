"""Pairs of words with a rating of their similarity, as in WordSim-353 and SimLex-999."""

import csv
import re
from collections.abc import Iterator
from itertools import islice

from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.groups import text_id
from lm_ablate.evals.data.readers.delimited import LINES_ABOVE_HEADER
from lm_ablate.evals.data.readers.rows import Field, Row, Source
from lm_ablate.evals.options import WordsimData
from lm_ablate.text.reading.files import is_binary

_FIRST = Field("", None, ("word1", "word_a", "term1"))
_SECOND = Field("", None, ("word2", "word_b", "term2"))
_RATINGS = ("score", "similarity", "sim", "rating", "human (mean)", "mean", "SimLex999")
_NAMES_FIRST_WORD = re.compile(r"\b(word[ _]?[1a]|term[ _]?1)\b", re.IGNORECASE)


def read_word_pairs(sources: dict[str, list[Source]], data: WordsimData) -> Reading:
    rating = Field("score_column", data.score_column, _RATINGS)
    pairs = []
    for source in sources["test"]:
        for row in source.rows(_FIRST) if _has_header(source) else _bare_rows(source, rating):
            words = [row.text(column.within(row, source.key)) for column in (_FIRST, _SECOND)]
            if not all(words):
                raise row.error("a word is empty.")
            group = text_id(" ".join(sorted(word.casefold() for word in words)))
            number = row.number(rating.within(row, source.key), "rating")
            pairs.append(Example("", words, group, group, answers=[repr(number)]))
    return Reading({"test": pairs})


def _has_header(source: Source) -> bool:
    if is_binary(source.path, source.data.encoding):
        return True
    lines = islice(source.lines(), LINES_ABOVE_HEADER)
    return any(_NAMES_FIRST_WORD.search(line) for _, line in lines)


def _bare_rows(source: Source, rating: Field) -> Iterator[Row]:
    """Lines of word, word and rating, with `#` before a comment."""
    names = [_FIRST.names[0], _SECOND.names[0], rating.names[0]]
    for place, line in source.lines():
        delimiter = next((mark for mark in "\t;," if mark in line), " ")
        cells = next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True), [])
        if not (cells := [cell for cell in cells if cell.strip()]) or cells[0].startswith("#"):
            continue
        row = Row(place, dict(zip(names, cells, strict=False)))
        if len(cells) != len(names):
            raise row.error(
                f"expected two words and a rating, but found {len(cells)} cell(s). Other layouts "
                "need a header with word1, word2 and score."
            )
        yield row
