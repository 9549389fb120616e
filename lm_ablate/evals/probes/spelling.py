"""What a tokenizer keeps of a text. A loss in bytes or words is lower for one that keeps less."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm_ablate.storage import digest
from lm_ablate.text.tokenizers.base import Tokenizer

_NOTABLE_UNKNOWN = 0.005  # Of the tokens.


class Spelling(NamedTuple):
    id: str  # Equal for tokenizers whose losses on these texts compare.
    notes: list[str]


def spelling_of(tokenizer: Tokenizer, texts: Sequence[str]) -> Spelling:
    encoded = tokenizer.encode_batch(texts)
    cased = [(ids, text) for ids, text in zip(encoded, texts, strict=True) if text != text.lower()]
    kept_case = sum(tokenizer.encode(text.lower()) != ids.tolist() for ids, text in cased)
    folds_case = 2 * kept_case < len(cased)  # A few letters, as İ, fold in more ways than one.
    is_unknown = np.isin(np.concatenate(encoded), tokenizer.unknown_ids())
    share = float(is_unknown.sum() / max(len(is_unknown), 1))
    lost = np.flatnonzero(is_unknown).tolist() if share > _NOTABLE_UNKNOWN else []

    notes = ["The tokenizer folds case, so capitals cost nothing."] * folds_case
    if lost:
        notes.append(f"{share:.1%} of the tokens are unknown, and their spelling costs nothing.")
    return Spelling(digest([folds_case, lost]), notes)
