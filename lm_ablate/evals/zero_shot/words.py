"""The words of a text, and the tokens that spell them.

Words are found in the characters, so that they are the same under every tokenizer.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from lm_ablate.evals.data.examples import Example
from lm_ablate.evals.outcome import BOTH_SIDES, TEXT_AFTER, TEXT_BEFORE
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.scoring.asking import Answer, Flags, Tokens, is_backward
from lm_ablate.storage import digest
from lm_ablate.text.reading.sentences import HAN
from lm_ablate.text.store import smoothed_log_probabilities
from lm_ablate.text.tokenizers.interface import WORD_MARK, Tokenizer
from lm_ablate.text.units import chinese_words

Numbers = NDArray[np.int64]

_LETTERS = rf"[\w--[{HAN}]]+"
_WORD = regex.compile(rf"(?P<chinese>[{HAN}]+)|{_LETTERS}(?:['’]{_LETTERS})*|\S", regex.V1)
# How much text a sample is drawn from.
_FEWEST_CHARACTERS = 1_000_000
_CHARACTERS_PER_TARGET = 500
_NOTABLE_LOST_FRACTION = 0.001  # Of the characters.


def visible_sides(model: Objective) -> str:
    """Which sides of a hidden word the model can see."""
    if model.sees_both_sides:
        return BOTH_SIDES
    return TEXT_AFTER if is_backward(model) else TEXT_BEFORE


def words_in(text: str) -> Iterator[tuple[int, int]]:
    """Ranges of characters. A punctuation mark counts as a word."""
    for match in _WORD.finditer(text):
        if match["chinese"]:
            for start, stop in chinese_words(match[0]):
                yield match.start() + start, match.start() + stop
        else:
            yield match.span()


class WordAlignment(NamedTuple):
    """One text's tokens, divided among its words."""

    tokens: Tokens
    words: list[str]
    # Word n has tokens[edges[n]:edges[n + 1]]: the white space before it, and those that start in
    # it. So the words' losses add up to the text's.
    edges: Numbers
    firsts: Numbers  # Each word's first token after any line break or indent.
    is_clean: Flags  # For each edge: whether no token reaches across it.


def align_words(tokenizer: Tokenizer, text: str, word_marks: Sequence[int]) -> WordAlignment:
    """`word_marks` are the ids of the lone space, which opens a word if no token includes it."""
    ids, offsets = tokenizer.encode_with_offsets(text)
    tokens, ranges = np.array(ids, np.int64), list(words_in(text))
    word_starts, word_stops = np.array(ranges, np.int64).reshape(-1, 2).T
    starts, stops = np.maximum.accumulate(np.array(offsets, np.int64).reshape(-1, 2)).T
    owners = np.searchsorted(word_stops, starts, side="right")
    edges = np.searchsorted(owners, np.arange(len(ranges) + 1))

    is_space = np.array([text[start:stop].isspace() for start, stop in offsets], bool)
    opens_word = np.isin(tokens, word_marks) & ~np.append(is_space[1:], True)
    letters = np.append(np.flatnonzero(~is_space | opens_word), len(tokens))
    firsts = np.minimum(letters[np.searchsorted(letters, edges[:-1])], edges[1:])
    reached = np.append(0, stops)[edges[:-1]]  # By the tokens of earlier words.
    is_clean = np.append(reached <= word_starts, True)
    return WordAlignment(
        tokens, [text[start:stop] for start, stop in ranges], edges, firsts, is_clean
    )


def word_marks_of(tokenizer: Tokenizer) -> list[int]:
    return [number for number, piece in enumerate(tokenizer.pieces()) if piece == WORD_MARK]


class TokenSpans(NamedTuple):
    """Spans of a `RunningText`'s tokens, each with the number of its document."""

    starts: Numbers
    stops: Numbers
    documents: Numbers

    @property
    def sizes(self) -> Numbers:
        return self.stops - self.starts

    def at(self, chosen: Numbers | Flags | slice) -> "TokenSpans":
        return TokenSpans(*(part[chosen] for part in self))


def first_documents(examples: Sequence[Example], characters: int) -> Sequence[Example]:
    """Enough to draw a sample from. Held-out text lists a part of each source before a second."""
    sizes = np.cumsum([len(example.texts[0]) for example in examples])
    return examples[: int(np.searchsorted(sizes, max(characters, _FEWEST_CHARACTERS))) + 1]


