"""The token store: a corpus as ids and boundary flags on disk, split by document.

A store of text holds both. A store of token shards holds only an index of their documents.
"""

import shutil
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.parallel import in_parallel
from lm_ablate.storage import atomic_file, digest, read_record, write_record
from lm_ablate.text.disk_arrays import (
    Indices,
    blocks_of,
    id_dtype,
    joined,
    mapped,
    open_saved,
    permutation,
    running_totals,
)
from lm_ablate.text.encoding import DOCUMENT_START, Encoder, document_hash
from lm_ablate.text.reading.chunks import Chunk, Documents, chunks_of
from lm_ablate.text.reading.documents import is_later_part, text_of
from lm_ablate.text.splits import SPLITS, assign_splits
from lm_ablate.text.token_shards.reading import Extent, RawIds, ShardTokens, read_places
from lm_ablate.text.tokenizers.interface import Tokenizer
from lm_ablate.text.tokenizers.loading import load_tokenizer
from lm_ablate.text.units import PhraseList

FORMAT, _TEXT_FORMAT = 2, 1  # A store of text keeps the format that every release reads.
SELECTION_FORMAT = 1
RECORD_FILE, SELECTION_FILE = "store.json", "selection.json"
# The files of a store of shards that have an entry for each document, with their types.
INDEX_COLUMNS = dict.fromkeys(("offsets", "places", "groups", "train"), "<i8")
INDEX_COLUMNS |= {"hashes": "<u8", "sources": "<i4"}
DEFAULT_HELDOUT = 0.01  # The least fraction of the tokens in each held-out split.
_PARTS_FOLDER = "parts"  # The encoded chunks, which outlast an interrupted build.
_BINARY_FILES = ("tokens.bin", "flags.bin")
_ENDS_CHECKED = 64  # About so many documents are checked whenever a store is opened.
_BLOCK_TOKENS = 1 << 17
_STRAY_CHINESE = 0.01  # Of the tokens. An English encyclopaedia has less.


