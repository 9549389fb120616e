"""A linear map whose products go through `products`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lm_ablate.kernels.choice import fast_on_cpu, is_half
from lm_ablate.kernels.products import product, row_sum


class Linear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        return linear(states, self.weight, self.bias)


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if states.ndim > 1 and fast_on_cpu(states):
        return _Linear.apply(states, weight, bias)
    return F.linear(states, weight, bias)


def as_rows(states: Tensor) -> Tensor:
    return states.flatten(0, -2).contiguous()


def mapped(states: Tensor, matrix: Tensor, half: bool, bias: Tensor | None = None) -> Tensor:
    """`states @ matrix + bias`. No view, so that it may be changed in place."""
    result = states.new_empty(*states.shape[:-1], matrix.shape[1])
    product(states.flatten(0, -2), matrix, half, bias, result.flatten(0, -2))
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.half = is_half()
        ctx.save_for_backward(states, weight)
        return mapped(states, weight.T, ctx.half, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, as_rows(gradient)
        return (
            mapped(gradient, weight, ctx.half) if needs[0] else None,
            product(rows.T, as_rows(states), ctx.half) if needs[1] else None,
            row_sum(rows) if needs[2] else None,
        )
