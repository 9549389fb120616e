"""Predicting the last word of a passage, as in LAMBADA."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.groups import text_id
from lm_ablate.evals.data.readers.rows import Field, Row, Source
from lm_ablate.evals.eval_kind import EvalKind
from lm_ablate.evals.material import Material
from lm_ablate.evals.metric import loss, percent
from lm_ablate.evals.options import DelimitedData, EvalOptions, UnsplitData
from lm_ablate.evals.outcome import CHAIN_RULE, WORD, Conditions, Outcome
from lm_ablate.evals.zero_shot.words import round_trip, unigram_log_probabilities
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.scoring import asking
from lm_ablate.objectives.scoring.asking import Tokens
from lm_ablate.storage import digest
from lm_ablate.text.reading.files import content_suffix
from lm_ablate.text.reading.sentences import HAN
from lm_ablate.text.units import chinese_words

_SPACE = re.compile(r"[^\S\n]")  # The published figures do not end a word at a line break.
_ENDS_IN_CHINESE = re.compile(f"[{HAN}]$")
_ENDS_IN_CHINESE_PUNCTUATION = re.compile(f"[{HAN}][\u3001-\u303f\uff01-\uff20”’]+$")


@dataclass
class LambadaData(UnsplitData, DelimitedData):
    """Passages, as rows of a table or of JSON Lines, or as the lines of a `.txt` file.

    Args:
        text_column: The column of the passage. By default it is `text` or `passage`.
    """

    text_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_subsets("last words")


@dataclass
class LambadaOptions(EvalOptions, LambadaData):
    """Predicting the last word of each passage."""


def read_last_words(sources: dict[str, list[Source]], data: LambadaData) -> Reading:
    column = Field("text_column", data.text_column, ("text", "passage"))
    passages = []
    for source in sources["test"]:
        is_plain = content_suffix(source.path) == ".txt" and not (
            data.text_column or data.delimiter
        )
        rows = _lines(source) if is_plain else source.rows(column)
        for row in rows:
            # Line breaks stay, since some tokenizers keep them.
            text = row.raw_text(column.within(row, source.key)).strip()
            if _ENDS_IN_CHINESE_PUNCTUATION.search(text):
                raise row.error("the passage must end with the word to predict, not with a mark.")
            start = _last_word_start(text)
            if start == 0:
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


def score_lambada(model: Objective, options: LambadaOptions, material: Material) -> Outcome:
    """A word is right if each of its tokens is the likeliest one after those before it."""
    examples, tokenizer = material.examples, model.tokenizer
    passages = tokenizer.encode_batch([example.texts[0] for example in examples])
    words = [
        _last_word_tokens(
            tokens, len(tokenizer.encode(example.texts[0][: example.span[0]].rstrip()))
        )
        for example, tokens in zip(examples, passages, strict=True)
    ]
    rows = [_text_and_word_size(model, *each) for each in zip(passages, words, strict=True)]
    reach = asking.text_tokens_per_window(model) + asking.memory_reach(model)
    answers = asking.ask_for_last_words(model, rows, reach)
    guesses = [asking.in_lane_order(model, np.array(answer.guesses)) for answer in answers]
    unknown = tokenizer.unknown_ids()
    is_right = [
        np.array_equal(guess, word) and not np.isin(word, unknown).any()
        for guess, word in zip(guesses, words, strict=True)
    ]

    written = [example.answers[0] for example in examples]
    unigram = unigram_log_probabilities(np.concatenate(passages), tokenizer)
    kept = round_trip(tokenizer, [example.texts[0] for example in examples])
    context = "nothing" if asking.is_backward(model) else "the passage"
    conditions = Conditions(digest([material.examples_id, kept.id]), WORD, context, CHAIN_RULE)
    return Outcome(
        ids=[example.id for example in examples],
        groups=[example.article for example in examples],
        predictions=[tokenizer.decode(guess.tolist()).strip() for guess in guesses],
        values={
            "accuracy": 100.0 * np.array(is_right),
            "loss": np.array([answer.loss for answer in answers]),
        },
        examples_id=material.examples_id,
        trivial={
            "accuracy": 100 * max(Counter(written).values()) / len(written),
            "loss": -float(unigram[np.concatenate(words)].sum() / len(words)),
        },
        notes=kept.notes,
        conditions=dict.fromkeys(("accuracy", "loss"), conditions),
    )


def _last_word_tokens(passage: Tokens, leading: int) -> Tokens:
    """A token that reaches back into the text before the word counts as the word's."""
    return passage[min(leading, len(passage) - 1) :]


def _text_and_word_size(model: Objective, passage: Tokens, word: Tokens) -> tuple[Tokens, int]:
    """A row for `ask_for_last_words`.

    A backward model reads the last word first, with no context. So does any model if the word is
    the whole passage.
    """
    if asking.is_backward(model) or len(word) == len(passage):
        passage = np.append(model.tokenizer.specials.eod, asking.in_lane_order(model, word))
    return passage.astype(np.int64), len(word)


LAMBADA = EvalKind(
    {"accuracy": percent("accuracy"), "loss": loss()},
    score_lambada,
    LambadaOptions,
    reads="files",
    read=read_last_words,
    needs=("hide",),
    gives_answers=True,
)