class RunningText:
    """Held-out documents as one run of tokens, in the order in which the model reads."""

    def __init__(self, model: Objective, examples: Sequence[Example], targets: int) -> None:
        self.examples = first_documents(examples, _CHARACTERS_PER_TARGET * targets)
        self.texts = [example.texts[0] for example in self.examples]
        self._tokenizer, self._is_backward = model.tokenizer, is_backward(model)

        marks = word_marks_of(model.tokenizer)
        self._alignments = [align_words(model.tokenizer, text, marks) for text in self.texts]
        end = [model.tokenizer.specials.eod]
        documents = [np.append(each.tokens, end) for each in self._alignments]
        self._offsets = np.cumsum([0, *map(len, documents)])
        tokens = np.concatenate(documents)
        self.id = digest(tokens.tolist())  # Equal only under the same tokenizer.
        self.tokens = tokens[::-1] if self._is_backward else tokens

    def words(self) -> TokenSpans:
        """Every word, in reading order, with the white space before it.

        A word that lies wholly within an earlier word's token gets an empty span.
        """
        return self._spans([(each.edges[:-1], each.edges[1:]) for each in self._alignments])

    def whole_words(self) -> TokenSpans:
        """In reading order, without line breaks and indents. Words that share a token are one."""
        found = []
        for each in self._alignments:
            cuts = np.flatnonzero(each.is_clean)
            starts, stops = each.firsts[cuts[:-1]], each.edges[cuts[1:]]
            found.append((starts[stops > starts], stops[stops > starts]))
        return self._spans(found)

    def _spans(self, by_document: Sequence[tuple[Numbers, Numbers]]) -> TokenSpans:
        counts = [len(starts) for starts, _ in by_document]
        documents = np.repeat(np.arange(len(counts)), counts)
        starts, stops = np.concatenate(by_document, axis=1) + self._offsets[documents]
        if self._is_backward:
            starts, stops = len(self.tokens) - stops, len(self.tokens) - starts
        return TokenSpans(starts, stops, documents)

    def read(self, start: int, stop: int) -> Tokens:
        """Positions outside the text are filled with the end-of-document token."""
        at = np.arange(start, stop)
        is_inside = (at >= 0) & (at < len(self.tokens))
        tokens = self.tokens[at.clip(0, len(self.tokens) - 1)]
        return np.where(is_inside, tokens, self._tokenizer.specials.eod)

    def sources(self, spans: TokenSpans) -> list[str]:
        """The source document of each span, by which confidence intervals resample."""
        return [self.examples[number].article for number in spans.documents]

    def unigram_losses(self, spans: TokenSpans) -> NDArray[np.float64]:
        return self._unigram_totals[spans.stops] - self._unigram_totals[spans.starts]

    @cached_property
    def _unigram_totals(self) -> NDArray[np.float64]:
        """The loss of all the tokens before each position."""
        unigram = unigram_log_probabilities(self.tokens, self._tokenizer)
        return np.append(0, -unigram[self.tokens].cumsum())

    def unigram_token_losses(self, words: TokenSpans, first: str, later: str) -> dict[str, float]:
        """The means of `TokenLosses` under those two names, where the words have such tokens."""
        words = words.at(words.sizes > 0)
        parts = {
            first: words._replace(stops=words.starts + 1),
            later: words._replace(starts=words.starts + 1),
        }
        return {
            name: float(self.unigram_losses(spans).sum() / spans.sizes.sum())
            for name, spans in parts.items()
            if spans.sizes.sum()
        }


def unigram_log_probabilities(
    tokens: NDArray[np.integer], tokenizer: Tokenizer
) -> NDArray[np.float64]:
    """For each token id, from the scored text's own counts, and so a little optimistic."""
    return smoothed_log_probabilities(np.bincount(tokens, minlength=tokenizer.vocab_size))


def sample_spans(spans: TokenSpans, count: int) -> TokenSpans:
    """In random order. They depend on the text alone, so every arm and seed gets the same."""
    return spans.at(np.random.default_rng(0).permutation(len(spans.starts))[:count])


class TokenLosses(NamedTuple):
    """The words' losses, split by the token's place in its word. NaN where a word has no such."""

    first: NDArray[np.float64]
    later: NDArray[np.float64]  # The mean over the word's other tokens.
    later_counts: NDArray[np.float64]

    @classmethod
    def of(cls, answers: Sequence[Answer]) -> "TokenLosses":
        first = [each.losses[0] if each.losses else np.nan for each in answers]
        later = [each.losses[1:] for each in answers]
        means = [fmean(losses) if losses else np.nan for losses in later]
        return cls(np.array(first), np.array(means), np.array([len(each) for each in later], float))


def cut_note(cut: int, total: int) -> list[str]:
    """For a text that is scored after its context."""
    if not cut:
        return []
    return [f"For {cut:,} of {total:,} examples, the text is longer than the model can read."]


class RoundTrip(NamedTuple):
    id: str  # Equal for tokenizers that give back the same texts.
    notes: list[str]


def round_trip(tokenizer: Tokenizer, texts: Sequence[str]) -> RoundTrip:
    """Encodes and decodes the texts. A tokenizer that loses characters gets an easier task."""
    returned = []
    for text, tokens in zip(texts, tokenizer.encode_batch(texts), strict=True):
        decoded = tokenizer.decode(tokens.tolist())
        # Some tokenizers put a space before every text, which loses nothing.
        returned.append(decoded if text.startswith(" ") else decoded.removeprefix(" "))

    written = "".join(texts)
    lost = (Counter(written) - Counter("".join(returned))).total() / max(len(written), 1)
    notes = []
    if lost > _NOTABLE_LOST_FRACTION:
        notes.append(
            f"The tokenizer folds or drops {lost:.1%} of the characters, such as capitals, so "
            "the loss is that of an easier text."
        )
    return RoundTrip(digest(returned), notes)
