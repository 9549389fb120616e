"""Masked diffusion."""

from torch import Tensor

from lm_ablate.backbones.base import Problem
from lm_ablate.objectives.base import Objective
from lm_ablate.objectives.parts.problems import masked_problem
from lm_ablate.text.window import Window


class DiffusionLM(Objective):
    """Masks n of a window's L tokens, n being uniform from 1 to L, and weighs each by 1/n.

    That is the evidence bound of absorbing diffusion with the time integrated out, so the loss is
    an upper bound on the text's negative log-likelihood for each token.
    """

    likelihood = "bound"

    def pose(self, window: Window) -> Problem:
        size = (~window.special).sum(1, keepdim=True)
        count = 1 + (window.random("noise level", 1) * size).long()
        places = window.random("targets").masked_fill(window.special, 2).argsort(1).argsort(1)
        # The weights add up to the mean of n, so that they also count the predicted tokens.
        weights = ((size + 1) / 2 / count).expand_as(places)
        mask = self.tokenizer.specials.mask
        return masked_problem(window, places < count, mask, weights=weights, read_all=True)

    def hide(self, window: Window, hidden: Tensor) -> Problem:
        return masked_problem(window, hidden, self.tokenizer.specials.mask)
