"""Held-out documents as text, so that arms with any tokenizer or corpus can be asked the same."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import numpy as np

from lm_ablate.errors import InputError
from lm_ablate.evals.data import groups
from lm_ablate.evals.data.examples import Example, Splits, Standing, write_task
from lm_ablate.evals.options import corpus_errors_named_for
from lm_ablate.parallel import in_parallel
from lm_ablate.text.disk_arrays import blocks_of
from lm_ablate.text.encoding import document_hash
from lm_ablate.text.reading.chunks import Documents, chunks_of
from lm_ablate.text.reading.corpus import Corpus
from lm_ablate.text.reading.documents import is_later_part, text_of
from lm_ablate.text.splits import ensure_several_units, source_keys
from lm_ablate.text.store import TokenStore


def write_unread_text(
    name: str,
    corpora: Sequence[Corpus],
    stores: Sequence[TokenStore],
    folder: Path,
    workers: int = 1,
) -> None:
    """The documents that some store holds out, and that no store puts to another use.

    `corpora` are those of the stores of text. A store of shards spells its own.
    """
    held = {
        split: [(store, np.sort(store.split(split).documents)) for store in stores]
        for split in ("test", "validation")
    }
    test, validation = (
        np.unique(np.concatenate([store.hashes(each) for store, each in held[split]]))
        for split in held
    )
    test = np.setdiff1d(test, validation)
    unread = np.setdiff1d(np.union1d(test, validation), _trained_on(stores, [test, validation]))
    wanted = {
        "test": np.intersect1d(test, unread).tolist(),
        "validation": np.intersect1d(validation, unread).tolist(),
    }
    group_of: dict[int, int] = {}
    found: dict[int, str] = {}
    for store, documents in chain.from_iterable(zip(*held.values(), strict=True)):
        own = store.hashes(documents).tolist()
        group_of |= zip(own, store.hashes(store.groups(documents)).tolist(), strict=True)
        if store.is_of_shards:
            found |= zip(own, store.texts(documents), strict=True)
    kept = {*wanted["test"], *wanted["validation"]}

    def held_out(chunk: Documents) -> list[tuple[int, str]]:
        return [
            (number, text)
            for text in map(text_of, chunk)
            if (number := document_hash(text)) in kept
        ]

    chunks = chain.from_iterable(map(chunks_of, corpora))
    found |= dict(chain.from_iterable(in_parallel(held_out, chunks, workers)))
    splits = {
        split: [_example(n, group_of[n], found[n]) for n in each] for split, each in wanted.items()
    }
    if not splits["test"]:
        raise InputError(
            f"evals.{name}: every document that one arm holds out, another trains on. Give a text "
            f"of its own in evals.{name}.path."
        )
    count = len(corpora) + len({len(store.tokens) for store in stores if store.is_of_shards})
    source = "the corpus" if count == 1 else f"the arms' {count} corpora"
    in_stretches = any(store.tests_stretches for store in stores)
    _write(name, splits, f"held out of {source}", in_stretches, folder)


def _trained_on(stores: Sequence[TokenStore], hashes: Sequence[np.ndarray]) -> np.ndarray:
    """Those of the hashes that a training split has, which may be too many to hold."""
    sought = np.unique(np.concatenate(hashes))
    is_found = np.zeros(len(sought), bool)
    for store in stores:
        for block in map(store.hashes, blocks_of(store.split("train").documents)):
            nearest = np.searchsorted(sought, block).clip(max=len(sought) - 1)
            is_found[nearest[sought[nearest] == block]] = True
    return sought[is_found]


def write_given_text(name: str, corpus: Corpus, validation_share: float, folder: Path) -> None:
    """The text at an eval's own `path`."""
    with corpus_errors_named_for(f"evals.{name}"):
        documents = list(corpus)
    texts = list(map(text_of, documents))
    hashes = np.array(list(map(document_hash, texts)), np.uint64)
    lengths = np.array(list(map(len, texts)))
    continues = np.array(list(map(is_later_part, documents)))
    sources = source_keys(hashes, continues)
    parts = np.sort(np.unique(hashes, return_index=True)[1])  # A copy is scored once.

    def examples_of(parts: np.ndarray, keys: np.ndarray) -> dict[int, Example]:
        units = ensure_several_units(keys, lengths[parts], continues[parts]).tolist()
        numbered = zip(parts.tolist(), units, strict=True)
        return {part: _example(int(hashes[part]), unit, texts[part]) for part, unit in numbered}

    whole = examples_of(parts, sources[parts])
    _, validation = groups.cut(list(whole.values()), validation_share, "validation")
    chosen = {each.id for each in validation}
    is_chosen = np.array([each.id in chosen for each in whole.values()])
    splits = {
        split: list(examples_of(own, sources[own]).values())
        for split, own in (("test", parts[~is_chosen]), ("validation", parts[is_chosen]))
    }
    # With few sources, each is divided into stretches that are resampled apart.
    source_count = len(set(sources[parts[~is_chosen]]))
    in_stretches = source_count < len({each.group for each in splits["test"]})
    _write(name, splits, "of its own files", in_stretches, folder)


def _example(part: int, group: int, text: str) -> Example:
    return Example(f"{part:016x}", [text], f"{group:016x}", f"{group:016x}")


def _interleaved_by_source(examples: list[Example]) -> list[Example]:
    """A part of each source, then another of each, so that the first few cover many sources."""
    seen: Counter[str] = Counter()
    turns = {}
    for example in sorted(examples, key=lambda each: each.id):
        turns[example.id] = seen[example.group]
        seen[example.group] += 1
    return sorted(examples, key=lambda each: (turns[each.id], each.group))


def _write(name: str, splits: Splits, source: str, in_stretches: bool, folder: Path) -> None:
    count = len({example.group for example in splits["test"]})
    unit = "stretch(es) of text" if in_stretches else "document(s)"
    note = f"Drawn from {count:,} {unit} {source}."
    ordered = {split: _interleaved_by_source(examples) for split, examples in splits.items()}
    write_task(folder, name, {"train": []} | ordered, asdict(Standing([note])))
