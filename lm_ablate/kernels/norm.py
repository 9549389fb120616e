"""The end of a post-norm sublayer in one pass: dropout, the residual and LayerNorm."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lm_ablate.kernels.choice import fast_on_cpu
from lm_ablate.kernels.dropout import Dropout
from lm_ablate.kernels.native import Noise, call


def add_and_norm(residual: Tensor, states: Tensor, dropout: Dropout, norm: Any) -> Tensor:
    """`norm(residual + dropout(states))`"""
    is_usual = type(norm) is nn.LayerNorm and norm.bias is not None and not norm._forward_hooks
    is_usual = is_usual and residual.shape == states.shape == (*states.shape[:-1], *norm.bias.shape)
    if not (is_usual and fast_on_cpu(states) and fast_on_cpu(residual)):
        return norm(dropout.add(residual, states))
    noise = Noise.draw(dropout.probability)
    return _AddAndNorm.apply(residual, states, norm.weight, norm.bias, norm.eps, noise)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        residual, states, gain, bias, epsilon, ctx.noise = arguments
        given = states.contiguous(), residual.contiguous(), gain, bias
        normed, standard = torch.empty_like(given[0]), torch.empty_like(given[0])
        shrinks = states.new_empty(states.shape[:-1])
        sizes = shrinks.numel(), len(gain)
        call("add_and_norm", normed, standard, shrinks, *given, *sizes, epsilon, ctx.noise)
        ctx.save_for_backward(standard, shrinks, gain)
        return normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        standard, shrinks, gain = saved = ctx.saved_tensors
        passed = torch.empty_like(standard)
        dropped = None if ctx.noise.scale == 1 else torch.empty_like(standard)
        sums, sizes = (
            gain.new_zeros(torch.get_num_threads(), 2, len(gain)),
            (shrinks.numel(), len(gain)),
        )
        given = gradient.contiguous(), *saved
        call("add_and_norm_backward", passed, dropped, sums, *given, *sizes, ctx.noise)
        return passed, passed if dropped is None else dropped, *sums.sum(0), None, None
