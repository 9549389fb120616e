"""Attention in one call, with dropout and Transformer-XL's relative scores.

torch's fused CPU kernel takes neither dropout nor a bias that needs a gradient, and its fallback
sends every score through memory a dozen times.

Shapes: B rows, H heads, Q queries, K keys, R distances, d head width.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lm_ablate.kernels.choice import is_half
from lm_ablate.kernels.native import Attention, Lines, Noise, Terms, call

_LANES = 16  # The most that the C code reads at once.


class Placing(NamedTuple):
    """Where queries and keys stand, for relative scores."""

    # (B, 1, Q, 1): the table's row for key 0. It rises by one with each key, so the table runs
    # from the largest distance down.
    first: Tensor
    own_segment: Tensor | None  # (B, 1, Q, 1), int32
    key_segments: Tensor | None  # (B, 1, 1, K), int32
    keys: Tensor | None = None  # (B, 1, 1, K) in place of 0, 1, 2, ..., which the kernel needs.


class Relative(NamedTuple):
    """The score of query i and key j gains `(query[i] + offset) . table[first[i] + j]`, and
    `[query[i], 1] . gap` if their segments differ. `table` and `gap` are scaled already."""

    offset: Tensor  # (1, H, 1, d)
    table: Tensor  # (B or 1, H, R, d)
    gap: Tensor | None  # (1, H, 1, d + 1)
    placing: Placing


class Pattern:
    """Who sees whom and from how far, as the C code reads it. The layers share one."""

    def __init__(
        self, allowed: Tensor | None, placing: Placing | None, numbers: Tensor | None
    ) -> None:
        """`allowed` is (B or 1, 1, Q, K), and shows each query a key. Dropout needs `numbers`."""
        first, own_segment, key_segments = placing[:3] if placing else (None, None, None)
        self.has_numbers = numbers is not None
        self.tensors = _padded(allowed), first, own_segment, _padded(key_segments), numbers
        self.lines = [_lines(each) for each in self.tensors]
        self.first_rows = [int(each) for each in first.aminmax()] if first is not None else [0, 0]


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    dropout: float,
    relative: Relative | None,
) -> Tensor:
    """(B, H, Q, d), laid out like `query`."""
    batch, heads, count, width = query.shape
    keys, (least, most) = key.shape[2], pattern.first_rows
    is_in_table = relative is None or 0 <= least <= most <= relative.table.shape[2] - keys
    if not (key.shape == value.shape == (batch, heads, keys, width) and is_in_table):
        raise ValueError("The queries, keys, values and distances do not fit together.")
    if pattern.tensors[0] is not None:
        pattern.tensors[0].expand(batch, heads, count, keys + _LANES)  # Raises if it cannot.
    terms = map(_readable, (query, key, value, *(relative[:3] if relative else [None] * 3)))
    return _Attention.apply(*terms, pattern, Noise.draw(dropout), torch.is_grad_enabled())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *terms, pattern, noise, saves = arguments
        query, keys = terms[0], terms[1].shape[2]
        mixed = torch.empty_like(query)
        weights = query.new_empty(*query.shape[:3], keys + -keys % _LANES) if saves else None
        ctx.settings = pattern, noise, is_half()
        _run(_described(terms, mixed, weights, *ctx.settings), None)
        ctx.save_for_backward(*terms, weights)
        return mixed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor | None, ...]:
        *terms, weights = ctx.saved_tensors
        gradient = _readable(gradient)
        attention = _described(terms, gradient, weights, *ctx.settings)
        gradients = [torch.empty_like(each) for each in terms[:3]] + [
            None
            if each is None
            else each.new_zeros(max(len(each), attention.groups), *each.shape[1:])
            for each in terms[3:]
        ]
        _run(attention, Terms(*map(_lines, gradients)))
        return *gradients, None, None, None  # Autograd adds up the groups' rows.


def _described(
    terms: list[Any],
    mixed: Tensor,
    weights: Tensor | None,
    pattern: Pattern,
    noise: Noise,
    half: bool,
) -> Attention:
    query, key, _, _, table, _ = terms
    batch, heads, count, width = query.shape
    groups = min(batch, torch.get_num_threads())
    sizes = batch, heads, count, key.shape[2], width, 0 if table is None else table.shape[2], groups
    lines = Terms(*map(_lines, terms)), *pattern.lines, _lines(mixed), _lines(weights)
    return Attention(*sizes, half, noise, *lines)


def _run(attention: Attention, gradients: Terms | None) -> None:
    size = torch.get_num_threads() * call("attention_room", attention)
    call("attend", attention, gradients, torch.empty(size, dtype=torch.float32, device="cpu"))


def _readable(tensor: Tensor | None) -> Tensor | None:
    """In single precision, with contiguous lines."""
    if tensor is None:
        return None
    return tensor.float() if tensor.stride(3) == 1 else tensor.float().contiguous()


def _padded(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else F.pad(tensor, (0, _LANES)).contiguous()


def _lines(tensor: Tensor | None) -> Lines:
    """The tensor must outlive them."""
    if tensor is None:
        return Lines()
    (rows, heads, lines, _), (by_row, by_head, by_line, _) = tensor.shape, tensor.stride()
    return Lines(
        tensor.data_ptr(), by_row * (rows > 1), by_head * (heads > 1), by_line * (lines > 1)
    )
