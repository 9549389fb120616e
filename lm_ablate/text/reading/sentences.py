"""Cutting paragraphs into sentences at spaces.

Chinese sentences end without a space. Encoding them apart would give each a word mark that the
same text lacks in a task, so `boundaries.py` finds their ends among the tokens instead.
"""

import re
from collections.abc import Iterator
from operator import add

MAX_SENTENCE_CHARS = 2000
HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003134f"

_ABBREVIATIONS = (
    "Mr Ms Dr St Mt Jr Sr Lt vs cf",
    "Mrs Gen Col Rev Hon Sen Gov",
    "Prof Capt",
    "Messrs",
)
# A look-behind has one length, hence the groups.
_NO_ABBREVIATION = "".join(rf"(?<!\b(?i:{'|'.join(g.split())})\.)" for g in _ABBREVIATIONS)
_END = rf"([.!?](?=[\"'”’)\] ])(?<![ .(][^\W\d_]\.){_NO_ABBREVIATION}[\"'”’)\]]*) "
_END_BEFORE_CAPITAL = re.compile(_END + r"(?=[\"'“‘(\[]*[^\W\da-z])")
_END_BEFORE_ANY_LETTER = re.compile(_END + r"(?=[\"'“‘(\[]*[^\W\d])")


def split_sentences(paragraph: str) -> list[str]:
    if not (text := _with_single_spaces(paragraph)):
        return []
    end = _END_BEFORE_ANY_LETTER if text.islower() else _END_BEFORE_CAPITAL
    parts = end.split(text)  # A sentence, its closing marks, the next sentence, ...
    sentences = [*map(add, parts[::2], parts[1::2]), parts[-1]]
    if len(text) <= MAX_SENTENCE_CHARS or max(map(len, sentences)) <= MAX_SENTENCE_CHARS:
        return sentences
    return [part for sentence in sentences for part in _shorten(sentence)]


def _with_single_spaces(paragraph: str) -> str:
    text = paragraph.replace("\n", " ")
    if not text.isprintable():  # Rare, and splitting into words is slow.
        return " ".join(text.replace("\0", " ").split())
    while len(shorter := text.replace("  ", " ")) < len(text):
        text = shorter
    return text.strip()


def _shorten(sentence: str) -> Iterator[str]:
    start = 0
    while len(sentence) - start > MAX_SENTENCE_CHARS:
        limit = start + MAX_SENTENCE_CHARS
        stop = sentence.rfind("。", start, limit) + 1 or sentence.rfind(" ", start, limit) + 1
        yield sentence[start : stop or limit].strip()
        start = stop or limit
    yield sentence[start:].strip()
