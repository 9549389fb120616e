"""BERT's masked language model."""

from typing import Any

import torch
from torch import Tensor

from lm_ablate.backbones.base import Backbone, Problem
from lm_ablate.errors import InputError
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.parts.problems import make_problem, masked_problem
from lm_ablate.objectives.parts.targets import TargetPicker
from lm_ablate.text.window import Window


class MaskedLM(Objective):
    """Predicts a share `rate` of the tokens from a text in which they are corrupted.

    A target becomes a random token with probability `random`, stays with probability
    `unchanged`, and otherwise becomes MASK. The share moves evenly to any `final_rate`.
    """

    def __init__(
        self,
        backbone: Backbone,
        rate: float = 0.15,
        *,
        random: float = 0.1,
        unchanged: float = 0.1,
        spans: bool = False,
        unit: str = "token",
        final_rate: float | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(backbone, **shared)
        if min(random, unchanged) < 0 or random + unchanged > 1:
            raise InputError("objective.random and objective.unchanged must sum to at most 1.")
        self.picker = TargetPicker.at_rate(rate, spans, unit, final_rate)
        self.random, self.unchanged = random, unchanged

    def pose(self, window: Window) -> Problem:
        targets = self.picker(window)
        tokens, stays = self._corrupted(window, targets)
        return make_problem(window, targets, "content", tokens=tokens, revealed=stays)

    def _corrupted(self, window: Window, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The input, and where a target would stay as it is."""
        fate = window.random("corruption")
        if self.picker.unit == "span":  # SpanBERT gives a whole span one fate.
            fate = fate.gather(1, (~targets).cumsum(1).clamp(max=window.length - 1))
        random_tokens = (window.random("replacements") * self.tokenizer.vocab_size).long()
        corrupted = torch.where(fate < self.random, random_tokens, self.tokenizer.specials.mask)
        stays = fate >= 1 - self.unchanged
        return torch.where(targets & ~stays, corrupted, window.tokens), stays

    def hide(self, window: Window, hidden: Tensor) -> Problem:
        return masked_problem(window, hidden, self.tokenizer.specials.mask)
