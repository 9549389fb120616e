"""Words and phrases as the text has them, whatever the tokenizer: folding and finding them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

import regex

from lm_ablate.text.reading.chunks import Documents, sample_sentences
from lm_ablate.text.reading.sentences import HAN

Range = tuple[int, int]  # Of characters.

WORD = rf"[\w--[{HAN}]]+"  # For `regex.V1`, whose letters include vowel signs and joiners.
# A phrase starts and ends where these do.
_ATOM = regex.compile(rf"[{HAN}]|{WORD}|\S", regex.V1)
_HAN_RUN = re.compile(f"[{HAN}]+")

_PHRASE_SAMPLE_CHARS = 10_000_000
_MIN_PAIR_COUNT = 3
_MIN_NORMALISED_PMI = 0.4
_LETTER_RUN_OR_SYMBOL = re.compile(rf"[{HAN}]+|[^\W\d{HAN}]+|\S")
_NAME = re.compile(r"(?<=[a-z,;] )[A-Z][a-z]+(?: (?:of )?[A-Z][a-z]+)+")


def folded(text: str, lowercase: bool = True) -> str:
    """The one normal form of text, for tokenizers and phrases alike."""
    text = unicodedata.normalize("NFKC", text)
    # Python would lower İ to two characters, which no word is typed with.
    return text.replace("İ", "i").lower() if lowercase else text


def chinese_words(sentence: str) -> Iterator[Range]:
    import rjieba  # It takes a moment to load its dictionary.

    for run in _HAN_RUN.finditer(sentence):
        for _, start, stop in rjieba.tokenize(run[0]):
            yield run.start() + start, run.start() + stop


class PhraseList:
    """Finds the longest listed phrase at each place, whatever its case and spacing."""

    def __init__(self, phrases: Iterable[str]) -> None:
        self._phrases = {tuple(map(self._fold, _ATOM.findall(p))) for p in phrases} - {()}
        self._lengths: dict[str, set[int]] = {}
        for atoms in self._phrases:
            self._lengths.setdefault(atoms[0], set()).add(len(atoms))

    def _fold(self, atom: str) -> str:
        return folded(atom).casefold()

    def find(self, sentence: str) -> Iterator[Range]:
        matches = list(_ATOM.finditer(sentence))
        atoms, at = [self._fold(match[0]) for match in matches], 0
        while at < len(atoms):
            lengths = (n for n in self._lengths.get(atoms[at], ()) if at + n <= len(atoms))
            size = max(
                (n for n in lengths if tuple(atoms[at : at + n]) in self._phrases), default=0
            )
            if size:
                yield matches[at].start(), matches[at + size - 1].end()
            at += size or 1


def find_phrases(documents: Documents) -> list[str]:
    """A corpus's phrases: names of several capitalised words, and collocations of two words.

    A collocation has a high normalised pointwise mutual information, which is 0 for independent
    words and 1 for words that never occur apart.
    """
    names: set[str] = set()
    words: Counter[str] = Counter()
    pairs: Counter[tuple[str, str]] = Counter()
    for sentence in sample_sentences(documents, _PHRASE_SAMPLE_CHARS):
        names.update(_NAME.findall(" ".join(sentence.split())))
        found = _words(sentence.lower())
        words.update(found)
        pairs.update(pairwise(found))
    total = words.total()
    phrases = [
        f"{first} {second}"
        for (first, second), count in pairs.items()
        if count >= _MIN_PAIR_COUNT and first.isalpha() and second.isalpha()
        if math.log(count * total / words[first] / words[second])
        >= _MIN_NORMALISED_PMI * math.log(total / count)
    ]
    return sorted({*names, *phrases})


def _words(sentence: str) -> list[str]:
    runs = _LETTER_RUN_OR_SYMBOL.findall(sentence)
    if sentence.isascii():
        return runs
    words = []
    for run in runs:
        if _HAN_RUN.match(run):
            words += [run[start:stop] for start, stop in chinese_words(run)]
        else:
            words.append(run)
    return words
