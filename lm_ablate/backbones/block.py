"""A Transformer layer but for its attention: norms, the feed-forward network and their order."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from lm_ablate.backbones.cache import Earlier
from lm_ablate.errors import require_choice
from lm_ablate.kernels.choice import fast_on_cpu
from lm_ablate.kernels.dropout import Dropout
from lm_ablate.kernels.feed_forward import gelu_block
from lm_ablate.kernels.linear import Linear
from lm_ablate.kernels.norm import add_and_norm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": partial(F.gelu, approximate="tanh"),  # The form in BERT's, GPT-2's and XLNet's code.
    "gelu_exact": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
}


@dataclass(frozen=True)
class Design:
    """What all layers of a Transformer have in common."""

    width: int
    heads: int
    inner: int | None
    dropout: float
    activation: str
    norm: str
    norm_first: bool
    gated: bool
    qk_norm: bool
    epsilon: float
    bias: bool = True

    def __post_init__(self) -> None:
        require_choice("backbone.norm", self.norm, ("layer", "rms"))

    def new_norm(self, width: int | None = None) -> nn.Module:
        if self.norm == "rms":
            return nn.RMSNorm(width or self.width, self.epsilon)
        return nn.LayerNorm(width or self.width, self.epsilon, bias=self.bias)

    def new_feed_forward(self, drops_inside: bool) -> "FeedForward":
        # Three matrices of 8/3 the width have as many weights as two of 4.
        inner = self.inner or (8 * max(round(self.width / 3), 1) if self.gated else 4 * self.width)
        dropout = self.dropout if drops_inside else None
        return FeedForward(self.width, inner, self.activation, dropout, self.gated, self.bias)


class FeedForward(nn.Module):
    def __init__(
        self,
        width: int,
        inner: int,
        activation: str,
        dropout: float | None,
        gated: bool = False,
        bias: bool = True,
    ) -> None:
        super().__init__()
        require_choice("backbone.activation", activation, ACTIVATIONS)
        self.expand = Linear(width, inner, bias)
        self.linear = Linear(width, inner, bias) if gated else None  # What the activation gates.
        self.activation = activation
        self.dropout = None if dropout is None else Dropout(dropout)
        self.contract = Linear(inner, width, bias)
        self._has_kernel = activation == "gelu" and bias and not gated

    def forward(self, states: Tensor) -> Tensor:
        if self._has_kernel and fast_on_cpu(states):
            dropout = self.dropout.probability if self.dropout else 0.0
            return gelu_block(states, self.expand, self.contract, dropout)
        inner = ACTIVATIONS[self.activation](self.expand(states))
        if self.linear is not None:
            inner = inner * self.linear(states)
        return self.contract(self.dropout(inner) if self.dropout else inner)


class Block(nn.Module):
    """A subclass makes its projections, calls `complete`, and defines `attend`."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    output: nn.Linear
    is_local = False  # Whether it keeps to the backbone's window.

    def complete(self, design: Design, drops_inside: bool) -> None:
        self.heads, self.norm_first = design.heads, design.norm_first
        self.attention_norm = design.new_norm()
        self.feed_forward = design.new_feed_forward(drops_inside)
        self.feed_forward_norm = design.new_norm()
        self.dropout = Dropout(design.dropout)
        self.query_norm, self.key_norm = (
            nn.RMSNorm(design.width // design.heads, 1e-6) if design.qk_norm else None
            for _ in range(2)
        )

    def attend(self, rows: Tensor, content: Tensor, memory: Earlier, view: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, rows: Tensor, content: Tensor, memory: Earlier, view: Any) -> Tensor:
        add = self.dropout.add
        if self.norm_first:
            normed = self.attention_norm(rows)
            content = normed if content is rows else self.attention_norm(content)
            memory = self.attention_norm(memory) if isinstance(memory, Tensor) else memory
            rows = add(rows, self.attend(normed, content, memory, view))
            return add(rows, self.feed_forward(self.feed_forward_norm(rows)))
        mixed = self.attend(rows, content, memory, view)
        rows = add_and_norm(rows, mixed, self.dropout, self.attention_norm)
        return add_and_norm(rows, self.feed_forward(rows), self.dropout, self.feed_forward_norm)


def normed(heads: Tensor, norm: nn.Module | None) -> Tensor:
    """QK-norm, in single precision whatever the products' is."""
    return heads if norm is None else norm(heads.to(norm.weight)).to(heads.dtype)  # type: ignore[arg-type]
