"""Batches of token ids from a user's own `DataLoader`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from lm_ablate.errors import InputError
from lm_ablate.text.window import Window


def as_window(batch: Any) -> Window | None:
    """From ids alone, in a tuple, or as transformers' collators give them. Else None."""
    present = None
    if isinstance(batch, Mapping) and "input_ids" in batch:
        batch, present = batch["input_ids"], batch.get("attention_mask")
    elif isinstance(batch, list | tuple) and len(batch) == 1:
        (batch,) = batch
    if not isinstance(batch, Tensor):
        return batch if isinstance(batch, Window) else None
    if batch.ndim != 2 or batch.is_floating_point():
        raise InputError(
            f"A batch must be (rows, length) token ids, not {batch.dtype} of {tuple(batch.shape)}."
        )
    window = Window.of(batch.long().cpu())
    if present is None or present.all():
        return window
    if not present.any(1).all():
        raise InputError("A row of the batch is all padding.")
    return replace(window, special=present.cpu() == 0, padding=present.cpu() == 0)
