"""Whether the cosines of a model's token vectors rank pairs of words as people do."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.evals.data.examples import Example, Reading
from lm_ablate.evals.data.groups import text_id
from lm_ablate.evals.data.readers.delimited import LINES_ABOVE_HEADER, cut_line
from lm_ablate.evals.data.readers.rows import Field, Row, Source
from lm_ablate.evals.eval_kind import EvalKind
from lm_ablate.evals.example_scores import spearman_by_example
from lm_ablate.evals.material import Material
from lm_ablate.evals.metric import Metric, percent
from lm_ablate.evals.options import DelimitedData, EvalOptions, MetricNames, UnsplitData
from lm_ablate.evals.outcome import Outcome
from lm_ablate.objectives.base import Objective
from lm_ablate.storage import digest
from lm_ablate.text.reading.files import is_binary
from lm_ablate.text.tokenizers.interface import WORD_MARK, Tokenizer

_FIRST = Field("", None, ("word1", "word_a", "term1"))
_SECOND = Field("", None, ("word2", "word_b", "term2"))
_RATINGS = ("score", "similarity", "sim", "rating", "human (mean)", "mean", "SimLex999")
_NAMES_FIRST_WORD = re.compile(r"\b(word[ _]?[1a]|term[ _]?1)\b", re.IGNORECASE)
_FEWEST_PAIRS = 4


@dataclass
class WordsimData(UnsplitData, DelimitedData):
    """Pairs of words with a rating of their similarity, as in WordSim-353 and SimLex-999.

    Args:
        score_column: The column of the rating. By default it is found by its name.
    """

    score_column: str | None = None

    is_checked_for_overlap: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._refuse_subsets("word pairs")


@dataclass
class WordsimOptions(EvalOptions, WordsimData):
    """The rank correlation between the ratings and the cosines of the model's input vectors.

    Args:
        metrics: The metrics that the report's table shows. There is also `coverage`, the percentage
            of pairs in which both words are single tokens.
        split_words: Also scores words of several tokens, by the mean of their vectors.
    """

    metrics: MetricNames = field(default_factory=lambda: ["spearman"])
    split_words: bool = False


def read_word_pairs(sources: dict[str, list[Source]], data: WordsimData) -> Reading:
    rating = Field("score_column", data.score_column, _RATINGS)
    pairs = []
    for source in sources["test"]:
        has_header = _has_header(source)
        rows = source.rows(_FIRST) if has_header else _headerless_rows(source, rating, data)
        for row in rows:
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


def _headerless_rows(source: Source, rating: Field, data: WordsimData) -> Iterator[Row]:
    """Lines of word, word and rating, with `#` before a comment."""
    names = [_FIRST.names[0], _SECOND.names[0], rating.names[0]]
    for place, line in source.lines():
        delimiter = data.delimiter or next((mark for mark in "\t;," if mark in line), " ")
        cells = [cell for cell in cut_line(line.strip(), delimiter) if cell.strip()]
        if not cells or cells[0].startswith("#"):
            continue
        row = Row(place, dict(zip(names, cells, strict=False)))
        if len(cells) != len(names):
            raise row.error(
                f"expected two words and a rating, but found {len(cells)} cell(s). Other layouts "
                "need a header with word1, word2 and score."
            )
        yield row


def score_wordsim(model: Objective, options: WordsimOptions, material: Material) -> Outcome:
    pairs = material.examples
    tokens, is_whole, is_scored = _tokenize_pairs(model.tokenizer, pairs, options)
    table = model.encoder().embedding.weight.detach().double().cpu()
    vectors = {word: table[ids].mean(0) for word, ids in tokens.items() if ids}
    scored = [pair for pair, counts in zip(pairs, is_scored, strict=True) if counts]
    first, second = (torch.stack([vectors[pair.texts[n]] for pair in scored]) for n in (0, 1))
    cosines, correlations = np.full((2, len(pairs)), np.nan)
    # Rounded, so that words with equal tokens tie.
    cosines[is_scored] = F.cosine_similarity(first, second).numpy().round(12)
    ratings = np.array([float(pair.answers[0]) for pair in scored])
    correlations[is_scored] = spearman_by_example(cosines[is_scored], ratings)

    note = f"In {is_whole.sum():,} of {len(pairs):,} pairs, both words are single tokens."
    if options.split_words:
        note += f" Other words get the mean of their tokens, so {len(scored):,} pairs are scored."
    else:
        note += " Only those are scored."
    return Outcome(
        ids=[pair.id for pair in pairs],
        groups=[pair.group for pair in pairs],
        predictions=["" if np.isnan(cosine) else f"{cosine:.6f}" for cosine in cosines],
        values={"spearman": correlations, "coverage": np.where(is_whole, 100.0, 0.0)},
        examples_id=digest([material.examples_id, is_scored.tolist()]),
        trivial={"spearman": 0.0},
        notes=[note],
    )


def _tokenize_pairs(
    tokenizer: Tokenizer, pairs: Sequence[Example], options: WordsimOptions
) -> tuple[dict[str, list[int]], NDArray[np.bool_], NDArray[np.bool_]]:
    """Each word's tokens (none if it is unknown), the pairs of whole words, and those to score."""
    words = list(dict.fromkeys(word for pair in pairs for word in pair.texts))
    pieces, unknown = tokenizer.pieces(), set(tokenizer.unknown_ids())
    encoded = tokenizer.encode_batch([tokenizer.sentence_prefix + word for word in words])
    tokens = {}
    for word, ids in zip(words, encoded, strict=True):
        own = [number for number in ids.tolist() if pieces[number] != WORD_MARK]
        tokens[word] = [] if unknown.intersection(own) else own
    sizes = np.array([[len(tokens[word]) for word in pair.texts] for pair in pairs])
    is_whole = (sizes.min(1) == 1) & (sizes.max(1) == 1)
    is_scored = sizes.min(1) > 0 if options.split_words else is_whole
    if is_scored.sum() < _FEWEST_PAIRS:
        raise InputError(
            f"The vocabulary covers {is_scored.sum()} of the {len(pairs)} word pairs, too few for "
            "a correlation. Raise tokenizer.vocab_size, or set the eval's split_words=true."
        )
    return tokens, is_whole, is_scored


WORDSIM = EvalKind(
    {"spearman": Metric("Spearman"), "coverage": percent("coverage")},
    score_wordsim,
    WordsimOptions,
    reads="files",
    read=read_word_pairs,
    is_on_cpu=True,
)
