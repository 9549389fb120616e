"""How examples become a model's input in fine-tuning and probes: special tokens, and batches."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lm_ablate.backbones.base import Problem
from lm_ablate.evals.data.examples import Example
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.scoring.passages import LAST_CLS_SEGMENT

Tokens = NDArray[np.int32]
Numbers = NDArray[np.int64]

_BATCHES_SORTED_TOGETHER = 50


class Batch(NamedTuple):
    problem: Problem
    targets: dict[str, torch.Tensor]  # The labels, and whatever else the head needs.


class Framing:
    """`CLS A SEP B SEP` or `A SEP B SEP CLS`, padded on the right and pooled at CLS.

    A tokenizer's BOS stands before A.
    """

    def __init__(self, model: Objective, bidirectional: bool) -> None:
        self._model = model
        self._specials = model.tokenizer.specials
        self.cls_first = model.cls_first
        self.is_causal = not (model.reads_both_sides or bidirectional)
        self._lifts_causal_mask = bidirectional
        bos = model.tokenizer.opening
        self._opening = [self._specials.cls, *bos] if self.cls_first else bos
        self.bos_tokens = len(bos)  # So much less of a row is left for the rest.
        self._longest = model.backbone.longest_input()
        self.length_step = 1  # Rows are padded to a multiple of it, where the backbone has room.

    def encode(self, texts: Iterable[str]) -> dict[str, Tokens]:
        """Each distinct text's tokens."""
        distinct = list(dict.fromkeys(texts))
        return dict(zip(distinct, self._model.tokenizer.encode_batch(distinct), strict=True))

    @property
    def first_position(self) -> int:
        """The position at which a row's first text begins."""
        return len(self._opening)

    def start_of(self, texts: Sequence[Tokens], which: int) -> int:
        """The position at which `texts[which]` begins in its row."""
        return self.first_position + sum(len(text) + 1 for text in texts[:which])

    def problem(self, rows: Sequence[Sequence[Tokens]], *, only_cls: bool) -> Problem:
        """For rows of one text or two. With `only_cls`, the last layer computes no other state."""
        lengths = np.array([framed_length(texts) for texts in rows]) + self.bos_tokens
        rounded = math.ceil(lengths.max() / self.length_step) * self.length_step
        padded = max(min(rounded, self._longest or rounded), lengths.max())
        tokens = np.full((len(rows), padded), self._specials.pad, np.int64)
        segments = np.zeros_like(tokens)
        tokens[:, : len(self._opening)] = self._opening
        for row, texts in enumerate(rows):
            at = len(self._opening)
            for segment, text in enumerate(texts):
                stop = at + len(text)
                tokens[row, at:stop], tokens[row, stop] = text, self._specials.sep
                segments[row, at : stop + 1] = segment
                at = stop + 1
        cls = np.zeros_like(lengths) if self.cls_first else lengths - 1
        tokens[np.arange(len(rows)), cls] = self._specials.cls
        if not self.cls_first:
            segments[np.arange(len(rows)), cls] = LAST_CLS_SEGMENT
        is_pad = np.arange(tokens.shape[1]) >= lengths[:, None]
        ids, parts = torch.from_numpy(tokens), torch.from_numpy(segments)
        padding = torch.from_numpy(is_pad) if is_pad.any() else None
        if self._lifts_causal_mask:
            problem = Problem(ids, segments=parts, padding=padding)
        else:
            problem = self._model.reading(ids, parts, padding)
        read = ids.new_empty(len(rows), 0) if only_cls else None
        return replace(problem, read=read, pooled=torch.from_numpy(cls))


def framed_length(texts: Sequence[Tokens]) -> int:
    """With a SEP after each text, and CLS, but without BOS."""
    return sum(len(text) + 1 for text in texts) + 1


def truncate_texts(texts: Sequence[Tokens], length: int) -> list[Tokens]:
    """Fit one text or a pair into `length` by cutting the end of the longer."""
    room = length - len(texts) - 1
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    kept = min(len(second), max(room // 2, room - len(first)))
    return [first[: room - kept], second[:kept]]


class EncodedWords(NamedTuple):
    parts: list[Tokens]  # The sentence, in as few parts as fit the model's input.
    part: Numbers  # For each range in `Example.span`: the part that holds its token,
    place: Numbers  # and where.


def encode_words(model: Objective, example: Example, length: int) -> EncodedWords:
    """A word is read at its last token, where a causal model has seen it whole.

    A backward model reads it at its first. A word that the tokenizer drops gets its neighbour's.
    """
    ids, offsets = model.tokenizer.encode_with_offsets(example.texts[0])
    ids, offsets = ids or [model.tokenizer.specials.sep], offsets or [(0, 1)]
    starts, stops = np.array(offsets).T
    word_starts, word_stops = np.array(example.span).reshape(-1, 2).T
    if model.layout.direction == "backward" and not model.reads_both_sides:
        tokens = np.searchsorted(np.maximum.accumulate(stops), word_starts, side="right")
    else:
        tokens = np.searchsorted(np.maximum.accumulate(starts), word_stops) - 1
    room = length - len(model.tokenizer.opening) - framed_length([np.zeros(0, np.int32)])
    part_count = math.ceil(len(ids) / room)
    size = math.ceil(len(ids) / part_count)
    part, place = np.divmod(tokens.clip(0, len(ids) - 1), size)
    parts = [np.array(ids[at : at + size], np.int32) for at in range(0, len(ids), size)]
    return EncodedWords(parts, part, place)


def epoch_batches(lengths: Numbers, batch: int, seed: int, epoch: int) -> Numbers:
    """(steps, batch) example numbers. A batch has similar lengths, so that little is padding.

    The last batch is filled up from the epoch's start, so that every step weighs the same.
    """
    rng = np.random.default_rng([seed, epoch])
    order = np.resize(rng.permutation(len(lengths)), math.ceil(len(lengths) / batch) * batch)
    pools = np.arange(len(order)) // (batch * _BATCHES_SORTED_TOGETHER)
    return rng.permutation(order[np.lexsort((lengths[order], pools))].reshape(-1, batch))


def training_batches(lengths: Numbers, batch: int, seed: int, steps: range) -> Iterator[Numbers]:
    per_epoch = math.ceil(len(lengths) / batch)
    for step in steps:
        epoch, number = divmod(step, per_epoch)
        if step == steps.start or number == 0:
            batches = epoch_batches(lengths, batch, seed, epoch)
        yield batches[number]


def scoring_batches(lengths: Numbers, batch: int) -> list[Numbers]:
    """Each example once."""
    order = np.argsort(lengths, kind="stable")
    return [order[start : start + batch] for start in range(0, len(order), batch)]
