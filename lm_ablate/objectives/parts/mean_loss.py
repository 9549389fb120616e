"""The loss per target over all batches and ranks."""

import torch
from torch import Tensor
from torchmetrics import MeanMetric


class MeanLoss(MeanMetric):
    """Takes summed losses with their counts. A NaN stays, since it shows a run that diverged."""

    def __init__(self) -> None:
        super().__init__(nan_strategy="disable")
        self.set_dtype(torch.float64)

    def update(self, sums: Tensor, counts: Tensor) -> None:  # type: ignore[override]
        sums, counts = sums.to(self.device).double(), counts.to(self.device).double()
        super().update(sums / counts.clamp(min=1e-9), counts)
