"""Whether a model suits a way of fine-tuning."""

from lm_ablate.errors import InputError
from lm_ablate.evals.finetune.head_pruning import attention_layers
from lm_ablate.evals.options import Recipe
from lm_ablate.objectives.base import Objective


def check_fit(model: Objective, options: Recipe) -> None:
    """Refuse, before any training, what fine-tuning could not do with this model."""
    longest = model.backbone.longest_input()
    if longest is not None and options.length > longest:
        raise InputError(
            f"length is {options.length}, but the backbone has learned only {longest} positions. "
            "Lower finetune.length, or pre-train with a larger data.length."
        )
    if options.bidirectional and model.reads_both_sides:
        raise InputError(
            f"bidirectional lifts a causal mask, and {type(model).__name__} has none. "
            "Set it only in the autoregressive arms."
        )
    if options.bidirectional and model.backbone.is_sequential:
        raise InputError(
            "bidirectional lifts a causal mask, but this backbone can only read in turn."
        )
    if options.prune_heads and not attention_layers(model.backbone):
        raise InputError(f"{type(model.backbone).__name__} has no attention heads to prune.")
