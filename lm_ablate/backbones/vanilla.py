"""The Transformer without memory, as in BERT, GPT-2, ModernBERT and Llama."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lm_ablate.backbones import initialisation
from lm_ablate.backbones.attention import (
    Rows,
    Visibility,
    attend,
    distances,
    places_of,
    project,
    split_heads,
)
from lm_ablate.backbones.base import Problem
from lm_ablate.backbones.block import Block, Design, normed
from lm_ablate.backbones.cache import Earlier
from lm_ablate.backbones.positions import ROPE_BASE, Rotation, alibi_scores
from lm_ablate.backbones.transformer import Transformer
from lm_ablate.errors import InputError, require_choice
from lm_ablate.kernels.dropout import Dropout
from lm_ablate.kernels.linear import Linear

VARIANTS = ("bert", "gpt2", "modernbert")


class VanillaTransformer(Transformer):
    """`variant="bert"` normalises the embeddings and after each sublayer. `"gpt2"` normalises
    before each sublayer and at the end, and by default has no segment embeddings. `"modernbert"`
    does the same, but lets a norm of the embeddings stand for the first layer's."""

    positions_reached: Tensor

    def __init__(
        self,
        vocab_size: int,
        width: int = 128,
        layers: int = 2,
        heads: int = 4,
        *,
        inner: int | None = None,
        dropout: float = 0.0,
        activation: str = "gelu",
        init: str = "small",
        variant: str = "bert",
        max_length: int = 512,
        segments: int | None = None,
        positions: str = "learned",
        rope_base: float = ROPE_BASE,
        local_rope_base: float | None = None,
        norm: str = "layer",
        norm_first: bool | None = None,
        epsilon: float | None = None,
        gated: bool = False,
        qk_norm: bool = False,
        window: int = 0,
        global_every: int = 0,
        bias: bool = True,
        kv_heads: int | None = None,
        tied: bool = True,
    ) -> None:
        super().__init__(vocab_size, width, layers, heads, init)
        require_choice("backbone.variant", variant, VARIANTS)
        require_choice("backbone.positions", positions, ("learned", "rope", "alibi", "none"))
        if positions == "rope" and width // heads % 2:
            raise InputError(
                f"backbone.positions=rope needs heads of even width, not {width // heads}."
            )
        if kv_heads is not None and (kv_heads < 1 or heads % kv_heads):
            raise InputError(
                f"backbone.kv_heads ({kv_heads}) must divide backbone.heads ({heads})."
            )
        self.variant, self.positions = variant, positions
        self.rope_bases = rope_base, local_rope_base or rope_base
        is_bert = variant == "bert"
        segments = 3 * is_bert if segments is None else segments
        norm_first = not is_bert if norm_first is None else norm_first
        epsilon = epsilon or (1e-12 if is_bert and norm == "layer" else 1e-5)
        self.design = design = Design(
            width,
            heads,
            inner,
            dropout,
            activation,
            norm,
            norm_first,
            gated,
            qk_norm,
            epsilon,
            bias,
        )
        is_learned = positions == "learned"
        self.position_embedding = nn.Embedding(max_length, width) if is_learned else None
        self.segment_embedding = nn.Embedding(segments, width) if segments else None
        self.norm = design.new_norm()  # Of the embeddings, or for GPT-2 of the last states.
        self.dropout = Dropout(dropout)
        self.layers = nn.ModuleList(VanillaLayer(design, kv_heads or heads) for _ in range(layers))
        self.final_norm = design.new_norm() if norm_first and variant != "gpt2" else None
        self.unembedding = None if tied else nn.Embedding(vocab_size, width)
        if variant == "modernbert" and norm_first:
            self.layers[0].attention_norm = nn.Identity()
        self.register_buffer("positions_reached", torch.tensor(0))
        self.limit_attention(window, global_every)
        self._initialise()

    def _initialise(self) -> None:
        initialisation.initialise_normal(self, truncated=self.variant != "gpt2")
        layer: Any
        for layer in self.layers:
            if self.variant == "gpt2":
                std = initialisation.PAPER_STD / math.sqrt(2 * len(self.layers))
                nn.init.normal_(layer.output.weight, std=std)
                nn.init.normal_(layer.feed_forward.contract.weight, std=std)
        if self.init != "paper":
            initialisation.start_local_vanilla(self)

    @property
    def output_embedding(self) -> Tensor:
        return self.token_tables()[-1].weight

    def token_tables(self) -> list[nn.Embedding]:
        return [self.embedding] if self.unembedding is None else [self.embedding, self.unembedding]

    def train_on_length(self, length: int) -> None:
        self._check_length(length)
        self.positions_reached.clamp_(min=length)

    def longest_input(self) -> int | None:
        if self.position_embedding is None:
            return None
        reached = 0 if self.positions_reached.is_meta else int(self.positions_reached)
        return reached or self.position_embedding.num_embeddings

    def embed(self, problem: Problem, rows: Rows, vectors: Tensor, start: int) -> Tensor:
        states = vectors
        if self.position_embedding is not None:
            self._check_length(problem.span)
            positions = self.positions_of(problem).gather(1, rows.positions)
            states = states + self.position_embedding(positions + start)
        if (table := self.segment_embedding) is not None:
            if problem.segments is None:
                states = states + table.weight[0]
            else:  # BERT has no third segment, which XLNet's layout gives to CLS.
                segments = problem.segments.gather(1, rows.positions)
                states = states + table(segments.clamp(max=table.num_embeddings - 1))
        return self.dropout(states if self.variant == "gpt2" else self.norm(states))

    def views(self, problem: Problem, rows: list[Rows], memory_length: int) -> list[Visibility]:
        return [self._view(problem, each, memory_length) for each in rows]

    def _view(self, problem: Problem, rows: Rows, memory_length: int) -> Visibility:
        view, heads = self.sight(problem, rows, memory_length), self.design.heads
        dtype, kinds = self.embedding.weight.dtype, filter(None, [view, view.local])
        for each, base in zip(kinds, self.rope_bases, strict=False):
            if self.positions == "alibi":
                apart = distances(self.positions_of(problem), rows, memory_length)
                each.penalty = alibi_scores(apart, heads)
            elif self.positions == "rope":
                places = places_of(self.positions_of(problem), rows, memory_length)
                queries, keys = (Rotation.at(at, self.width // heads, base, dtype) for at in places)
                each.rotations = queries, keys
        return view

    def finish(self, states: Tensor) -> Tensor:
        last = self.norm if self.variant == "gpt2" else self.final_norm
        return states if last is None else last(states)

    def positions_of(self, problem: Problem) -> Tensor:
        """They skip padding, and count from the far end in a reversed lane."""
        positions = super().positions_of(problem)
        if problem.padding is not None and problem.positions is None:
            positions = ((~problem.padding).cumsum(1) - 1).clamp(min=0)
        if problem.reversed is None:
            return positions
        mirrored = positions.amax(1, keepdim=True) - positions
        return torch.where(problem.reversed[:, None], mirrored, positions)

    def _check_length(self, length: int) -> None:
        table = self.position_embedding
        if table is not None and length > table.num_embeddings:
            raise InputError(
                f"The backbone has {table.num_embeddings} positions, too few for length {length}."
            )


class VanillaLayer(Block):
    def __init__(self, design: Design, kv_heads: int) -> None:
        super().__init__()
        width, shared = design.width, design.width // design.heads * kv_heads
        self.kv_heads = kv_heads
        self.query, self.key, self.value, self.output = (
            Linear(width, size, design.bias) for size in (width, shared, shared, width)
        )
        self.complete(design, drops_inside=False)

    def attend(self, rows: Tensor, content: Tensor, memory: Earlier, view: Visibility) -> Tensor:
        view, maps = view.for_layer(self.is_local), (self.query, self.key, self.value)
        # The kernel leaves out the keys' bias, which matters only if they are turned or normed.
        late_bias = self.key.bias if view.rotations or self.key_norm else None
        biases = [self.query.bias, self.key.bias if late_bias is None else None, self.value.bias]
        query, key, value = project(rows, content, memory, [m.weight for m in maps], biases)
        key = key if late_bias is None else key + late_bias.to(key.dtype)
        query = normed(split_heads(query, self.heads), self.query_norm)
        key = normed(split_heads(key, self.kv_heads), self.key_norm)
        value = split_heads(value, self.kv_heads)
        if view.rotations:
            query, key = view.rotations[0](query), view.rotations[1](key)
        if (sharing := self.heads // self.kv_heads) > 1:
            key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
        return self.output(attend(query, key, value, view, self.dropout.probability))