@dataclass(frozen=True)
class Split:
    """Some of a store's documents. Each part of a long source document counts as one."""

    name: str
    store: "TokenStore"
    documents: Indices  # It may be a memory map. See `disk_arrays.py`.
    limit: int | None = None  # Its number of tokens, if that cuts the last document short.

    @cached_property
    def lengths(self) -> Indices:
        offsets = self.store.offsets
        lengths = mapped(lambda block: offsets[block + 1] - offsets[block], self.documents)
        if self.limit is not None:
            lengths[-1] -= max(lengths.sum() - self.limit, 0)
        return lengths

    @cached_property
    def size(self) -> int:
        return int(self.lengths.sum())

    def sample(self, tokens: int | None, seed: int) -> "Split":
        """That many tokens, from random documents. For one seed, samples are nested."""
        if tokens is None:
            return self
        if not 0 < tokens <= self.size:
            raise InputError(
                f"corpus.tokens is {tokens:,}, but the corpus has {self.size:,} to train on."
            )
        order = permutation(np.random.default_rng(seed), len(self.documents))
        totals = running_totals(self.lengths[block] for block in blocks_of(order))
        chosen = mapped(self.documents.__getitem__, order[: np.searchsorted(totals, tokens)])
        return replace(self, documents=chosen, limit=tokens)

    def where(self, is_kept: Callable[[Indices], NDArray[np.bool_]]) -> "Split":
        """The documents that pass this test, which gets a block of their numbers at a time."""
        documents = mapped(lambda block: block[is_kept(block)], self.documents)
        part = replace(self, documents=documents, limit=None)
        if self.limit is None or not is_kept(self.documents[-1:])[0]:
            return part
        return replace(part, limit=part.size - int(part.lengths[-1] - self.lengths[-1]))

    def of_sources(self, sources: Sequence[int]) -> "Split":
        return self.where(lambda block: np.isin(self.store.sources[block], sources))

    def blocks(self, share: int = 0, shares: int = 1) -> Iterator[NDArray[np.integer]]:
        """Its tokens in the order of the disk, some whole documents at a time.

        With `shares`, it gives only that contiguous share of them.
        """
        ordered = joined(blocks_of(self.documents))
        ordered.sort()
        count, store = len(ordered), self.store
        own = ordered[count * share // shares : count * (share + 1) // shares]
        for documents in blocks_of(own):
            starts, stops = store.offsets[documents], store.offsets[documents + 1]
            if self.limit is not None:
                is_cut = documents == self.documents[-1]
                stops[is_cut] = starts[is_cut] + self.lengths[-1]
            cuts = np.flatnonzero(np.diff(np.cumsum(stops - starts) // _BLOCK_TOKENS)) + 1
            for begins, ends in zip(np.split(starts, cuts), np.split(stops, cuts), strict=True):
                gaps = np.flatnonzero(begins[1:] != ends[:-1])  # Neighbours are read in one go.
                spans = zip(begins[np.append(0, gaps + 1)], ends[np.append(gaps, -1)], strict=True)
                yield np.concatenate([store.tokens[start:stop] for start, stop in spans])

    @cached_property
    def counts(self) -> Indices:
        """How often each token occurs. A sample counts its own, so the rest cannot leak in."""
        if self.name == "train" and self._is_whole:
            return self.store.unigram_counts
        counts = np.zeros_like(self.store.unigram_counts)
        for block in self.blocks():
            counts += np.bincount(block, minlength=len(counts))
        return counts

    @property
    def _is_whole(self) -> bool:
        return self is self.store.split(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_whole:  # A loader worker maps its documents instead of copying them.
            return TokenStore.split, (self.store, self.name)
        return Split, (self.name, self.store, self.documents, self.limit)


class TokenStore:
    tokens: Any  # An array, or `ShardTokens`.
    offsets: Indices  # (documents + 1,)
    unigram_counts: Indices  # Of `train`.

    def __init__(
        self, folder: Path | str, tokenizer: Tokenizer | None = None, selection: Path | None = None
    ) -> None:
        """`tokenizer` spares loading the store's own.

        `selection` is a folder from `select_documents`, which then decides the training split.
        """
        self.folder, self._selection = Path(folder), selection
        record = read_record(self.folder / RECORD_FILE, FORMAT)
        self.tokenizer = tokenizer or load_tokenizer(self.folder)
        self.phrases: int = record.get("phrases", 0)
        self.tests_stretches: bool = record.get("tests_stretches", False)
        unsegmented = record.get("unsegmented", 0)
        self.has_unsegmented_chinese: bool = unsegmented > _STRAY_CHINESE * record["tokens"]
        self._opened: dict[str, Split] = {}
        try:
            if "shards" in record:
                self._open_index(record["shards"])
            else:
                self._open(record["dtype"])
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise InputError(
                f"The token store {self.folder} is damaged ({error}). Delete it to rebuild it."
            ) from error
        self.kept: dict[str, int] = {}  # What the selection has kept, and of how much.
        if selection:
            self.kept = read_record(selection / SELECTION_FILE, SELECTION_FORMAT)
            self.unigram_counts = np.array(open_saved(column_file(selection, "unigram_counts")))
            self._opened["train"] = Split(
                "train", self, open_saved(column_file(selection, "train"))
            )

    def _open_index(self, shards: dict[str, Any]) -> None:
        places = read_places(self.folder / shards["places"])
        extents = [
            Extent(str(self.folder / copy), None, *rest) if copy else Extent(*place, *rest)
            for place, (copy, *rest) in zip(places, shards["extents"], strict=False)
        ]
        columns = {
            name: open_saved(column_file(self.folder, name), dtype)
            for name, dtype in INDEX_COLUMNS.items()
        }
        self.offsets, self.sources = columns["offsets"], columns["sources"]
        self._hashes, self._groups = columns["hashes"], columns["groups"]
        words = self.tokenizer, shards["segment"], shards["phrases"]
        self.tokens = ShardTokens(RawIds(extents), self.offsets, columns["places"], *words)
        self._opened["train"] = Split("train", self, columns["train"])
        with np.load(self.folder / "documents.npz") as documents:
            self.unigram_counts = documents["unigram_counts"]
            for name in SPLITS[1:]:
                self._opened[name] = self._sorted_split(name, np.sort(documents[name]))

    def _open(self, dtype: str) -> None:
        self.tokens = np.memmap(self.folder / "tokens.bin", dtype, "r")
        self.flags = np.memmap(self.folder / "flags.bin", np.uint8, "r")
        with np.load(self.folder / "documents.npz") as documents:
            self.offsets = documents["offsets"]
            self._hashes = documents["hashes"]
            self._splits = documents["splits"]
            self._groups = documents.get("groups")
            # Each document's entry of `corpus.path`, in a store that was built for weights.
            self.sources = documents.get("sources", np.zeros_like(self._splits)).astype(np.int64)
            self.unigram_counts = documents["unigram_counts"]
        if not len(self.tokens) == len(self.flags) == self.offsets[-1]:
            raise ValueError("its files disagree on the number of tokens")
        self._check_ends(1 + len(self.offsets) // _ENDS_CHECKED)

    def _check_ends(self, step: int) -> None:
        starts, ends = self.offsets[:-1:step], self.offsets[1::step] - 1
        if (self.tokens[ends] != self.tokenizer.specials.eod).any():
            raise ValueError("a document does not end where it should")
        if not (self.flags[starts] & DOCUMENT_START).all():
            raise ValueError("a document does not start where it should")

    def verify(self) -> None:
        """For a store that has no checksums. Reads all of it, and raises a `ValueError`."""
        if self.is_of_shards:
            raise ValueError("an index of shards can be checked only by its checksums")
        self._check_ends(1)
        size = len(self.unigram_counts)
        counts = _training_counts(self.tokens, self.offsets, self._splits, size)
        if not np.array_equal(counts, self.unigram_counts):
            raise ValueError("its tokens are not those that were counted")
        held = (
            self.tokens[self.offsets[n] : self.offsets[n + 1]] for n in self._splits.nonzero()[0]
        )
        if not counts[0] and not all(document.all() for document in held):  # Not in `counts`.
            raise ValueError("some of its tokens are overwritten with zeros")

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader worker reopens it instead of copying it."""
        return TokenStore, (self.folder, None, self._selection)

    @property
    def is_of_shards(self) -> bool:
        return isinstance(self.tokens, ShardTokens)

    def split(self, name: str) -> Split:
        """Its documents stand in order of their hashes, so the order of files has no effect."""
        if name not in self._opened:
            chosen = np.flatnonzero(self._splits == SPLITS.index(name))
            self._opened[name] = self._sorted_split(name, chosen)
        return self._opened[name]

    def _sorted_split(self, name: str, documents: Indices) -> Split:
        return Split(name, self, documents[np.argsort(self._hashes[documents], kind="stable")])

    def read(self, places: Indices, sentences: bool) -> tuple[Indices, NDArray[np.uint8]]:
        """The tokens and flags at `places`. Shards show their sentences only if asked to."""
        if self.is_of_shards:
            return self.tokens.read(places, sentences)
        return np.asarray(self.tokens)[places].astype(np.int64), np.asarray(self.flags)[places]

    def texts(self, documents: Indices) -> Iterator[str]:
        """For a store of shards, which has no text but what its ids spell."""
        return (self.tokenizer.restore(self.tokens.text_ids(each)) for each in documents)

    def sum_by_source(self, blocks: Iterable[tuple[Indices, Indices]], sources: int) -> Indices:
        """Each block has documents, and an amount for each. Gives at least so many sums."""
        sums = np.zeros(sources, np.int64)
        for documents, amounts in blocks:
            found = np.bincount(self.sources[documents], amounts, len(sums)).astype(np.int64)
            sums = found + np.pad(sums, (0, len(found) - len(sums)))
        return sums

    def hashes(self, documents: Indices) -> NDArray[np.uint64]:
        """The `document_hash` of each."""
        return self._hashes[documents]

    def groups(self, documents: NDArray[np.int64]) -> NDArray[np.int64]:
        """The unit by which each document is resampled, as the number of that unit's first part."""
        return documents if self._groups is None else self._groups[documents]

    def unigram_log_probabilities(self) -> NDArray[np.float64]:
        return smoothed_log_probabilities(self.split("train").counts)


def column_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.bin"


def smoothed_log_probabilities(counts: NDArray[np.integer]) -> NDArray[np.float64]:
    smoothed = counts + 1.0
    return np.log(smoothed / smoothed.sum())


def build_store(
    documents: Documents,
    tokenizer: Tokenizer,
    folder: Path,
    heldout: float = DEFAULT_HELDOUT,
    *,
    segment: bool = False,
    phrases: PhraseList | None = None,
    others: Sequence[Documents] = (),
    workers: int = 1,
    resumes: bool = False,
) -> TokenStore:
    """Encode documents, given as sentences, holding only a few in memory at a time.

    `others` are further sources, which can then be given weights. `resumes` says that an earlier
    attempt in this folder had the same tokenizer and settings, so its finished chunks are kept.
    """
    if not 0 < heldout < 1 / 3:
        raise InputError(f"corpus.heldout is {heldout}; it must lie between 0 and 1/3.")
    dtype = id_dtype(tokenizer.vocab_size)
    if not resumes:
        shutil.rmtree(folder / _PARTS_FOLDER, ignore_errors=True)
    encoder = Encoder(tokenizer, segment, phrases)
    found = _encode_corpus([documents, *others], encoder, dtype, folder, workers)
    offsets = np.concatenate([[0], np.cumsum(found.lengths)])
    splits, groups, tests_stretches = assign_splits(
        found.hashes, found.lengths, found.continues, heldout
    )
    stored = np.memmap(folder / "tokens.bin", dtype, "r")
    counts = _training_counts(stored, offsets, splits, tokenizer.vocab_size)
    arrays: dict[str, Any] = {
        "offsets": offsets,
        "hashes": found.hashes,
        "splits": splits,
        "unigram_counts": counts,
    }
    if others:
        arrays["sources"] = found.sources
    if found.continues.any():
        arrays["groups"] = groups
    with atomic_file(folder / "documents.npz") as file:
        np.savez(file, **arrays)
    tokenizer.save(folder)
    record = {
        "dtype": dtype,
        "tokens": int(offsets[-1]),
        "documents": len(found.hashes),
        "phrases": found.phrases,
        "unsegmented": found.unsegmented,
    }
    if tests_stretches:
        record["tests_stretches"] = True
    write_record(folder / RECORD_FILE, record, _TEXT_FORMAT)
    shutil.rmtree(folder / _PARTS_FOLDER)
    return TokenStore(folder, tokenizer)


def _training_counts(
    tokens: np.memmap, offsets: NDArray[np.int64], splits: NDArray[np.uint8], vocab_size: int
) -> NDArray[np.int64]:
    counts = np.zeros(vocab_size, np.int64)
    with Path(str(tokens.filename)).open("rb") as file:  # Mapped pages would count as memory.
        while len(block := np.fromfile(file, tokens.dtype, 1 << 15)):
            counts += np.bincount(block, minlength=vocab_size)
    for held in np.flatnonzero(splits):
        np.subtract.at(counts, tokens[offsets[held] : offsets[held + 1]], 1)
    return counts


@dataclass
class _EncodedCorpus:
    """Each array has an entry for each document."""

    lengths: NDArray[np.int64]
    hashes: NDArray[np.uint64]
    continues: NDArray[np.bool_]  # Whether it is a later part of its source document.
    sources: NDArray[np.uint16]
    phrases: int
    unsegmented: int


def _encode_corpus(
    sources: Sequence[Documents], encoder: Encoder, dtype: str, folder: Path, workers: int
) -> _EncodedCorpus:
    """Writes the tokens and flags, chunk by chunk. Parts in `folder` must be of this `encoder`."""

    def encode(item: tuple[int, tuple[int, Documents]]) -> tuple[int, Path]:
        number, (source, chunk) = item
        pieces = chunk.pieces if isinstance(chunk, Chunk) else []
        content = [[piece.paragraphs, list(map(text_of, piece.documents))] for piece in pieces]
        part = folder / _PARTS_FOLDER / f"{number}-{digest(content)}.npz"
        if not part.exists():
            _write_part(chunk, encoder, dtype, part)
        return source, part

    chunks = ((n, chunk) for n, source in enumerate(sources) for chunk in chunks_of(source))
    parts = list(in_parallel(encode, enumerate(chunks), workers))
    for name in _BINARY_FILES:
        with atomic_file(folder / name) as whole:
            for _, part in parts:
                with part.with_suffix(f".{name}").open("rb") as file:
                    shutil.copyfileobj(file, whole)
    found = [_read_part(part) for _, part in parts]
    numbers = np.array([source for source, _ in parts], np.uint16)
    return _EncodedCorpus(
        lengths=np.concatenate([each["lengths"] for each in found]),
        hashes=np.concatenate([each["hashes"] for each in found]),
        continues=np.concatenate([each["continues"] for each in found]),
        sources=numbers.repeat([len(each["hashes"]) for each in found]),
        phrases=sum(int(each["phrases"]) for each in found),
        unsegmented=sum(int(each["unsegmented"]) for each in found),
    )


def _write_part(documents: Documents, encoder: Encoder, dtype: str, part: Path) -> None:
    lengths, hashes, continues = array("q"), array("Q"), array("B")
    encoder.phrases = encoder.unsegmented = 0
    with (
        atomic_file(part.with_suffix(".tokens.bin")) as tokens_file,
        atomic_file(part.with_suffix(".flags.bin")) as flags_file,
    ):
        for document in documents:
            tokens, flags = encoder(document)
            tokens_file.write(tokens.astype(dtype).tobytes())
            flags_file.write(flags.tobytes())
            lengths.append(len(tokens))
            hashes.append(document_hash(text_of(document)))
            continues.append(is_later_part(document))
    with atomic_file(part) as file:  # Last, since it says that the part is whole.
        np.savez(
            file,
            lengths=np.array(lengths),
            hashes=np.array(hashes),
            continues=np.array(continues, bool),
            phrases=encoder.phrases,
            unsegmented=encoder.unsegmented,
        )


def _read_part(part: Path) -> dict[str, Any]:
    with np.load(part) as arrays:
        return dict(arrays)
