"""An embedding that trains only the rows of the tokens that a task's training set holds.

The other rows never get a gradient, so AdamW would do nothing but decay them, and in a small
model visiting them is much of a step.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_ablate.optimizers.optimization import Optimization


class UsedRows(nn.Embedding):
    whole: Tensor
    slots: Tensor

    def __init__(self, embedding: nn.Embedding, used: Tensor, decay: Callable[[], float]) -> None:
        """`used` marks the tokens that training meets, and `decay` gives the others' factor."""
        whole = embedding.weight.detach()
        super().__init__(int(used.sum()), whole.shape[1], _weight=whole[used])
        self.register_buffer("whole", whole, persistent=False)
        self.register_buffer("slots", (used.cumsum(0) - 1).masked_fill(~used, -1), persistent=False)
        self._decay = decay

    def forward(self, tokens: Tensor) -> Tensor:
        slots = self.slots[tokens]
        if self.training:
            return F.embedding(slots, self.weight)  # Raises for a token that was not announced.
        trained = F.embedding(slots.clamp(min=0), self.weight)
        return torch.where(slots[..., None] < 0, self.whole[tokens] * self._decay(), trained)


@lru_cache(maxsize=1)
def decay_after(optimization: Optimization, done: int) -> float:
    rates = (optimization.rate_at(step, optimization.steps or 0) for step in range(done))
    return math.prod(1 - rate * optimization.weight_decay for rate in rates)
