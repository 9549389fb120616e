"""Whether the cosines of a model's token vectors rank pairs of words as people do."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.evals.correlation import spearman_by_example
from lm_ablate.evals.data.examples import Example
from lm_ablate.evals.material import Material
from lm_ablate.evals.options import WordsimOptions
from lm_ablate.evals.outcome import Outcome
from lm_ablate.objectives.base import Objective
from lm_ablate.storage import digest
from lm_ablate.text.tokenizers.base import WORD_MARK, Tokenizer

_FEWEST_PAIRS = 4


def score_wordsim(model: Objective, options: WordsimOptions, material: Material) -> Outcome:
    pairs = material.examples
    tokens, is_whole, is_scored = _cover(model.tokenizer, pairs, options)
    table = model.encoder().embedding.weight.detach().double().cpu()
    vectors = {word: table[ids].mean(0) for word, ids in tokens.items() if ids}
    scored = [pair for pair, counts in zip(pairs, is_scored, strict=True) if counts]
    first, second = (torch.stack([vectors[pair.texts[n]] for pair in scored]) for n in (0, 1))
    cosines, correlations = np.full((2, len(pairs)), np.nan)
    # Rounded, so that words with equal tokens tie.
    cosines[is_scored] = F.cosine_similarity(first, second).numpy().round(12)
    ratings = np.array([float(pair.answers[0]) for pair in scored])
    correlations[is_scored] = spearman_by_example(cosines[is_scored], ratings)

    note = f"In {is_whole.sum():,} of {len(pairs):,} pairs, both words are single tokens."
    if options.split_words:
        note += f" Other words get the mean of their tokens, so {len(scored):,} pairs are scored."
    else:
        note += " Only those are scored."
    return Outcome(
        ids=[pair.id for pair in pairs],
        groups=[pair.group for pair in pairs],
        predictions=[f"{cosine:.6f}" if cosine == cosine else "" for cosine in cosines],
        values={"spearman": correlations, "coverage": np.where(is_whole, 100.0, 0.0)},
        examples_id=digest([material.examples_id, is_scored.tolist()]),
        trivial={"spearman": 0.0},
        notes=[note],
    )


def _cover(
    tokenizer: Tokenizer, pairs: Sequence[Example], options: WordsimOptions
) -> tuple[dict[str, list[int]], NDArray[np.bool_], NDArray[np.bool_]]:
    """Each word's tokens (none if it is unknown), the pairs of whole words, and those to score."""
    words = list(dict.fromkeys(word for pair in pairs for word in pair.texts))
    pieces, unknown = tokenizer.pieces(), set(tokenizer.unknown_ids())
    encoded = tokenizer.encode_batch([tokenizer.sentence_prefix + word for word in words])
    tokens = {}
    for word, ids in zip(words, encoded, strict=True):
        own = [number for number in ids.tolist() if pieces[number] != WORD_MARK]
        tokens[word] = [] if unknown.intersection(own) else own
    sizes = np.array([[len(tokens[word]) for word in pair.texts] for pair in pairs])
    is_whole = (sizes.min(1) == 1) & (sizes.max(1) == 1)
    is_scored = sizes.min(1) > 0 if options.split_words else is_whole
    if is_scored.sum() < _FEWEST_PAIRS:
        raise InputError(
            f"The vocabulary covers {is_scored.sum()} of the {len(pairs)} word pairs, too few for "
            "a correlation. Raise tokenizer.vocab_size, or set the eval's split_words=true."
        )
    return tokens, is_whole, is_scored
