"""What a look at the start of a corpus's files tells about how to read them.

Its findings reach stages' keys, so the sample and the thresholds must stay as they are.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import regex

from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.reading.formats import ONCE_PLAIN_TEXT, detect_format
from lm_ablate.text.reading.mends import encoding_warning, is_unicode_despite
from lm_ablate.text.reading.sentences import OTHER_END, chinese_sentences, split_sentences

_MOST_FILES, _SAMPLE_CHARS = 64, 1_000_000
_OTHER_ENDS = 0.02  # Of the sentences. An English encyclopaedia quotes far fewer.
_TRAITS = {
    "dotted": regex.compile("İ|I\u0307"),
    "joiner": regex.compile(r"\p{L}\p{M}*\u200c"),
    "signs": regex.compile(r"(?V1)\p{L}[[\p{M}\u200d]--[\u0300-\u036f\p{Variation_Selector}]]"),
}
_TRAIT_SHARE = 1e-4  # Of the characters.
_ENDS_IN_A_MARK = regex.compile(r"\p{P}$")
_HUGE_SENTENCE = 1000


@dataclass
class Survey:
    formats: dict[str, int]  # How many files have each.
    mends: list[str]
    traits: list[str]  # Of `_TRAITS`, which tokenizers and phrases may have to respect.
    warnings: list[str]

    def needs_spelling(self, lowercase: bool = True, by_word: bool = False) -> bool:
        relevant = {"dotted": lowercase, "joiner": True, "signs": by_word}
        return any(relevant[trait] for trait in self.traits)


def survey(corpus: Corpus, key: str = "corpus") -> Survey:
    """The files must stand in an order that does not depend on their names."""
    is_detected = corpus.format == "auto"
    formats = Counter(
        detect_format(file, corpus.encoding) if is_detected else corpus.format
        for file in corpus.files
    )
    paragraphs = list(sample_of(corpus))
    text = "\n".join(paragraphs)
    sentences = [
        part
        for paragraph in paragraphs
        for sentence in split_sentences(paragraph, True)
        for part in (chinese_sentences(sentence) if "。" in sentence else [sentence])
    ]
    is_auto = corpus.sentences == "auto"
    overruled = [file for file in corpus.files if is_unicode_despite(file, corpus.encoding)]
    found = {
        "encoding": overruled,
        "layout": is_detected and formats.keys() & ONCE_PLAIN_TEXT,
        "ends": is_auto and len(OTHER_END.findall(text)) > _OTHER_ENDS * len(sentences),
    }
    warnings = [encoding_warning(overruled, corpus.encoding, key)] if overruled else []
    if sentences and corpus.sentences != "line" and _lacks_ends(paragraphs, sentences):
        warnings.append(
            f"Warning: much of the text has no marks between its sentences, which are "
            f"{len(text) // len(sentences):,} characters long on average. If each line is one, set "
            f"{key}.sentences=line."
        )
    return Survey(
        dict(formats),
        [name for name, is_needed in found.items() if is_needed],
        [n for n, each in _TRAITS.items() if len(each.findall(text)) > _TRAIT_SHARE * len(text)],
        warnings,
    )


def with_mends(corpus: Corpus, mends: list[str]) -> Corpus:
    return replace(corpus, sentences="unicode") if "ends" in mends else corpus


def sample_of(corpus: Corpus) -> Iterator[str]:
    """Paragraphs from the start of some of the files."""
    files = corpus.files[:_MOST_FILES]
    for file in files:
        room = _SAMPLE_CHARS // len(files)
        for paragraph in filter(None, corpus.paragraphs_of(file)):
            yield paragraph if len(paragraph) <= room else paragraph[:room]
            if (room := room - len(paragraph)) <= 0:
                break


def _lacks_ends(paragraphs: list[str], sentences: list[str]) -> bool:
    """Wrapping fills each line but a paragraph's last. A short one without a mark is a sentence."""
    inner = [line for paragraph in paragraphs for line in paragraph.split("\n")[:-1]]
    full = sorted(map(len, inner))[len(inner) * 9 // 10] if inner else 0
    short = sum(len(line) < 0.75 * full and not _ENDS_IN_A_MARK.search(line) for line in inner)
    lines = len(inner) + len(paragraphs)
    huge = sum(len(each) for each in sentences if len(each) > _HUGE_SENTENCE)
    is_mostly_huge = 2 * huge > sum(map(len, sentences)) and len(inner) > len(paragraphs)
    return short > 0.2 * lines or lines > 5 * len(sentences) or is_mostly_huge
