"""BERT with MASK only as a query."""

from typing import Any

from torch import Tensor

from lm_ablate.backbones.base import Backbone, Problem
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.parts.problems import make_problem
from lm_ablate.objectives.parts.targets import TargetPicker
from lm_ablate.text.window import Window


class QueryMaskedLM(Objective):
    """Predicts a share `rate` of the tokens, independently, from the query stream.

    The context sees no target and no stand-in for one, just as it will see none in fine-tuning.
    """

    def __init__(
        self,
        backbone: Backbone,
        rate: float = 0.15,
        *,
        spans: bool = False,
        unit: str = "token",
        final_rate: float | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(backbone, **shared)
        self.picker = TargetPicker.at_rate(rate, spans, unit, final_rate)

    def pose(self, window: Window) -> Problem:
        return self.hide(window, self.picker(window))

    def hide(self, window: Window, hidden: Tensor) -> Problem:
        return make_problem(window, hidden, "query", ranks=hidden.long())
