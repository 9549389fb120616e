"""The dense feed-forward network, which is also each expert of a mixture."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from lm_ablate.kernels.choice import fast_on_cpu, is_untouched
from lm_ablate.kernels.elementwise import Dropout
from lm_ablate.kernels.feed_forward import fused_feed_forward
from lm_ablate.kernels.linear import Linear

Activation = Literal["gelu", "gelu_exact", "relu", "silu"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": partial(F.gelu, approximate="tanh"),  # The form in BERT's, GPT-2's and XLNet's code.
    "gelu_exact": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


class FeedForward(nn.Module):
    def __init__(
        self,
        width: int,
        inner: int,
        activation: Activation,
        dropout: float | None,
        gated: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.expand = Linear(width, inner, bias)
        self.linear = Linear(width, inner, bias) if gated else None  # What the activation gates.
        self.activation = activation
        self.dropout = None if dropout is None else Dropout(dropout)
        self.contract = Linear(inner, width, bias)

    def forward(self, states: Tensor) -> Tensor:
        parts = self.expand, self.linear, self.contract
        fits = states.ndim > 1 and states.numel() and fast_on_cpu(states)
        if fits and all(part is None or is_untouched(part, Linear) for part in parts):
            dropout = self.dropout.probability if self.dropout else 0.0
            return fused_feed_forward(states, *parts, self.activation, dropout)
        inner = ACTIVATIONS[self.activation](self.expand(states))
        if self.linear is not None:
            inner = inner * self.linear(states)
        return self.contract(self.dropout(inner) if self.dropout else inner)
