"""Making a token store of shards: an index of their documents, with no copy of their ids.

The documents get the hashes, the splits and the order that their text would get.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.parallel import in_parallel
from lm_ablate.storage import atomic_file, write_record
from lm_ablate.text import disk_arrays
from lm_ablate.text.disk_arrays import Indices, blocks_of, joined, numbers, save_blocks
from lm_ablate.text.encoding import document_hash
from lm_ablate.text.reading.corpus import document_of
from lm_ablate.text.splits import SPLITS, assign_splits, ensure_several_units, heldout_quota
from lm_ablate.text.store import (
    DEFAULT_HELDOUT,
    FORMAT,
    INDEX_COLUMNS,
    RECORD_FILE,
    TokenStore,
    column_file,
)
from lm_ablate.text.token_shards.corpus import ShardText
from lm_ablate.text.units import PhraseList, find_phrases

# In each held-out split. No eval needs more, and all of it is held in memory as text.
MOST_HELDOUT_TOKENS = 1 << 22
_TOKENS_IN_A_TASK = 1 << 24
_SAMPLED_DOCUMENTS = 2048  # In which phrases are looked for.
_TRAIN, _VALIDATION, _TEST = range(len(SPLITS))
_PART = np.dtype(
    [
        ("place", "i8"),
        ("length", "i8"),  # With its framing.
        ("hash", "u8"),
        ("key", "u8"),  # The hash of its document's first part.
        ("first", "i8"),  # The place of that part.
        ("source", "i4"),
        ("split", "i4"),  # The one that its file's name gives it.
    ]
)

Parts = NDArray[Any]


def index_shards(
    text: ShardText,
    folder: Path,
    places: Path,
    heldout: float = DEFAULT_HELDOUT,
    *,
    segment: bool = False,
    phrases: Sequence[str] = (),
    finds_phrases: bool = False,
    workers: int = 1,
) -> TokenStore:
    """`places` is the file that says, whenever the store is opened, where its shards lie."""
    parts, counts = _scan(text, folder, workers)
    if not len(parts):
        raise InputError(
            f"corpus.path: there is no text in the shards, such as {text.corpus.files[0]}. Their "
            "ids are all separators or white space."
        )
    held, groups, tests_stretches = _held_out(parts, heldout, text)
    held_hashes = np.unique(parts["hash"][np.concatenate(list(held.values()))])

    def is_trained(at: Indices) -> NDArray[np.bool_]:
        nearest = np.searchsorted(held_hashes, parts["hash"][at]).clip(max=len(held_hashes) - 1)
        return (parts["split"][at] == _TRAIN) & (held_hashes[nearest] != parts["hash"][at])

    trained = (at[is_trained(at)] for at in numbers(len(parts)))
    order = disk_arrays.sorted_by(((parts["hash"][at], at) for at in trained), 1)
    if not len(order):
        raise InputError("corpus.path: every document of the shards is also in a held-out shard.")
    for at in numbers(len(parts)):
        for part in parts[at[~is_trained(at)]]:
            length = part["length"] - len(_framing(text))
            np.subtract.at(counts, text.raw.read(part["place"], part["place"] + length), 1)
    np.add.at(counts, _framing(text), len(order))

    columns = {
        "offsets": disk_arrays.running_totals(blocks_of(parts["length"])),
        "places": parts["place"],
        "hashes": parts["hash"],
        "sources": parts["source"],
        "groups": groups,
        "train": order,
    }
    for name, dtype in INDEX_COLUMNS.items():
        save_blocks(column_file(folder, name), blocks_of(columns[name]), dtype)
    with atomic_file(folder / "documents.npz") as file:
        np.savez(file, unigram_counts=counts, validation=held["validation"], test=held["test"])
    text.tokenizer.save(folder)
    extents = [  # The name of our copy, if there is one, and then the type, length and header.
        [Path(each.path).name if each.signature is None else None, *each[2:]]
        for each in text.raw.extents
    ]
    record: dict[str, Any] = {
        "tokens": int(columns["offsets"][-1]),
        "documents": len(parts),
        "tests_stretches": tests_stretches,
        "shards": {
            "places": os.path.relpath(places, folder),
            "extents": extents,
            "segment": segment,
            "phrases": list(phrases),
        },
    }
    write_record(folder / RECORD_FILE, record, FORMAT)
    if phrases or finds_phrases:
        store = TokenStore(folder, text.tokenizer)
        sample = list(map(document_of, store.texts(order[:_SAMPLED_DOCUMENTS])))
        listed = [*find_phrases(sample), *phrases] if finds_phrases else list(phrases)
        finder = PhraseList(listed)
        record["shards"]["phrases"] = listed
        record["phrases"] = sum(len([*finder.find(each)]) for one in sample for each in one)
        write_record(folder / RECORD_FILE, record, FORMAT)
    return TokenStore(folder, text.tokenizer)


def _framing(text: ShardText) -> list[int]:
    return [*text.tokenizer.opening, text.tokenizer.specials.eod]


def _scan(text: ShardText, folder: Path, workers: int) -> tuple[Parts, Indices]:
    """All the parts, and how often each id occurs in them."""
    size, scratch, framing = text.tokenizer.vocab_size, folder / "parts", len(_framing(text))

    def scan(start: int) -> Indices:
        counts = np.zeros(size, np.int64)

        def entries() -> Iterator[tuple[int, ...]]:
            for part in text.parts(start, start + _TOKENS_IN_A_TASK):
                np.add.at(counts, part.ids, 1)
                own = document_hash(part.text)
                if not part.continues:
                    file = text.corpus.shards[text.raw.file_at(part.place)]
                    shared = own, part.place, file.source, SPLITS.index(file.split)
                yield part.place, len(part.ids) + framing, own, *shared

        found = entries()
        with atomic_file(scratch / str(start), durable=False) as file:
            while len(block := np.fromiter(islice(found, disk_arrays.BLOCK), _PART)):
                file.write(block.tobytes())
        return counts

    starts = range(0, text.raw.size, _TOKENS_IN_A_TASK)
    counts = sum(in_parallel(scan, starts, workers), np.zeros(size, np.int64))
    files = (disk_arrays.open_saved(scratch / str(start), _PART) for start in starts)
    parts = joined((block for file in files for block in blocks_of(file)), _PART)
    shutil.rmtree(scratch)
    return parts, counts


def _held_out(
    parts: Parts, heldout: float, text: ShardText
) -> tuple[dict[str, Indices], Indices, bool]:
    """The parts of each held-out split, each part's group, and whether `test` has stretches."""
    groups = joined(numbers(len(parts)))
    for at in numbers(len(parts)):
        opens = np.maximum.accumulate(np.where(parts["first"][at] == parts["place"][at], at, 0))
        groups[at] = np.maximum(opens, groups[at[0] - 1] if at[0] else 0)
    sizes = np.zeros(len(SPLITS), np.int64)
    for block in blocks_of(parts):
        np.add.at(sizes, block["split"], block["length"])

    if not sizes[_VALIDATION] + sizes[_TEST]:
        quota = min(heldout_quota(int(sizes.sum()), heldout), MOST_HELDOUT_TOKENS)
        chosen = _lowest(parts, _TRAIN, 3 * quota)
        own = parts[chosen]
        found = assign_splits(own["hash"], own["length"], _continues(own), heldout, quota)
        groups[chosen] = chosen[found.groups]
        held = {name: chosen[found.splits == SPLITS.index(name)] for name in SPLITS[1:]}
        return held, groups, found.tests_stretches

    if sizes[_VALIDATION] and sizes[_TEST]:
        test, validation = (_first(parts, _units(parts, each)) for each in (_TEST, _VALIDATION))
    else:
        units = _units(parts, _TEST if sizes[_TEST] else _VALIDATION)
        test = _first(parts, units, min(MOST_HELDOUT_TOKENS, sizes[1:].sum() // 2))
        validation = _first(parts, units[len(test) :])
    validation = validation[~np.isin(parts["hash"][validation["at"]], parts["hash"][test["at"]])]
    if not len(validation):
        file = next(each.path for each in text.corpus.shards if each.split != "train")
        raise InputError(
            f"The held-out shards, such as {file}, need two distinct documents, for the validation "
            "and the test split. Add text, or lower corpus.document_chars to cut a long one."
        )
    for units in (validation, test):
        at = units["at"]
        units["key"] = ensure_several_units(
            units["key"], parts["length"][at], _continues(parts[at])
        )
        _, firsts, which = np.unique(units["key"], return_index=True, return_inverse=True)
        groups[at] = at[firsts][which]
    has_stretches = bool((test["key"] != parts["key"][test["at"]]).any())
    return {"validation": validation["at"], "test": test["at"]}, groups, has_stretches


def _continues(parts: Parts) -> NDArray[np.bool_]:
    return np.append(False, parts["first"][1:] == parts["first"][:-1])


def _lowest(parts: Parts, split: int, tokens: float) -> Indices:
    """Those of the split with the lowest keys: a block or more, with at least so many tokens."""
    limit = disk_arrays.BLOCK * 2**64 // len(parts)
    while True:
        most = np.uint64(min(limit, 2**64 - 1))
        chosen = np.concatenate(
            [
                at[(parts["split"][at] == split) & (parts["key"][at] <= most)]
                for at in numbers(len(parts))
            ]
        )
        if parts["length"][chosen].sum() >= tokens or limit >= 2**64:
            return chosen
        limit *= 2


def _units(parts: Parts, split: int) -> Any:
    """Enough parts of the shards that are named for that split, sorted by their unit's key."""
    at = _lowest(parts, split, 2 * MOST_HELDOUT_TOKENS)
    keys = ensure_several_units(parts["key"][at], parts["length"][at], _continues(parts[at]))
    units = np.empty(len(at), [("key", "u8"), ("at", "i8")])
    units["key"], units["at"] = keys, at
    return np.sort(units)


def _first(parts: Parts, units: Any, tokens: int | None = None) -> Any:
    """The first whole units, up to so many tokens, and at least one."""
    totals = np.cumsum(parts["length"][units["at"]])
    count = int(np.searchsorted(totals, tokens or MOST_HELDOUT_TOKENS, "right"))
    if count >= len(units):
        return units
    whole = np.searchsorted(units["key"], units["key"][count])
    return units[: whole or np.searchsorted(units["key"], units["key"][0], "right")]
