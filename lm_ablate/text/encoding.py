"""From a document to its tokens and their boundary flags."""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_ablate.text.boundaries import BoundaryFinder, Flags, Starts
from lm_ablate.text.reading.corpus import document_of
from lm_ablate.text.reading.documents import AnnotatedSentence, gaps_of, is_as_written, text_of
from lm_ablate.text.tokenizers.interface import WORD_MARK, Tokenizer
from lm_ablate.text.tokenizers.words import WordTokenizer
from lm_ablate.text.units import PhraseList, Range, chinese_words

# Bits of a token's flags. A word runs from its start to the next word or white space.
WORD_START, SENTENCE_START, DOCUMENT_START, INSIDE_PHRASE, WHITE_SPACE = 1, 2, 4, 8, 16

Positions = NDArray[np.int64]


def document_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


class _Tokens(NamedTuple):
    ids: NDArray[np.int32]
    firsts: Positions  # Each sentence's first token, or the white space before it.
    starts: Positions | None = None  # Each token's first character, if offsets were looked up.
    after_space: Flags | None = None


class Encoder:
    """Turns a document into tokens, with flags where words, sentences and phrases start.

    `segment` finds the words of Chinese without spaces, where each piece would otherwise be a word.
    """

    def __init__(self, tokenizer: Tokenizer, segment: bool, phrases: PhraseList | None) -> None:
        self._tokenizer, self._segment, self._phrases = tokenizer, segment, phrases
        self._finder = BoundaryFinder(tokenizer)
        self._is_marked = np.array([piece.startswith(WORD_MARK) for piece in tokenizer.pieces()])
        self.unsegmented = 0  # Tokens of Chinese that got no word boundaries.
        self.phrases = 0

    def __call__(self, document: list[str]) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
        """The tokenizer's start token if it has one, the text's tokens, and `<eod>`."""
        tokens = self._encode(document)
        found = self._finder.starts(tokens.ids, tokens.after_space)
        starts_word, unspaced = found.words, found.unspaced
        inside_phrase = np.zeros_like(starts_word)
        runs_segmenter = self._segment and unspaced > 0
        if not runs_segmenter:
            self.unsegmented += unspaced
        if runs_segmenter or self._phrases or isinstance(document[0], AnnotatedSentence):
            starts = self._token_starts(document) if tokens.starts is None else tokens.starts
            if runs_segmenter:
                starts_word &= ~_inside_ranges(starts, _ranges_in(document, chinese_words))
            inside_phrase = _inside_ranges(starts, _ranges_in(document, self._phrases_in))
            self.phrases += int((inside_phrase[1:] & ~inside_phrase[:-1]).sum())
        flags = _as_bits(found._replace(words=starts_word), tokens.firsts)
        return self._framed(tokens.ids, flags | inside_phrase * np.uint8(INSIDE_PHRASE))

    def with_flags(
        self, ids: NDArray[np.int32], sentences: bool
    ) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
        """The same for a document that is given as ids, whose pieces show where words start.

        For `sentences`, phrases and the segmenter, its text is restored and encoded again.
        """
        found = self._finder.starts(ids)
        tokens, flags = self._framed(ids, _as_bits(found, np.zeros(1, np.int64)))
        needs_text = sentences or self._phrases or (self._segment and found.unspaced)
        if needs_text and (document := document_of(self._tokenizer.restore(ids))):
            again, by_text = self(document)
            size = min(len(tokens), len(again))
            for step in (-1, 1):  # From each end, as far as the same tokens come out.
                same = np.append(tokens[::step][:size] == again[::step][:size], False).argmin()
                flags[::step][:same] = by_text[::step][:same]
            flags[1:] &= ~np.uint8(DOCUMENT_START)
            flags[0] |= DOCUMENT_START
        return tokens, flags

    def _framed(
        self, ids: NDArray[np.int32], flags: NDArray[np.uint8]
    ) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
        """The end of a document counts as a word, and its start token does not."""
        opening = self._tokenizer.opening
        tokens = np.empty(len(opening) + len(ids) + 1, np.int32)
        tokens[: len(opening)], tokens[len(opening) : -1] = opening, ids
        framed = np.zeros(len(tokens), np.uint8)
        framed[len(opening) : -1] = flags
        tokens[-1], framed[-1] = self._tokenizer.specials.eod, WORD_START
        framed[0] |= DOCUMENT_START
        if len(ids):
            framed[0] |= SENTENCE_START
        return tokens, framed

    def _is_encoded_by_sentence(self, document: list[str]) -> bool:
        is_collapsed = not is_as_written(document) or isinstance(self._tokenizer, WordTokenizer)
        return is_collapsed and self._tokenizer.marks_words

    def _encode(self, document: list[str]) -> _Tokens:
        tokenizer = self._tokenizer
        if self._is_encoded_by_sentence(document):
            encoded = tokenizer.encode_batch(document)
            return _Tokens(np.concatenate(encoded), np.cumsum([0, *map(len, encoded[:-1])]))
        text = text_of(document)
        if tokenizer.marks_words and all(gaps_of(document)[1:-1]):  # Quicker than by offsets.
            (ids,) = tokenizer.encode_batch([text])
            marks = np.flatnonzero(self._is_marked[ids])
            words = np.cumsum([0, *(len(sentence.split()) for sentence in document)])
            if len(marks) == words[-1]:  # Else normalising has made or removed a word.
                return _Tokens(ids, marks[words[:-1]])
        found, starts = self._encode_with_starts(text)
        characters = np.frombuffer(f".{text}".encode("utf-32-le", "replace"), "<U1")
        after_space = np.strings.isspace(characters[starts]) & (np.diff(starts, prepend=-1) > 0)
        firsts = np.searchsorted(starts, _sentence_starts(document))
        return _Tokens(np.array(found, np.int32), firsts, starts, after_space)

    def _token_starts(self, document: list[str]) -> Positions:
        if not self._is_encoded_by_sentence(document):
            return self._encode_with_starts(text_of(document))[1]
        sentences = zip(document, _sentence_starts(document), strict=True)
        return np.concatenate(
            [self._encode_with_starts(each)[1] + start for each, start in sentences]
        )

    def _encode_with_starts(self, text: str) -> tuple[list[int], Positions]:
        """A token of nothing but white space starts where the word after it does."""
        ids, offsets = self._tokenizer.encode_with_offsets(text)
        starts = [stop if text[start:stop].isspace() else start for start, stop in offsets]
        return ids, np.maximum.accumulate(np.array(starts, np.int64))

    def _phrases_in(self, sentence: str) -> list[Range]:
        listed = self._phrases.find(sentence) if self._phrases else ()
        return [*getattr(sentence, "phrases", ()), *listed]


