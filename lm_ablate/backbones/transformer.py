"""What both Transformers share: running two streams through the layers, and keeping memory."""

from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lm_ablate.backbones.attention import (
    Rows,
    Visibility,
    distances,
    restricted,
    visibility,
    visible,
)
from lm_ablate.backbones.base import Backbone, Memory, Problem, States, pick_states, take
from lm_ablate.backbones.cache import KeyValueCache
from lm_ablate.backbones.initialisation import INITS
from lm_ablate.errors import InputError, require_choice


class Transformer(Backbone):
    """Query states ride along as extra rows, so both streams share each matrix product.

    The last layer computes only the rows that are read. A layer is called as
    `layer(rows, content, memory, view)`, and takes its keys from the memory and the content.
    """

    takes_positions = True
    window = 0

    def __init__(self, vocab_size: int, width: int, layers: int, heads: int, init: str) -> None:
        super().__init__()
        require_choice("backbone.init", init, INITS)
        if min(width, layers, heads) < 1 or width % heads or width % 2:
            raise InputError(
                f"backbone.width ({width}) must be even and a multiple of backbone.heads "
                f"({heads}), and backbone.layers ({layers}) at least 1."
            )
        self.init = init
        self.embedding = nn.Embedding(vocab_size, width)
        self.query_vector = nn.Parameter(torch.zeros(width))

    def limit_attention(self, window: int, global_every: int) -> None:
        """Layers see `window` positions to each side, but for layer 0 of every `global_every`."""
        if min(window, global_every) < 0:
            raise InputError("backbone.window and backbone.global_every cannot be negative.")
        self.window = window
        layer: Any
        for depth, layer in enumerate(self.layers):
            layer.is_local = bool(window and (not global_every or depth % global_every))

    def positions_of(self, problem: Problem) -> Tensor:
        """(B, L)"""
        in_order = torch.arange(problem.tokens.shape[1], device=problem.tokens.device)
        return (
            in_order.expand_as(problem.tokens) if problem.positions is None else problem.positions
        )

    def sight(self, problem: Problem, rows: Rows, memory_length: int) -> Visibility:
        view = visibility(problem, rows, memory_length)
        if self.window:
            view.local = restricted(rows, self._seen(problem, rows, memory_length, True)[:, None])
        return view

    def _seen(self, problem: Problem, rows: Rows, memory_length: int, is_local: bool) -> Tensor:
        """(B, Q, K)"""
        seen = F.pad(visible(problem, rows), (memory_length, 0), value=True)
        if not is_local:
            return seen
        return seen & (
            distances(self.positions_of(problem), rows, memory_length).abs() <= self.window
        )

    def embed(self, problem: Problem, rows: Rows, vectors: Tensor, start: int) -> Tensor:
        """The first layer's input, from each row's token or query vector. `start` come before."""
        raise NotImplementedError

    def views(self, problem: Problem, rows: list[Rows], memory_length: int) -> list[Any]:
        """For each set of rows, what all layers need to know of masks and positions."""
        raise NotImplementedError

    def finish(self, states: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, problem: Problem, memory: Memory | None = None) -> States:
        batch, length = problem.tokens.shape
        memory_length = self._check_memory(memory, batch)
        rows, kept = _plan_rows(problem)
        last_rows = rows if kept is None else _select(rows, kept)
        views = self.views(problem, [rows] if kept is None else [rows, last_rows], memory_length)

        vectors = self.embedding(problem.tokens)
        if queries := rows.positions.shape[1] - length:
            vectors = torch.cat([vectors, self.query_vector.expand(batch, queries, -1)], 1)
        states = self.embed(problem, rows, vectors, memory_length)
        outputs, remembered = [], []
        for depth, layer in enumerate(self.layers):
            content = states[:, :length].contiguous() if queries else states
            earlier = memory[depth] if memory else None
            if self.mem_len and problem.reuse:
                remembered.append(self._remember(earlier, content.detach()[:, : problem.reuse]))
            view = views[0]
            if kept is not None and depth == len(self.layers) - 1:
                states, view = take(states, kept), views[1]
            if self.recompute and torch.is_grad_enabled():
                states = checkpoint(layer, states, content, earlier, view, use_reentrant=False)
            else:
                states = layer(states, content, earlier, view)
            outputs += [states] * problem.every_layer
        states = self.finish(states)

        if kept is None:
            return pick_states(problem, [*outputs[:-1], states], remembered or None)
        if problem.pooled is None:
            return States(states, None, remembered or None)
        return States(states[:, :-1], states[:, -1], remembered or None)

    def idle_parameters(self, problem: Problem) -> list[nn.Parameter]:
        return [] if problem.query else [self.query_vector]

    def wasted_flops(self, problem: Problem, memory_length: int) -> float:
        rows, kept = _plan_rows(problem)
        last_rows = rows if kept is None else _select(rows, kept)
        kinds = Counter(
            (layer is self.layers[-1], getattr(layer, "is_local", False)) for layer in self.layers
        )
        products = 0
        for (is_last, is_local), count in kinds.items():
            seen = self._seen(problem, last_rows if is_last else rows, memory_length, is_local)
            products += count * self.wasted_products(seen, memory_length)
        return 2.0 * self.width * products

    def wasted_products(self, seen: Tensor, memory_length: int) -> int:
        """In one layer: a score and a value for each pair that `seen` (B, Q, K) hides."""
        return 2 * int((~seen).sum())

    def _remember(self, earlier: Tensor | None, reused: Tensor) -> Tensor:
        room = self.mem_len - reused.shape[1]
        if earlier is None or room <= 0:
            return reused[:, -self.mem_len :].clone()
        return torch.cat([earlier[:, -room:], reused], 1)

    def _check_memory(self, memory: Memory | None, batch: int) -> int:
        if not memory:
            return 0
        if isinstance(memory[0], KeyValueCache):
            return memory[0].length
        if not self.mem_len:
            raise ValueError(f"This {type(self).__name__} keeps no memory, but was given one.")
        if len(memory) != len(self.layers) or len(memory[0]) != batch:
            raise ValueError(
                f"The memory is for {len(memory[0])} rows and {len(memory)} layers, but there "
                f"are {batch} rows and {len(self.layers)} layers."
            )
        return memory[0].shape[1]


def _plan_rows(problem: Problem) -> tuple[Rows, Tensor | None]:
    """The rows of the inner layers, and which of them the last layer keeps (None: all)."""
    batch, length = problem.tokens.shape
    positions = torch.arange(length, device=problem.tokens.device).expand(batch, length)
    kept = problem.read
    if problem.query:
        positions = torch.cat([positions, positions if kept is None else kept], 1)
    numbers = torch.arange(positions.shape[1], device=positions.device).expand(batch, -1)
    if problem.query:
        kept = numbers[:, length:]
    if kept is not None and problem.pooled is not None:
        kept = torch.cat([kept, problem.pooled[:, None]], 1)
    return Rows(positions, numbers >= length, content=length), kept


def _select(rows: Rows, kept: Tensor) -> Rows:
    return Rows(rows.positions.gather(1, kept), rows.is_query.gather(1, kept), content=0)
