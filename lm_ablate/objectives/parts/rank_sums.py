"""Sums over all ranks that travel while other work goes on."""

import torch.distributed as dist
from torch import Tensor


class PendingSum:
    """Lightning's `strategy.reduce` passes a barrier first, at which the host waits for the GPU."""

    def __init__(self, values: Tensor, operation: str = "SUM") -> None:
        """Takes `values` over. Every rank must make the same ones, in the same order."""
        self._values = values
        self._work = dist.all_reduce(values, getattr(dist.ReduceOp, operation), async_op=True)

    def result(self) -> Tensor:
        self._work.wait()  # Under NCCL only the device's queue waits.
        return self._values