def _as_bits(found: Starts, firsts: Positions) -> NDArray[np.uint8]:
    """`firsts` has each sentence's first token, or the white space before it."""
    text, starts_sentence = np.flatnonzero(~found.white_space), found.chinese_sentences
    firsts = np.searchsorted(text, firsts)
    starts_sentence[text[firsts[firsts < len(text)]]] = True
    flags = (found.words | starts_sentence) * np.uint8(WORD_START)
    starts_sentence[text[:1]] = False  # It starts with the document, so no pair is cut here.
    flags |= starts_sentence * np.uint8(SENTENCE_START)
    return flags | found.white_space * np.uint8(WHITE_SPACE)


def _sentence_starts(document: list[str]) -> list[int]:
    lengths = np.array([len(sentence) for sentence in document])
    gaps = [len(gap) for gap in gaps_of(document)[:-1]]
    return (np.cumsum(lengths + gaps) - lengths).tolist()


def _ranges_in(document: list[str], find: Callable[[str], Iterable[Range]]) -> list[Range]:
    """What `find` finds in the sentences, as ranges of the document's text."""
    return [
        (at + start, at + stop)
        for sentence, at in zip(document, _sentence_starts(document), strict=True)
        for start, stop in find(sentence)
    ]


def _inside_ranges(token_starts: NDArray[np.int64], ranges: Iterable[Range]) -> NDArray[np.bool_]:
    """True for each token that starts inside a range, after its first character."""
    inside = np.zeros(int(token_starts.max(initial=0)) + 1, bool)
    for start, stop in ranges:
        inside[start + 1 : stop] = True
    return inside[token_starts]
