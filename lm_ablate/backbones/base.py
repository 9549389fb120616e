"""The contract between objectives and backbones.

Shapes: B rows, L positions, T reads, M memory positions, D width.
"""

from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lm_ablate.rebuildable import Rebuildable

Memory = list[Tensor]  # One (B, M, D) tensor per layer.


@dataclass
class Problem:
    """Tokens, who may see whom, which states are wanted, and what they should predict.

    A content state at i sees position j if `ranks[j] <= ranks[i]`, and a query state if
    `ranks[j] < ranks[i]`. All see the memory and none see padding.
    """

    tokens: Tensor  # (B, L)
    ranks: Tensor | None = None  # (B, L); None ranks all positions alike.
    causal: bool = False  # Stands for ranks 0, 1, 2, ..., for which there are faster kernels.
    segments: Tensor | None = None  # (B, L)
    padding: Tensor | None = None  # (B, L), true where there is no token
    reversed: Tensor | None = None  # (B,), true where the tokens run against reading order
    documents: Tensor | None = None  # (B, L); attention stays among equal ids.
    # (B, L, L), true where i may see j, for patterns that ranks cannot state. It narrows what
    # ranks allow. Given alone, it serves both streams, and a query never sees its own position.
    mask: Tensor | None = None

    read: Tensor | None = None  # (B, T) positions whose final state is wanted; None means all.
    query: bool = False  # Whether `read` is from the query stream, which knows only positions.
    pooled: Tensor | None = None  # (B,) one more position to read, from the content stream
    reuse: int = 0  # How many leading positions enter the memory.
    every_layer: bool = False  # Asks for `States.layers`, with `read` and `query` unset.

    # The rest is for the objective; backbones ignore it.
    labels: Tensor | None = None  # (B, T)
    weights: Tensor | None = None  # (B, T); zero marks an unused slot.
    targets: Tensor | None = None  # (B, T) the position that each label comes from
    revealed: Tensor | None = None  # (B, T), true where a label is left in sight on purpose
    is_next: Tensor | None = None  # (B,)
    extras: dict[str, Tensor] = field(default_factory=dict)  # Whatever else it needs on the device.
    step: int = 0
    first_lane: int = 0
    continues: bool = False

    def to(self, device: torch.device | str) -> "Problem":
        """A GPU gets its copies from pinned memory, so that the host does not wait for it."""
        is_gpu = torch.device(device).type == "cuda" and self.tokens.is_cpu

        def moved(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: moved(each) for name, each in value.items()}
            if isinstance(value, Tensor) and is_gpu:
                return value.contiguous().pin_memory().to(device, non_blocking=True)
            return value.to(device) if isinstance(value, Tensor) else value

        return replace(
            self, **{each.name: moved(getattr(self, each.name)) for each in fields(self)}
        )


class States(NamedTuple):
    read: Tensor  # (B, T, D)
    pooled: Tensor | None  # (B, D)
    memory: Memory | None  # For the next window of the same lanes.
    extras: dict[str, Tensor] | None = None  # From an objective's own `forward` to its losses.
    layers: list[Tensor] | None = None  # Each layer's (B, L, D) output, bottom first.


class Backbone(Rebuildable, nn.Module):
    """Turns a problem and its memory into the states that the problem asks for."""

    embedding: nn.Embedding  # The language-model head is tied to it.
    layers: nn.ModuleList  # Bottom first, for layer-wise rate decay.
    mem_len = 0
    init = "paper"
    is_sequential = False  # Whether it can only read one token after another.
    recompute = False  # Asks it to keep only each layer's input for the backward pass.

    def forward(self, problem: Problem, memory: Memory | None = None) -> States:
        raise NotImplementedError

    @property
    def vocab_size(self) -> int:
        return self.embedding.num_embeddings

    @property
    def width(self) -> int:
        return self.embedding.embedding_dim

    def require_solvable(self, problem: Problem) -> None:
        """Refuse, with the reason, a kind of problem that it cannot express."""

    def train_on_length(self, length: int) -> None:
        """Hear that pre-training will use windows of `length`, and refuse if they cannot fit."""

    def longest_input(self) -> int | None:
        """The most tokens that it has learned to read at once; None if there is no limit."""
        return None

    def idle_parameters(self, problem: Problem) -> list[nn.Parameter]:
        """Those that the problem does not use. Naming them spares DDP a wait for the device."""
        return []

    def wasted_flops(self, problem: Problem, memory_length: int) -> float:
        """What the plain path spends on results that nothing needs, in forward passes' terms."""
        return 0.0

    def set_dropout(self, probability: float) -> None:
        for module in self.modules():
            if isinstance(module, nn.Dropout):
                module.p = probability

    def freeze(self) -> None:
        """Keep what pre-training learned as it is."""
        self.requires_grad_(False)


def take(states: Tensor, positions: Tensor) -> Tensor:
    """(B, N, D) states at (B, T) positions."""
    return states.gather(1, positions[..., None].expand(-1, -1, states.shape[-1]))


def pick_states(problem: Problem, layers: list[Tensor], memory: Memory | None) -> States:
    """What the problem asks for, from each layer's output at all positions."""
    top = layers[-1]
    read = top if problem.read is None else take(top, problem.read)
    pooled = None if problem.pooled is None else take(top, problem.pooled[:, None])[:, 0]
    return States(read, pooled, memory, layers=layers if problem.every_layer else None)
