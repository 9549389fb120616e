"""Scaling and clipping all gradients at once."""

from array import array

import torch
from torch import Tensor, nn

from lm_ablate.kernels.choice import fast_on_cpu
from lm_ablate.kernels.native import call


def scale_and_clip(gradients: list[Tensor], scale: Tensor, limit: float) -> None:
    """Multiplies them by `scale`, and then brings their norm down to `limit`, unless that is 0."""
    if fast_on_cpu(scale) and all(map(_is_dense, gradients)) and gradients:
        addresses = array("Q", [each.data_ptr() for each in gradients]).tobytes()
        sizes = array("q", [each.numel() for each in gradients]).tobytes()
        call("scale_and_clip", addresses, sizes, len(gradients), float(scale), limit)
        return
    if limit:
        norm = nn.utils.get_total_norm(gradients, foreach=True) * scale
        scale = scale * (limit / (norm + 1e-6)).clamp(max=1.0)
    torch._foreach_mul_(gradients, scale)


def _is_dense(tensor: Tensor) -> bool:
    is_single = tensor.dtype is torch.float32 and tensor.is_cpu
    return is_single and tensor.layout is torch.strided and tensor.is_contiguous()
