"""What the rest of the package asks of a tokenizer, and stand-ins for one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

# A record gets the lowest format that can hold it, so a release refuses only what it would misread.
FORMAT, SPELT_WORDS_FORMAT, NEWEST_FORMAT = 1, 2, 3
RECORD_FILE = "tokenizer_record.json"
WORD_MARK = "▁"
UNKNOWN = "<unk>"


@dataclass(frozen=True)
class Specials:
    """Ids that the pipeline inserts. Text never encodes to them, even if it spells `<mask>`."""

    pad: int
    mask: int
    cls: int
    sep: int
    eod: int  # Ends each document of a corpus.


class Tokenizer(ABC):
    vocab_size: int  # Specials included.
    specials: Specials
    # The token that it declares to stand before every text, as Llama's `<s>`. A CLS is none, since
    # framing adds that. `encode` leaves it out, as it does all specials.
    bos: int | None = None
    # What to put before a sentence so that it encodes as it does in running text.
    sentence_prefix = ""
    # Whether the pieces that follow white space, and no others, start with `▁`. No piece then
    # spans two words, so sentences can be encoded apart, and found again by counting words.
    marks_words = True

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        """Each text's ids, without specials."""

    @abstractmethod
    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids, and for each the non-empty range of characters in `text` that it came from.

        A range leaves out leading spaces, unless the token is nothing else. Tokens that share
        a character (bytes, a ligature's letters) share its range.
        """

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    @abstractmethod
    def pieces(self) -> list[str]:
        """Every id's text in SentencePiece's spelling: `▁` before a word, `<0xE4>` for a byte."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write what `load_tokenizer` reads."""

    @property
    def opening(self) -> list[int]:
        """The ids that stand before every text: `bos`, or none."""
        return [] if self.bos is None else [self.bos]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def restore(self, ids: Sequence[int] | NDArray[np.integer]) -> str:
        """The text that these ids were encoded from, as nearly as they tell."""
        return self.decode(np.asarray(ids).tolist())

    def unknown_ids(self) -> list[int]:
        return [number for number, piece in enumerate(self.pieces()) if piece == UNKNOWN]


class UntrainedTokenizer(Tokenizer):
    """Stands in for a tokenizer of which only the size is known."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size, self.specials = vocab_size, Specials(*range(5))

    def _refuse(self, *_: object) -> NoReturn:
        raise RuntimeError("The tokenizer has not been trained yet.")

    encode_batch = encode_with_offsets = decode = pieces = cast(Any, _refuse)

    def save(self, folder: Path) -> None:
        """It has nothing to save."""


class RawIdTokenizer(UntrainedTokenizer):
    """Stands in where a user's loader gives ids. Its specials are where a trained one has them."""

    def __init__(self, vocab_size: int, mask: int | None) -> None:
        self.vocab_size = vocab_size
        self.specials = Specials(pad=0, mask=2 if mask is None else mask, cls=3, sep=4, eod=5)


def tidy_offsets(text: str, offsets: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Make raw offsets keep the promise of `Tokenizer.encode_with_offsets`."""
    tidy = []
    for start, stop in offsets:
        if start == stop:  # Only the last piece of a character covers it.
            start = min(start, len(text) - 1)
            stop = start + 1
        while start < stop - 1 and text[start].isspace():
            start += 1
        tidy.append((start, stop))
    return tidy
