"""Words with entity tags, in CoNLL's columns: IOB1, IOB2, BIOES or BILOU."""

import re

from lm_ablate.errors import InputError
from lm_ablate.evals.data.entities import entities_of, tags_of
from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.readers.rows import Source
from lm_ablate.evals.data.readers.words import (
    Sentence,
    cells_of,
    read_sentences,
    running_text,
    spaces_after,
)
from lm_ablate.evals.options import TaggingData

_TAG = re.compile(r"O|[BIESLUM](-.+)?")

Rows = list[tuple[str, list[str]]]  # Each line's place and cells.


def read_tagged(sources: dict[str, list[Source]], data: TaggingData) -> Reading:
    splits = {
        split: [example for source in files for example in _read(source, data)]
        for split, files in sources.items()
    }
    kinds = {
        split: {kind for each in examples for kind, _, _ in entities_of(each.answers)}
        for split, examples in splits.items()
    }
    for split, found in kinds.items():
        if splits[split] and not found:
            source = sources[split][0]
            raise InputError(f"{source.path} marks no entity. Check {source.key}.tag_column.")
    unseen = sorted(kinds["test"] - kinds.get("train", kinds["test"]))
    notes = [f"No training entity is of the type {' or '.join(unseen)}."] * bool(unseen)
    tags = tags_of([], 1) + [
        f"{at}-{k}" for k in sorted(set().union(*kinds.values())) for at in "BI"
    ]
    return Reading(splits, notes, {"labels": tags})


def _read(source: Source, data: TaggingData) -> list[Example]:
    sentences = [(each, rows) for each in read_sentences(source) if (rows := _rows(each))]
    if not (rows := [row for _, each in sentences for row in each]):
        return []
    width = len(rows[0][1])
    for place, cells in rows:
        if len(cells) != width or width < 2:
            raise InputError(
                f"{place}: {len(cells)} cell(s). Each line needs a word and its tag, and as many "
                f"cells as the first, which has {width}."
            )
    is_numbered = all(cells[0] == str(n) for _, r in sentences for n, (_, cells) in enumerate(r, 1))
    word = data.word_column or (2 if is_numbered and width > 2 else 1)
    tag = data.tag_column or _tag_column(rows, word)
    if max(word, tag) > width or word == tag:
        raise InputError(
            f"{source.path} has {width} columns, so {source.key}.word_column and tag_column "
            f"cannot be {word} and {tag}."
        )
    for place, cells in rows:
        if not _TAG.fullmatch(cells[tag - 1]) or not cells[word - 1]:
            raise InputError(
                f"{place}: expected a word and a tag such as O or B-PER, but found "
                f"{cells[word - 1]!r} and {cells[tag - 1]!r}. Mend it, or set "
                f"{source.key}.tag_column."
            )
    source.trace.choose("Columns", f"the word in {word}", f"the tag in {tag}")
    return [_example(sentence, each, word, tag) for sentence, each in sentences]


def _rows(sentence: Sentence) -> Rows:
    """A line that starts with `#` and has no tag is a comment."""
    rows = [(place, cells_of(line)) for place, line in sentence.lines]
    return [
        (place, cells)
        for place, cells in rows
        if not cells[0].startswith("#") or any(map(_is_clear_tag, cells[1:]))
    ]


def _is_clear_tag(cell: str) -> bool:
    return bool(_TAG.fullmatch(cell)) and (cell == "O" or "-" in cell)


def _tag_column(rows: Rows, word: int) -> int:
    """The last that mostly holds tags. In CoNLL-2003, that of the chunks stands before it."""
    columns = [number for number in range(1, len(rows[0][1]) + 1) if number != word]
    tagged = [
        n for n in columns if 2 * sum(bool(_TAG.fullmatch(c[n - 1])) for _, c in rows) > len(rows)
    ]
    return (tagged or columns)[-1]


def _example(sentence: Sentence, rows: Rows, word: int, tag: int) -> Example:
    words = [cells[word - 1] for _, cells in rows]
    text, ranges = running_text(words, spaces_after(words, sentence.text))
    entities = entities_of([cells[tag - 1] for _, cells in rows])
    return sentence.example(text, tags_of(entities, len(words)), ranges)
