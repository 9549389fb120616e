"""The feed-forward block, with its tanh-GELU, dropout and their slope made in one pass."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lm_ablate.kernels.choice import is_half
from lm_ablate.kernels.native import Noise, call
from lm_ablate.kernels.products import product, row_sum


def gelu_block(states: Tensor, expand: nn.Linear, contract: nn.Linear, dropout: float) -> Tensor:
    weights = (expand.weight, expand.bias, contract.weight, contract.bias)
    flat = _GeluBlock.apply(states.flatten(0, -2), *weights, dropout, torch.is_grad_enabled())
    return flat.view(states.shape)


class _GeluBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        states, expand, expand_bias, contract, contract_bias, dropout, needs_slope = arguments
        ctx.half = half = is_half()
        inner = product(states, expand.T, half, expand_bias)
        slope = torch.empty_like(inner) if needs_slope else None
        call("gelu", inner, slope, inner.numel(), Noise.draw(dropout))
        ctx.save_for_backward(states, expand, contract, inner, slope)
        return product(inner, contract.T, half, contract_bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (states, expand, contract, inner, slope), half = ctx.saved_tensors, ctx.half
        gradient = gradient.contiguous()
        of_contract = product(gradient.T, inner, half), row_sum(gradient)
        for_inner = product(gradient, contract, half)
        for_bias = row_sum(for_inner, slope)
        for_expand = product(for_inner.T, states, half)
        return product(for_inner, expand, half), for_expand, for_bias, *of_contract, None, None
