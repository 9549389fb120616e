"""Choosing between the fast kernels and the plain path of reference implementations."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lm_ablate.kernels.native import library

_is_plain = False


def fast_on_cpu(tensor: Tensor) -> bool:
    """Under bf16 the kernels round the factors of matrix multiplications, and nothing else."""
    return (
        not (_is_plain or torch.compiler.is_compiling())
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and (not is_autocast() or torch.get_autocast_dtype("cpu") == torch.bfloat16)
        and library() is not None
    )


def is_untouched(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """A fused kernel reads a module's weights, and so would pass over a user's subclass or hook."""
    return type(module) in classes and not (module._forward_hooks or module._forward_pre_hooks)


def is_autocast() -> bool:
    return torch.is_autocast_enabled("cpu")


def is_plain() -> bool:
    return _is_plain


@contextmanager
def plain_path() -> Iterator[None]:
    """Use only reference implementations. It is global, since autograd has threads of its own."""
    global _is_plain
    before, _is_plain = _is_plain, True
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        _is_plain = before
