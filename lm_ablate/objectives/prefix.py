"""The prefix language model."""

import torch
from torch import Tensor

from lm_ablate.backbones.base import Problem
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.parts.problems import make_problem
from lm_ablate.text.window import Window


class PrefixLM(Objective):
    """Reads a prefix of random length in both directions, and predicts the rest in order."""

    sees_both_sides = False

    def pose(self, window: Window) -> Problem:
        prefix = 1 + (window.random("prefix", 1) * (window.length - 1)).long()
        return self._after_prefix(window, torch.arange(window.length) >= prefix, read_all=True)

    def hide(self, window: Window, hidden: Tensor) -> Problem:
        return self._after_prefix(window, hidden, read_all=False)

    def _after_prefix(self, window: Window, targets: Tensor, read_all: bool) -> Problem:
        ranks = (targets.cumsum(1) > 0).cumsum(1)  # 0 up to the first target, then 1, 2, ...
        return make_problem(window, targets, "previous", ranks=ranks, read_all=read_all)
