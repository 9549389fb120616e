"""Targets of several tokens. All are drawn in reading order, also in a reversed lane."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_ablate.text.window import Window


def _thresholds(weights: NDArray[np.floating]) -> NDArray[np.floating]:
    return np.cumsum(weights / weights.sum())[:-1]


MAX_SPAN = 5
_XLNET_LENGTHS = _thresholds(1 / np.arange(1, MAX_SPAN + 1))
_SPANBERT_LENGTHS = _thresholds(0.8 ** np.arange(10))


def xlnet_spans(window: Window, part: slice, budget: int, k: float) -> Tensor:
    """n tokens from a word's start, n being 1 to 5, each in k * n of context."""
    word_starts = _mirrored(window, window.word_starts[:, part].numpy())
    size = word_starts.shape[1]
    starts = np.where(word_starts, np.arange(size), size)
    next_word = np.minimum.accumulate(starts[:, ::-1], 1)[:, ::-1].tolist()
    draws = window.random(f"spans from {part.start}", 2 * budget).numpy()
    lengths = (np.searchsorted(_XLNET_LENGTHS, draws[:, :budget]) + 1).tolist()

    marked = np.zeros(word_starts.shape, bool)
    for row, offsets in enumerate(draws[:, budget:].tolist()):
        cursor, left = 0, budget
        for length, offset in zip(lengths[row], offsets, strict=True):
            length = min(length, left)
            context = int(length * k)
            before = int(offset * context)
            start = next_word[row][min(cursor + before, size - 1)]
            if not length or start + length >= size:
                break
            marked[row, start : start + length] = True
            cursor, left = start + length + context - before, left - length
    return torch.from_numpy(_mirrored(window, marked))


def whole_units(window: Window, budget: int, unit: str, context: float | None) -> Tensor:
    """Up to `budget` tokens a row. With `context`, words come in XLNet's spans, so far apart.

    Single words or phrases fill what spans leave. One that would overflow the budget is skipped.
    """
    starts = window.word_starts
    if unit == "phrase" and window.inside_phrase is not None:
        starts = starts & ~window.inside_phrase
    special = _mirrored(window, window.special.numpy())
    edges = _mirrored(window, starts.numpy()) | special
    edges[:, 1:] |= special[:, :-1]
    edges[:, 0] = True
    draws = window.random("units", 3 * window.length).numpy().reshape(window.batch, 3, -1)

    marked = np.zeros_like(special)
    for row, (order, lengths, offsets) in enumerate(draws):
        bounds = [*np.flatnonzero(edges[row]).tolist(), window.length]
        count = len(bounds) - 1
        runs: Iterable[tuple[int, int]] = ()
        if context:
            runs = xlnet_runs(
                np.digitize(lengths, _XLNET_LENGTHS).ravel() + 1, offsets, context, count
            )
        elif unit == "span":
            sizes = np.searchsorted(_SPANBERT_LENGTHS, lengths[:count]) + 1
            firsts = (offsets[:count] * (count - sizes + 1).clip(1)).astype(int)
            runs = zip(firsts.tolist(), (firsts + sizes).clip(max=count).tolist(), strict=True)
        singles = [(first, first + 1) for first in order[:count].argsort().tolist()]
        spans = [(bounds[first], bounds[stop]) for first, stop in (*runs, *singles)]
        _take(spans, budget, special[row], marked[row])
    return torch.from_numpy(_mirrored(window, marked))


def xlnet_runs(
    lengths: Iterable[int], offsets: Iterable[float], context: float, words: int
) -> Iterator[tuple[int, int]]:
    """(first word, word after the last) of each run."""
    cursor = 0
    for length, offset in zip(lengths, offsets, strict=True):
        around = int(length * context)
        first = cursor + int(offset * around)
        if first + length > words:
            return
        yield first, first + length
        cursor += length + around


def _take(
    spans: list[tuple[int, int]], budget: int, special: NDArray[np.bool_], marked: NDArray[np.bool_]
) -> None:
    barred, left = special.tolist(), budget
    for start, stop in spans:
        if stop - start <= left and not any(barred[start:stop]):
            barred[start:stop] = [True] * (stop - start)
            marked[start:stop], left = True, left - (stop - start)
            if not left:
                return
    if left == budget and (free := [span for span in spans if not any(barred[slice(*span)])]):
        marked[slice(*min(free, key=lambda span: span[1] - span[0]))] = True  # None would fit.


def _mirrored(window: Window, flags: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """From a lane's order to reading order, or back."""
    return np.where(window.reversed.numpy()[:, None], flags[:, ::-1], flags)
