"""A pass over a corpus whose sources have weights.

Each source is shuffled and cut into one slice for each lane, anew whenever the slices are used
up. A lane takes its sources' documents in turn, so that any stretch of it has nearly their shares.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.text.store import Split
from lm_ablate.text.stream import Indices, Stream


class MixedStream(Stream):
    """`lanes` lanes of `length` tokens, one after the other, in the pass of that `number`."""

    def __init__(
        self,
        split: Split,
        weights: Sequence[float],
        lanes: int,
        length: int,
        seed: int,
        number: int,
    ) -> None:
        self._length = length
        ends = np.round(np.cumsum(weights) / sum(weights) * length).astype(np.int64)
        found: list[tuple[NDArray, ...]] = []
        for source, quota in enumerate(np.diff(ends, prepend=0).tolist()):
            wanted = range(number * quota, (number + 1) * quota)
            found += _stretches(split, source, lanes, wanted, seed) if quota else []
        lane, time, documents, starts, lengths = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((time, lane))
        self._join(split.store, documents[order], starts[order], lengths[order])

    def by_source(self, first: int, stop: int) -> Indices:
        """Each source's tokens between these places of all lanes."""
        along = self._starts[:-1] % self._length
        inside = (along + np.diff(self._starts)).clip(first, stop) - along.clip(first, stop)
        sources = self._store.sources
        return np.bincount(sources[self._documents], inside, sources.max() + 1).astype(np.int64)


def source_sizes(split: Split, count: int) -> Indices:
    sizes = np.bincount(split.store.sources[split.documents], split.lengths, count)
    return sizes.astype(np.int64)


def check_weights(split: Split, weights: Sequence[float], lanes: int, window: int) -> None:
    sizes = source_sizes(split, len(weights))
    if len(sizes) > len(weights) or min(weights) < 0 or not sum(weights):
        raise InputError("corpus.weights needs a number from 0 for each source, not all of them 0.")
    for number, (size, weight) in enumerate(zip(sizes, weights, strict=True), 1):
        if weight and size < lanes * window:
            raise InputError(
                f"corpus.weights: source {number} has {size:,} tokens to train on, and one batch "
                f"needs {lanes * window:,}. Add text, join it with another, or give it weight 0."
            )


def _stretches(
    split: Split, source: int, lanes: int, wanted: range, seed: int
) -> Iterator[tuple[NDArray, ...]]:
    """That part of what each lane reads of the source: lanes, times, documents, starts, lengths."""
    is_own = split.store.sources[split.documents] == source
    documents, lengths = split.documents[is_own], split.lengths[is_own]
    size = int(lengths.sum()) // lanes
    for turn in range(wanted.start // size, (wanted.stop - 1) // size + 1):
        rng = np.random.default_rng([seed, source, turn])
        order = rng.permutation(len(documents))
        openings = np.cumsum(lengths[order]) - lengths[order]
        first, stop = (min(max(at - turn * size, 0), size) for at in (wanted.start, wanted.stop))
        cuts = np.arange(lanes)[:, None] * size + [first, stop]
        edges = np.union1d(openings, cuts)
        lane, along = np.divmod(edges[:-1], size)
        kept = (lane < lanes) & (along >= first) & (along < stop)
        starts, sizes = edges[:-1][kept], np.diff(edges)[kept]
        slots = np.searchsorted(openings, starts, side="right") - 1
        chosen = documents[order[slots]]
        # From a random point within it, so that no source tends to lead.
        time = turn * size + along[kept] - wanted.start + sizes * rng.random(len(sizes))
        stored = split.store.offsets[chosen] + starts - openings[slots]
        yield lane[kept], time / len(wanted), chosen, stored, sizes
