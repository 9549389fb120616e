"""A small, sensitive twin of a model, on a text in which no token occurs twice.

So a token can be told, and changed, wherever the pipeline has put it.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lm_ablate.errors import InputError
from lm_ablate.objectives.base import Objective
from lm_ablate.text.lanes import Lanes
from lm_ablate.text.layout import Layout
from lm_ablate.text.store import build_store
from lm_ablate.text.tokenizers.base import WORD_MARK, UntrainedTokenizer

ROWS = 8
_LENGTH, _MOST_LAYERS, _HEAD_WIDTH = 16, 3, 8
_FIRST_ID, _SENTENCE, _DOCUMENTS = 6, 3, 20


def make_specimen(model: Objective, layout: Layout, folder: Path) -> tuple[Objective, Lanes]:
    """At the layout's own length only if the objective refuses a short one."""
    if layout.length > _LENGTH:
        reuse = layout.reuse_len and min(max(layout.reuse_len * _LENGTH // layout.length, 1), 10)
        with suppress(InputError):
            return _specimen(model, replace(layout, length=_LENGTH, reuse_len=reuse), folder)
    return _specimen(model, layout, folder)


def _specimen(model: Objective, layout: Layout, folder: Path) -> tuple[Objective, Lanes]:
    sentences = layout.length  # In each document, which is thus three windows long.
    tokenizer = _Counting(_FIRST_ID + _DOCUMENTS * sentences * _SENTENCE)
    documents = [[str(n * sentences + s) for s in range(sentences)] for n in range(_DOCUMENTS)]
    store = build_store(documents, tokenizer, folder)
    store.phrases = 1  # Phrases only group targets, as words do.
    lanes = Lanes(store.split("train"), layout, ROWS)

    settings = model.backbone.settings
    small: dict[str, Any] = {"vocab_size": tokenizer.vocab_size}
    small["max_length"] = layout.length + model.extra_positions
    small["kv_heads"] = settings.get("kv_heads") and 1
    small["layers"] = min(settings.get("layers") or 1, _MOST_LAYERS)
    small["mem_len"] = min(settings.get("mem_len") or 0, layout.length)
    if {"width", "heads"} <= settings.keys():
        small |= {"width": 2 * _HEAD_WIDTH, "heads": 2, "inner": 4 * _HEAD_WIDTH, "init": "paper"}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        try:
            twin = model.twin(**{key: value for key, value in small.items() if key in settings})
        except TypeError as error:
            raise InputError(
                f"{type(model).__name__} cannot be built again from its constructors' plain "
                f"arguments, which checking and saving need: {error}."
            ) from error
        for parameter in twin.parameters():  # Now all that a state sees moves it.
            parameter.add_(0.2 * torch.randn_like(parameter))
    twin.prepare_for(lanes)
    return twin.eval(), lanes


def other_token(tokens: torch.Tensor) -> torch.Tensor:
    """One that is no special, and that the text lacks."""
    return torch.full_like(tokens, _FIRST_ID - 1)


class _Counting(UntrainedTokenizer):
    """Sentence n is the n-th three ids, which form two words."""

    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.int32]]:
        first = np.arange(_SENTENCE, dtype=np.int32) + _FIRST_ID
        return [first + int(text) * _SENTENCE for text in texts]

    def pieces(self) -> list[str]:
        return [WORD_MARK * (n % _SENTENCE < 2) + "a" for n in range(self.vocab_size)]
