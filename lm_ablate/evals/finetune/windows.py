"""Reading a long passage through sliding windows, and cutting the answer from its text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lm_ablate.evals.inputs import Tokens
from lm_ablate.text.tokenizers.base import Tokenizer


@dataclass(frozen=True)
class Passage:
    text: str
    tokens: Tokens
    offsets: NDArray[np.int32]  # (tokens, 2) each token's range of characters

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer) -> "Passage":
        ids, offsets = tokenizer.encode_with_offsets(text)
        return cls(text, np.array(ids, np.int32), np.array(offsets, np.int32).reshape(-1, 2))

    def tokens_at(self, span: Sequence[int]) -> tuple[int, int] | None:
        """The first and last token that touch these characters."""
        if not span:
            return None
        touching = np.flatnonzero((self.offsets[:, 1] > span[0]) & (self.offsets[:, 0] < span[1]))
        return (int(touching[0]), int(touching[-1])) if len(touching) else None

    def text_of(self, first: int, last: int) -> str:
        return self.text[self.offsets[first, 0] : self.offsets[last, 1]].strip()


@dataclass(slots=True)
class SpanWindow:
    example: int  # Its number in the split.
    question: Tokens
    passage: Passage
    start: int  # In the passage's tokens.
    may_start: NDArray[np.bool_]  # (size,) true where no other window gives a token more context
    answer: tuple[int, int] | None  # First and last token within the window, if it holds them all.

    @property
    def tokens(self) -> Tokens:
        return self.passage.tokens[self.start : self.start + len(self.may_start)]


def slide(
    example: int,
    question: Tokens,
    passage: Passage,
    answer: tuple[int, int] | None,
    size: int,
    step: int,
) -> list[SpanWindow]:
    windows = []
    for start, may_start in _placements(len(passage.tokens), size, step):
        inside = None
        if answer and start <= answer[0] and answer[1] < start + len(may_start):
            inside = (answer[0] - start, answer[1] - start)
        windows.append(SpanWindow(example, question, passage, start, may_start, inside))
    return windows


@lru_cache(4096)
def _placements(length: int, size: int, step: int) -> list[tuple[int, NDArray[np.bool_]]]:
    spans = [(at, min(at + size, length)) for at in range(0, max(length - size, 0) + step, step)]
    most, owner = np.full(length, -1.0), np.zeros(length, np.int64)
    for start, stop in spans:
        left = np.arange(stop - start)
        context = np.minimum(left, left[::-1]) + 0.01 * len(left)  # BERT's rule.
        owner[start:stop][context > most[start:stop]] = start
        most[start:stop] = np.maximum(most[start:stop], context)
    return [(start, owner[start:stop] == start) for start, stop in spans]
