"""Learning rates of `auto`: the rates that a search may try, and where it starts."""

import math
from dataclasses import replace

from lm_ablate.config.arm import Arm
from lm_ablate.settings import AUTO

# The rates are 0.01 times a power of two, so searches that start apart still share their trials.
LOWEST_POWER, HIGHEST_POWER = -13, 6

_USUAL_WIDTH = 128
# The first power of a search, as (at that width, from a `pretrained` model).
_FOR_PRETRAINING, _FOR_FINETUNING = (-1, -6), (-4, -7)
# Far below its best rate a task stays at its floor, where noise would end the search.
_HIGHER_FOR_MUON_FINETUNING = 2


def rate_at(power: int) -> float:
    return float(f"{0.01 * 2.0**power:.3g}")


def first_power(arm: Arm, eval_name: str | None) -> int:
    """A search first tries this power and the next. Wider models need lower rates."""
    recipe = arm.evals[eval_name].recipe if eval_name else None
    from_scratch, imported = _FOR_FINETUNING if recipe else _FOR_PRETRAINING
    if arm.pretrained:
        return imported
    if recipe and recipe.optimizer == "muon":
        from_scratch += _HIGHER_FOR_MUON_FINETUNING
    width = arm.model.backbone.arguments.get("width") or _USUAL_WIDTH
    return max(from_scratch + min(round(math.log2(_USUAL_WIDTH / width)), 1), LOWEST_POWER)


def with_searched_rates(arm: Arm) -> Arm:
    """Notes which rates are to be searched. Until then, each has its search's first value."""
    searched: set[str | None] = set()
    if arm.train.rate == AUTO:
        arm = arm.with_rate(None, rate_at(first_power(arm, None)))
        if arm.trains:
            searched.add(None)
    for name, each in arm.evals.items():
        if each.recipe and each.recipe.rate == AUTO:
            arm = arm.with_rate(name, rate_at(first_power(arm, name)))
            if each.recipe.trains:
                searched.add(name)
    return replace(arm, searched_rates=frozenset(searched))
