"""How much of an eval's reported text the model may have read in pre-training."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_ablate.evals.data.examples import TaskFolder
from lm_ablate.text.store import TokenStore

RUN = 16  # Tokens in a row that must agree. A power of two.
_CHUNK = 1 << 18
_FILTER_BITS = 25
_MULTIPLIER = 0x9E3779B97F4A7C15
_NOTABLE_SHARE = 0.25
_ARTICLES_NAMED = 5

Hashes = NDArray[np.uint64]


def measure_overlap(store: TokenStore, task_folder: Path) -> dict[str, Any]:
    """A token counts as seen if it lies in a run of `RUN` that the training split has too."""
    examples = TaskFolder(task_folder).examples("test")
    texts = list(dict.fromkeys(text for example in examples for text in example.texts))
    encoded = store.tokenizer.encode_batch([" ".join(text.split()) for text in texts])
    lengths = np.array([len(ids) for ids in encoded])
    owners = np.repeat(np.arange(len(texts)), lengths)
    is_seen = _seen_tokens(store, np.concatenate(encoded), owners)
    seen = np.bincount(owners, is_seen, len(texts))

    numbers = {text: number for number, text in enumerate(texts)}
    firsts = defaultdict(set)  # The passages of each article that has a name of its own.
    for example in examples:
        if example.article != example.group:
            firsts[example.article].add(numbers[example.texts[0]])
    shares = {name: _share(seen[[*own]], lengths[[*own]]) for name, own in firsts.items()}
    ranked = sorted(shares.items(), key=lambda each: -each[1])
    of_example = [numbers[example.texts[0]] for example in examples]
    result = {
        "run": RUN,
        "tokens": int(lengths.sum()),
        "seen_percent": 100 * _share(seen, lengths),
        "too_short_percent": 100 * _share(lengths[lengths < RUN], lengths),
        "examples": len(examples),
        "examples_mostly_seen": int((2 * seen[of_example] > lengths[of_example]).sum()),
        "articles": {name: 100 * share for name, share in ranked if share >= _NOTABLE_SHARE},
    }
    return result | {"note": _note(result)}


def _seen_tokens(store: TokenStore, tokens: NDArray, owners: NDArray) -> NDArray[np.bool_]:
    hashes = _run_hashes(tokens)
    starts = np.flatnonzero(owners[: len(hashes)] == owners[RUN - 1 :])  # Runs within one text.
    wanted, which = np.unique(hashes[starts], return_inverse=True)
    found = starts[_occur_in_training(store, wanted)[which]]
    size = len(tokens) + 1
    edges = np.bincount(found, minlength=size) - np.bincount(found + RUN, minlength=size)
    return edges.cumsum()[:-1] > 0


def _occur_in_training(store: TokenStore, wanted: Hashes) -> NDArray[np.bool_]:
    """For sorted hashes. A table of their leading bits spares nearly all searches."""
    occurs = np.zeros(len(wanted), bool)
    if not len(wanted):
        return occurs
    shift = np.uint64(64 - _FILTER_BITS)
    may_be_wanted = np.zeros(1 << _FILTER_BITS, bool)
    may_be_wanted[wanted >> shift] = True
    is_training = np.zeros(len(store.offsets), bool)
    is_training[store.split("train").documents] = True
    for start in range(0, len(store.tokens), _CHUNK):
        # A run across two documents holds the token that ends one, so no eval's text has it.
        hashes = _run_hashes(store.tokens[start : start + _CHUNK + RUN - 1])
        at = np.flatnonzero(may_be_wanted[(hashes >> shift).view(np.int64)])
        at = at[is_training[np.searchsorted(store.offsets, start + at, "right") - 1]]
        nearest = np.searchsorted(wanted, hashes[at]).clip(max=len(wanted) - 1)
        occurs[nearest[wanted[nearest] == hashes[at]]] = True
    return occurs


def _run_hashes(tokens: NDArray) -> Hashes:
    """A polynomial hash of the run that starts at each position, made by doubling."""
    hashes = np.asarray(tokens).astype(np.uint64) * np.uint64(_MULTIPLIER)
    width = 1
    while width < RUN:
        hashes = hashes[:-width] * np.uint64(pow(_MULTIPLIER, width, 2**64)) + hashes[width:]
        width *= 2
    return hashes


def _share(part: NDArray, whole: NDArray) -> float:
    return float(part.sum() / max(whole.sum(), 1))


def _note(result: dict[str, Any]) -> str:
    note = (
        f"{result['seen_percent']:.1f}% of the scored text also occurs in the pre-training text, "
        f"in runs of {RUN} tokens or more"
    )
    if articles := list(result["articles"]):
        more = len(articles) - _ARTICLES_NAMED
        note += f", above all in {', '.join(articles[:_ARTICLES_NAMED])}"
        note += f" and {more} more" if more > 0 else ""
    if result["too_short_percent"] >= 100 * _NOTABLE_SHARE:
        note += f"; {result['too_short_percent']:.0f}% is in texts too short to tell"
    return note + "."
