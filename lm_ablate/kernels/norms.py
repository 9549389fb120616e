"""LayerNorm and RMSNorm, fused with the dropout and the residual sum that come before them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lm_ablate.kernels.choice import fast_on_cpu, is_untouched
from lm_ablate.kernels.elementwise import Dropout
from lm_ablate.kernels.native import Noise, call


class LayerNorm(nn.LayerNorm):
    def forward(self, states: Tensor) -> Tensor:
        return _fused(self, states)[0] if _fits(self, states) else super().forward(states)


class RMSNorm(nn.RMSNorm):
    def forward(self, states: Tensor) -> Tensor:
        return _fused(self, states)[0] if _fits(self, states) else super().forward(states)


def add_and_norm(
    residual: Tensor, states: Tensor, dropout: Dropout, norm: nn.Module
) -> tuple[Tensor, Tensor]:
    """The norm of `residual + dropout(states)`, and that sum."""
    is_ours = is_untouched(norm, LayerNorm, RMSNorm)
    if is_ours and residual.shape == states.shape and _fits(norm, states) and fast_on_cpu(residual):
        return _fused(norm, residual, states.contiguous(), dropout.probability)
    sums = dropout.add(residual, states)
    return norm(sums), sums


def _fits(norm: Any, states: Tensor) -> bool:
    return fast_on_cpu(states) and states.shape[-1:] == norm.weight.shape


def _fused(norm: Any, residual: Tensor, states: Tensor | None = None, dropout: float = 0.0) -> Any:
    is_centred = isinstance(norm, LayerNorm)
    weights = norm.weight, norm.bias if is_centred else None
    settings = is_centred, norm.eps, Noise.draw(dropout)
    return _AddAndNorm.apply(residual.contiguous(), states, *weights, *settings)


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        residual, states, gain, bias, ctx.is_centred, epsilon, ctx.noise = arguments
        normed = torch.empty_like(residual)
        sums = None if states is None else torch.empty_like(residual)
        moments = residual.new_empty(residual.numel() // len(gain), 2)
        settings = len(moments), len(gain), ctx.is_centred, epsilon, ctx.noise
        call("add_and_norm", normed, sums, moments, states, residual, gain, bias, *settings)
        ctx.save_for_backward(residual if sums is None else sums, moments, gain)
        ctx.set_materialize_grads(False)
        return normed, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_normed: Any, of_sums: Any) -> tuple[Tensor | None, ...]:
        sums, moments, gain = saved = ctx.saved_tensors
        of_normed = torch.zeros_like(sums) if of_normed is None else of_normed.contiguous()
        given = of_normed, None if of_sums is None else of_sums.contiguous(), *saved
        passed = torch.empty_like(sums)
        dropped = None if ctx.noise.scale == 1 else torch.empty_like(sums)
        by_thread = gain.new_zeros(torch.get_num_threads(), 2, len(gain))
        settings = len(moments), len(gain), ctx.is_centred, ctx.noise
        call("add_and_norm_backward", passed, dropped, by_thread, *given, *settings)
        found = passed, passed if dropped is None else dropped, *by_thread.sum(0), None, None, None
        pairs = zip(found, ctx.needs_input_grad, strict=True)
        return tuple(gradient if is_needed else None for gradient, is_needed in pairs)
