"""Passages whose last word is to be predicted, as in LAMBADA."""

import re
from collections.abc import Iterator

from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.groups import text_id
from lm_ablate.evals.data.readers.rows import Field, Row, Source
from lm_ablate.evals.options import LambadaData
from lm_ablate.text.reading.files import content_suffix
from lm_ablate.text.reading.sentences import HAN
from lm_ablate.text.units import chinese_words

_SPACE = re.compile(r"[^\S\n]")  # The published figures do not end a word at a line break.
_ENDS_IN_CHINESE = re.compile(f"[{HAN}]$")
_STILL_CHINESE = re.compile(f"[{HAN}][\u3001-\u303f\uff01-\uff20”’]+$")


def read_last_words(sources: dict[str, list[Source]], data: LambadaData) -> Reading:
    column = Field("text_column", data.text_column, ("text", "passage"))
    passages = []
    for source in sources["test"]:
        is_plain = content_suffix(source.path) == ".txt" and not data.text_column
        for row in _lines(source) if is_plain else source.rows(column):
            # Line breaks stay, since some tokenizers keep them.
            text = row.raw_text(column.within(row, source.key)).strip()
            if _STILL_CHINESE.search(text):
                raise row.error("the passage must end with the word to predict, not with a mark.")
            if (start := _last_word_start(text)) <= 0:
                raise row.error("the passage needs a last word, and text before it.")
            group, span = text_id(text), [start, len(text)]
            passages.append(Example("", [text], group, group, answers=[text[start:]], span=span))
    return Reading({"test": passages})


def _lines(source: Source) -> Iterator[Row]:
    return (Row(place, {"text": line}) for place, line in source.lines() if line.strip())


def _last_word_start(text: str) -> int:
    if _ENDS_IN_CHINESE.search(text):
        return list(chinese_words(text))[-1][0]
    return max((space.end() for space in _SPACE.finditer(text)), default=0)
