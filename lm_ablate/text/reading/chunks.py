"""Working through a corpus in chunks, on several processes. Joined, they give the same documents.

One process decodes the files, which is a small part of the work, and cuts at documents' ends.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, takewhile
from pathlib import Path
from typing import NamedTuple

from lm_ablate.parallel import in_parallel
from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.reading.documents import Document, gaps_of

Documents = Iterable[list[str]]

CHUNK_CHARS = 2_000_000


class Piece(NamedTuple):
    """Whole documents of one file."""

    file: Path
    size: int
    paragraphs: Sequence[str | None] = ()
    documents: Sequence[Document] = ()  # Instead of the paragraphs, if those are already cut.


@dataclass
class Chunk:
    corpus: Corpus  # Without its files: only its settings are used.
    pieces: list[Piece]

    def __iter__(self) -> Iterator[Document]:
        for piece in self.pieces:
            documents = piece.documents or self.corpus.documents_in(piece.paragraphs)
            yield from self.corpus.unmarked(documents, piece.file)


def chunks_of(documents: Documents) -> Iterator[Documents]:
    """Documents that do not come from files form a single chunk."""
    if not isinstance(documents, Corpus):
        yield documents
        return
    corpus, has_text = replace(documents, files=[]), False
    for pieces in _bundled(piece for file in documents.files for piece in _pieces(corpus, file)):
        has_text = has_text or any(Chunk(corpus, pieces))
        yield Chunk(corpus, pieces)
    if not has_text:
        raise documents.no_text_error()


def _bundled(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += piece.size
        if size >= CHUNK_CHARS:
            yield held
            held, size = [], 0
    if held:
        yield held


def _pieces(corpus: Corpus, file: Path) -> Iterator[Piece]:
    held: list[str | None] = []
    size, paragraphs = 0, corpus.paragraphs_of(file)
    for paragraph in paragraphs:
        held.append(paragraph)
        size += len(paragraph or "") + 1
        if size > 2 * CHUNK_CHARS and paragraph is not None:
            # Where a long text is cut depends on its sentences, so they must be found here.
            rest = takewhile(lambda each: each is not None, paragraphs)
            for document in corpus.documents_in(chain(held, rest)):
                yield Piece(file, sum(map(len, document)), documents=[document])
            held, size = [], 0
        elif size > CHUNK_CHARS // 4 and paragraph is None:
            yield Piece(file, size, held)
            held, size = [], 0
    if held:
        yield Piece(file, size, held)


def sample_sentences(documents: Iterable[list[str]], chars: int, workers: int = 1) -> list[str]:
    """The distinct sentences with the lowest hashes, which the order of files cannot change.

    Each starts with the white space before it, unless that is a single space.
    """
    kept: set[tuple[int, str]] = set()
    size, max_hash = 0, 2**32
    is_in_files = isinstance(documents, Corpus)
    chunks = chunks_of(documents) if is_in_files else ([each] for each in documents)
    for hashed in in_parallel(_hashed_sentences, ((chunk, max_hash) for chunk in chunks), workers):
        kept.update(hashed)
        size += sum(len(sentence) for _, sentence in hashed)
        if size > 2 * chars:
            lowest = _lowest_hashes(kept, chars)
            if len(lowest) < len(kept):
                max_hash = lowest[-1][0]
            kept, size = set(lowest), chars
    return [sentence for _, sentence in _lowest_hashes(kept, chars)]


def _hashed_sentences(item: tuple[Documents, int]) -> list[tuple[int, str]]:
    documents, max_hash = item
    sentences = (
        sentence if gap == " " else gap + sentence
        for document in documents
        for gap, sentence in zip(gaps_of(document), document, strict=False)
    )
    hashed = ((zlib.crc32(each.encode()), each) for each in sentences)
    return [pair for pair in hashed if pair[0] <= max_hash]


def _lowest_hashes(hashed: set[tuple[int, str]], chars: int) -> list[tuple[int, str]]:
    ordered = sorted(hashed)
    for count, (_, sentence) in enumerate(ordered, start=1):
        chars -= len(sentence)
        if chars <= 0:
            return ordered[:count]
    return ordered
