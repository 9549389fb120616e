"""Pairs of an acceptable sentence and an unacceptable one, in BLiMP's or Zorro's layout."""

from collections.abc import Iterator

from lm_ablate.errors import InputError
from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.groups import text_id
from lm_ablate.evals.data.readers.rows import Field, Row, Source
from lm_ablate.evals.options import BlimpData

_GOOD = Field("", None, ("sentence_good", "good"))
_BAD = Field("", None, ("sentence_bad", "bad"))


def read_minimal_pairs(sources: dict[str, list[Source]], data: BlimpData) -> Reading:
    pairs = []
    for source in sources["test"]:
        file_name = source.name.partition(".")[0] if len(sources["test"]) > 1 else ""
        for row in _paired_lines(source, data.first) if data.first else source.rows(_GOOD):
            texts = [row.text(column.within(row, source.key)) for column in (_GOOD, _BAD)]
            if not all(texts):
                raise row.error("a sentence is empty.")
            paradigm = row.optional_text("uid", "paradigm") or file_name or text_id(texts[0])
            pairs.append(Example("", texts, paradigm, paradigm, source.subset, label=0))
    return Reading({"test": pairs})


def _paired_lines(source: Source, first: str) -> Iterator[Row]:
    lines = [(place, line) for place, line in source.lines() if line.strip()]
    if len(lines) % 2:
        raise InputError(f"{lines[-1][0]}: the file ends with a sentence that has no partner.")
    names = ("good", "bad") if first == "good" else ("bad", "good")
    for (place, one), (_, other) in zip(lines[::2], lines[1::2], strict=True):
        yield Row(place, dict(zip(names, (one, other), strict=True)))
