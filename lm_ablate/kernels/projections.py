"""Queries, keys and values as one operation, whose products add up their gradient in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from lm_ablate.kernels.choice import is_half
from lm_ablate.kernels.linear import as_rows, mapped
from lm_ablate.kernels.products import product, row_sum

Weights = Sequence[Tensor]  # For query, key and value.
Biases = Sequence[Tensor | None]


def joint_projections(
    rows: Tensor, content: Tensor, memory: Tensor | None, weights: Weights, biases: Biases
) -> tuple[Tensor, Tensor, Tensor]:
    return _Projections.apply(None if rows is content else rows, content, memory, *weights, *biases)


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        rows, content, memory, *parameters = arguments
        context = content if memory is None else torch.cat([memory, content], 1)
        sources, weights = (content if rows is None else rows, context, context), parameters[:3]
        ctx.save_for_backward(*sources, *weights)
        ctx.has_rows, ctx.remembered = rows is not None, context.shape[1] - content.shape[1]
        ctx.has_bias = [bias is not None for bias in parameters[3:]]
        ctx.half = is_half()
        # The keys' bias moves all of a query's scores alike, which softmax ignores.
        maps = zip(sources, weights, (parameters[3], None, parameters[5]), strict=True)
        return tuple(mapped(states, weight.T, ctx.half, bias) for states, weight, bias in maps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *sources, to_query, to_key, to_value = ctx.saved_tensors
        flat, half = [as_rows(each) for each in gradients], ctx.half
        for_weights = [product(g.T, as_rows(x), half) for g, x in zip(flat, sources, strict=True)]
        for_biases = (
            row_sum(flat[0]) if ctx.has_bias[0] else None,
            to_key.new_zeros(len(to_key)) if ctx.has_bias[1] else None,
            row_sum(flat[2]) if ctx.has_bias[2] else None,
        )

        first = 0 if ctx.needs_input_grad[2] else ctx.remembered  # Memory is usually constant.
        for_context = _add_product(None, gradients[1][:, first:], to_key, half)
        _add_product(for_context, gradients[2][:, first:], to_value, half)
        for_memory, for_content = for_context.tensor_split([ctx.remembered - first], 1)
        for_content = for_content.contiguous()
        for_rows = _add_product(None if ctx.has_rows else for_content, gradients[0], to_query, half)
        return (
            for_rows if ctx.has_rows else None,
            for_content,
            for_memory if ctx.needs_input_grad[2] else None,
            *for_weights,
            *for_biases,
        )


def _add_product(total: Tensor | None, gradient: Tensor, weight: Tensor, half: bool) -> Tensor:
    if total is None:
        return mapped(gradient, weight, half)
    product(as_rows(gradient), weight, half, as_rows(total), as_rows(total))
    return total
