"""The obvious bidirectional language model, which leaks. `sweeps/claims.yaml` shows how much."""

import torch
from torch import Tensor

from lm_ablate.backbones.base import Problem
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.parts.problems import make_problem
from lm_ablate.text.window import Window


class SelfHiddenLM(Objective):
    """Predicts every token from all the others, which from the second layer on have seen it."""

    def pose(self, window: Window) -> Problem:
        return self.hide(window, ~window.special)

    def hide(self, window: Window, hidden: Tensor) -> Problem:
        everything = torch.ones(window.batch, window.length, window.length, dtype=torch.bool)
        return make_problem(window, hidden, "query", mask=everything)
