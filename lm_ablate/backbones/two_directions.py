"""ELMo's encoder: a forward and a backward model side by side, under a mix of their layers."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_ablate.backbones.base import Backbone, Memory, Problem, States, pick_states, take
from lm_ablate.errors import InputError


class TwoDirections(Backbone):
    """A state is `scale * sum(softmax(mix) * layers)`, forward half first. Layer 0 is the token's
    own vector, twice. The pooled state joins what each direction holds after the whole text."""

    def __init__(self, onward: Backbone, backward: Backbone) -> None:
        super().__init__()
        self.onward, self.backward = onward, backward
        self.embedding = onward.embedding
        pairs = zip(onward.layers, backward.layers, strict=True)
        self.layers = nn.ModuleList(nn.ModuleList(pair) for pair in pairs)
        device = self.embedding.weight.device
        self.mix = nn.Parameter(torch.zeros(len(self.layers) + 1, device=device))
        self.scale = nn.Parameter(torch.ones((), device=device))

    @property
    def width(self) -> int:
        return 2 * self.onward.width

    def freeze(self) -> None:
        self.onward.freeze()
        self.backward.freeze()

    def forward(self, problem: Problem, memory: Memory | None = None) -> States:
        batch, length = problem.tokens.shape
        positions = torch.arange(length, device=problem.tokens.device).expand(batch, length)
        whole = replace(problem, read=None, pooled=None, every_layer=True)
        onward = self._mixed(self.onward, replace(whole, causal=True))
        backward = self._mixed(self.backward, replace(whole, causal=False, ranks=-positions))
        states = pick_states(problem, [torch.cat([onward, backward], 2)], None)
        if problem.pooled is None:
            return states
        is_pad = positions < 0 if problem.padding is None else problem.padding
        last = positions.masked_fill(is_pad, -1).amax(1, keepdim=True)
        first = positions.masked_fill(is_pad, length).amin(1, keepdim=True)
        pooled = torch.cat([take(onward, last), take(backward, first)], 2)[:, 0]
        return states._replace(pooled=pooled)

    def _mixed(self, direction: Backbone, problem: Problem) -> Tensor:
        if (outputs := direction(problem).layers) is None:
            raise InputError(
                f"ELMo mixes all layers, and {type(direction).__name__} gives no `States.layers` "
                "for a problem with `every_layer`."
            )
        # Layers differ in size by orders of magnitude, which a softmax would take long to undo.
        layers = [F.layer_norm(x, x.shape[-1:]) for x in (self.embedding(problem.tokens), *outputs)]
        weights = self.scale * self.mix.softmax(0)
        return torch.stack([w * x for w, x in zip(weights, layers, strict=True)]).sum(0)
