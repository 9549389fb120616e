"""Where words and Chinese sentences start in a run of tokens."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lm_ablate.text.reading.sentences import HAN
from lm_ablate.text.tokenizers.base import WORD_MARK, Tokenizer

_HAN = re.compile(f"[{HAN}]|<0xE[3-9]>")
_LATER_BYTE = re.compile("<0x[89AB].>")
_ASCII_BYTE = re.compile("<0x[0-7].>")
_CLOSERS = "”’」』》)）"
# In segmented Chinese about two characters in three start a word; elsewhere almost none do.
_SEGMENTED_SHARE = 0.3


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def _spelt_out(piece: str) -> str:
    """A rare ASCII mark has only its byte for a piece, and is punctuation all the same."""
    return chr(int(piece[3:5], 16)) if _ASCII_BYTE.fullmatch(piece) else piece or "?"


_TRAITS: dict[str, Callable[[str], object]] = {
    "marked": lambda piece: piece.startswith(WORD_MARK),
    "only mark": lambda piece: piece == WORD_MARK,
    "opens with punctuation": lambda piece: _is_punctuation(piece[0]),
    "ends with punctuation": lambda piece: _is_punctuation(piece[-1]),
    "han": lambda piece: _HAN.match(piece.lstrip(WORD_MARK)),
    "later byte": _LATER_BYTE.fullmatch,
    "closer": lambda piece: piece[0] in _CLOSERS,
    "full stop": lambda piece: piece.rstrip(_CLOSERS).endswith("。"),
    "exclaims": lambda piece: piece.rstrip(_CLOSERS).endswith(tuple("!?！？")),
}
Flags = NDArray[np.bool_]


class BoundaryFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = [_spelt_out(piece) for piece in tokenizer.pieces()]
        # A bit for each trait, so that a text is looked up once.
        bits = [sum(bool(has(p)) << n for n, has in enumerate(_TRAITS.values())) for p in pieces]
        self._traits = np.array(bits, np.uint16)

    def starts(self, tokens: NDArray[np.integer]) -> tuple[Flags, Flags, int]:
        """Where words start, where Chinese sentences do, and the tokens of unspaced Chinese."""
        bits = self._traits.take(tokens)
        traits = {name: bits & (1 << number) > 0 for number, name in enumerate(_TRAITS)}
        han, spaced = traits["han"], traits["marked"] | _previous(traits["only mark"])
        is_unspaced = bool(han.any() and spaced[han].mean() < _SEGMENTED_SHARE)
        unspaced = int(han.sum()) * is_unspaced
        return _word_starts(traits, is_unspaced), _chinese_sentence_starts(traits), unspaced


def _word_starts(traits: dict[str, Flags], is_unspaced: bool) -> Flags:
    """After a space and around punctuation. In Chinese without spaces, at each piece."""
    spaced, han, later_byte = traits["marked"], traits["han"], traits["later byte"]
    after_mark = _previous(traits["only mark"])
    starts = traits["opens with punctuation"] | _previous(traits["ends with punctuation"])
    if is_unspaced:
        starts |= han | _previous(han | later_byte)
    return spaced | (starts & ~after_mark & ~later_byte)


def _chinese_sentence_starts(traits: dict[str, Flags]) -> Flags:
    ends = traits["full stop"] | (traits["exclaims"] & _previous(traits["han"]))
    ends |= traits["closer"] & _previous(ends)
    return _previous(ends) & ~traits["closer"] & ~ends


def _previous(flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return np.concatenate([[False], flags[:-1]])
