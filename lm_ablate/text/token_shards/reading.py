"""Reading ids from their shards, as one long array and as a token store's documents."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.storage import read_record, signature_of, write_record
from lm_ablate.text.disk_arrays import Indices
from lm_ablate.text.encoding import Encoder
from lm_ablate.text.tokenizers.interface import Tokenizer
from lm_ablate.text.units import PhraseList

PLACES_FORMAT = 1
_CACHED_DOCUMENTS = 1024  # A lane reads one for many steps.

Ids = NDArray[np.int32]


class Place(NamedTuple):
    """Where a file lies, and its `signature_of` when its content was last known."""

    path: str
    signature: list[int]


def write_places(file: Path, places: Sequence[Place]) -> None:
    write_record(file, {"files": places}, PLACES_FORMAT)


def read_places(file: Path) -> list[Place]:
    return [Place(*each) for each in read_record(file, PLACES_FORMAT)["files"]]


class Extent(NamedTuple):
    """A file's part of the long array."""

    path: str
    signature: list[int] | None  # None for a copy of ours.
    dtype: str
    length: int
    header: int


class RawIds:
    """The ids of all the files, end to end.

    A file is open only during a read, so there may be any number, and a fork shares no state. It
    is not mapped, since a mapped file that is cut short would kill the process.
    """

    def __init__(self, extents: Sequence[Extent]) -> None:
        self.extents = extents
        self.starts = np.cumsum([0, *(each.length for each in extents)])
        self.size = int(self.starts[-1])

    def file_at(self, place: int) -> int:
        return int(np.searchsorted(self.starts, place, "right")) - 1

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        parts: list[NDArray[np.integer]] = [np.zeros(0, np.int64)]
        while start < stop:
            number = self.file_at(start)
            first = start - int(self.starts[number])
            count = min(stop - start, self.extents[number].length - first)
            parts.append(_read(self.extents[number], first, count))
            start += count
        return np.concatenate(parts, dtype=np.int64, casting="unsafe")


def _read(extent: Extent, first: int, count: int) -> NDArray[np.integer]:
    width = np.dtype(extent.dtype).itemsize
    try:
        with open(extent.path, "rb") as file:  # noqa: PTH123
            file.seek(extent.header + first * width)
            content, now = file.read(count * width), signature_of(file.fileno())
    except OSError as error:
        raise InputError(
            f"The token shard {extent.path} cannot be read: {error.strerror}. If it has moved, "
            "run the study with its new corpus.path."
        ) from error
    if extent.signature not in (None, now) or len(content) < count * width:
        raise InputError(f"{extent.path} changed after the study was planned. Run it again.")
    return np.frombuffer(content, extent.dtype)


class ShardTokens:
    """Stands in for a store's array of tokens. It takes a slice, or an array of places.

    Whatever parts the documents in the shards, here each is framed as `Encoder` frames a text.
    """

    def __init__(
        self,
        raw: RawIds,
        offsets: Indices,
        places: Indices,
        tokenizer: Tokenizer,
        segment: bool,
        phrases: Sequence[str],
    ) -> None:
        """`places` has where each document's text starts in `raw`."""
        self._raw, self._offsets, self._places = raw, offsets, places
        self._tokenizer, self._segment, self._phrases = tokenizer, segment, phrases
        self._opening = len(tokenizer.opening)
        self._with_flags = lru_cache(_CACHED_DOCUMENTS)(self._find_flags)

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, places: slice | Indices) -> NDArray[Any]:
        if isinstance(places, slice):
            return self._between(*places.indices(len(self))[:2])
        flat = np.ravel(places)
        tokens = np.empty(len(flat), np.int32)
        for _, run in self._runs(flat):
            low = flat[run].min()
            tokens[run] = self._between(low, flat[run].max() + 1)[flat[run] - low]
        return tokens.reshape(np.shape(places))

    def read(self, places: Indices, sentences: bool) -> tuple[Indices, NDArray[np.uint8]]:
        flat = places.ravel()
        tokens, flags = np.empty(len(flat), np.int64), np.empty(len(flat), np.uint8)
        for document, run in self._runs(flat):
            inside = flat[run] - self._offsets[document]
            tokens[run], flags[run] = (x[inside] for x in self._with_flags(document, sentences))
        return tokens.reshape(places.shape), flags.reshape(places.shape)

    def text_ids(self, document: int) -> NDArray[np.int64]:
        """Without its framing."""
        start = int(self._places[document])
        length = int(self._offsets[document + 1] - self._offsets[document])
        return self._raw.read(start, start + length - 1 - self._opening)

    def _runs(self, places: Indices) -> list[tuple[int, slice]]:
        """Each run of `places` that lies within one document, after that document."""
        documents = np.searchsorted(self._offsets, places, "right") - 1
        edges = [*np.flatnonzero(np.diff(documents, prepend=-1)).tolist(), len(places)]
        return [(int(documents[start]), slice(start, stop)) for start, stop in pairwise(edges)]

    def _between(self, start: int, stop: int) -> Ids:
        if start >= stop:
            return np.zeros(0, np.int32)
        first, last = np.searchsorted(self._offsets, [start, stop - 1], "right") - 1
        edges = self._offsets[first : last + 2]
        shifts = self._places[first : last + 1] - edges[:-1] - self._opening
        places = np.arange(start, stop) + shifts.repeat(np.diff(edges.clip(start, stop)))
        places = places.clip(0, self._raw.size - 1)  # The framing may lie outside.
        low = int(places.min())
        tokens = self._raw.read(low, int(places.max()) + 1)[places - low].astype(np.int32)
        for marks, token in (
            (edges, self._tokenizer.bos),
            (edges - 1, self._tokenizer.specials.eod),
        ):
            if token is not None:
                tokens[marks[(marks >= start) & (marks < stop)] - start] = token
        return tokens

    @cached_property
    def _encoder(self) -> Encoder:
        phrases = PhraseList(self._phrases) if self._phrases else None
        return Encoder(self._tokenizer, self._segment, phrases)

    def _find_flags(self, document: int, sentences: bool) -> tuple[Ids, NDArray[np.uint8]]:
        return self._encoder.with_flags(self.text_ids(document).astype(np.int32), sentences)
