"""The autoregressive language model."""

import torch
from torch import Tensor

from lm_ablate.backbones.base import Problem
from lm_ablate.errors import InputError
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.parts.problems import make_problem
from lm_ablate.text.layout import Layout
from lm_ablate.text.window import Window


class AutoregressiveLM(Objective):
    """Predicts each token from those before it in its lane.

    Direction belongs to the data: on `direction="backward"` lanes this is a backward model. One
    that trained on both directions is evaluated forwards.
    """

    sees_both_sides = reads_both_sides = False

    def pose(self, window: Window) -> Problem:
        return self.hide(window, ~window.special)

    def hide(self, window: Window, hidden: Tensor) -> Problem:
        return make_problem(window, hidden, "previous", causal=True)

    def check(self, layout: Layout) -> None:
        super().check(layout)
        if layout.cls == "first":
            raise InputError("data.cls=first would leave CLS seeing no text under a causal mask.")

    def reading(self, tokens: Tensor, segments: Tensor | None, padding: Tensor | None) -> Problem:
        if self.layout.direction != "backward":
            return Problem(tokens, causal=True, segments=segments, padding=padding)
        # A reversed lane mirrors its positions, so it equals reading order with ranks reversed.
        ranks = -torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return Problem(tokens, ranks, segments=segments, padding=padding)

    @property
    def cls_first(self) -> bool:
        return self.layout.direction == "backward"  # Where it sees the whole text.
