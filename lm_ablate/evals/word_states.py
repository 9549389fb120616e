"""Which token's state stands for a word of a sentence."""

from typing import NamedTuple

import numpy as np

from lm_ablate.evals.batches import Numbers
from lm_ablate.evals.data.examples import Example
from lm_ablate.evals.inputs import Tokens, framed_length
from lm_ablate.objectives.base import Objective


class EncodedWords(NamedTuple):
    parts: list[Tokens]  # The sentence, in as few parts as fit the model's input.
    part: Numbers  # For each range in `Example.span`: the part that holds its token,
    place: Numbers  # and where.


def encode_words(model: Objective, example: Example, length: int) -> EncodedWords:
    """A word is read at its last token, where a causal model has seen it whole.

    A backward model has at the first. A word that the tokenizer drops takes its neighbour's.
    """
    ids, offsets = model.tokenizer.encode_with_offsets(example.texts[0])
    ids, offsets = ids or [model.tokenizer.specials.sep], offsets or [(0, 1)]
    starts, stops = np.array(offsets).T
    word_starts, word_stops = np.array(example.span).reshape(-1, 2).T
    if model.layout.direction == "backward" and not model.reads_both_sides:
        tokens = np.searchsorted(np.maximum.accumulate(stops), word_starts, side="right")
    else:
        tokens = np.searchsorted(np.maximum.accumulate(starts), word_stops) - 1
    room = length - framed_length([np.zeros(0, np.int32)])
    size = -(-len(ids) // -(-len(ids) // room))  # Of equal parts.
    part, place = np.divmod(tokens.clip(0, len(ids) - 1), size)
    parts = [np.array(ids[at : at + size], np.int32) for at in range(0, len(ids), size)]
    return EncodedWords(parts, part, place)
