"""Any torchmetrics `Metric` that a user adds, from lines such as `mcc._target_=...`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torchmetrics
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from numpy.typing import NDArray
from omegaconf import OmegaConf
from torch import Tensor
from torchmetrics.text import Perplexity

from lm_ablate.errors import InputError
from lm_ablate.evals.kinds import EvalKind
from lm_ablate.evals.metric import Metric
from lm_ablate.storage import file_digest

_SOURCE = "_source_="


def build_metrics(lines: Sequence[str]) -> dict[str, torchmetrics.Metric]:
    if not lines:
        return {}
    config = OmegaConf.from_dotlist([line for line in lines if not line.startswith(_SOURCE)])
    try:
        built = instantiate(config, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"torchmetrics: {' '.join(str(error).split())}") from error
    for name in (name for name in built if not isinstance(built[name], torchmetrics.Metric)):
        raise InputError(f"torchmetrics.{name} needs a `_target_` that is a torchmetrics.Metric.")
    return built


def with_sources(lines: Sequence[str]) -> list[str]:
    """With a hash of the file behind each class of the user's own, so that an edit reruns it."""
    own = (type(m) for m in build_metrics(lines).values() if "torchmetrics." not in m.__module__)
    return [*lines, *(_SOURCE + file_digest(Path(inspect.getfile(kind))) for kind in own)]


def kind_with(kind: EvalKind, lines: Sequence[str]) -> EvalKind:
    added = {
        name: Metric(name, lower_is_better=metric.higher_is_better is False)
        for name, metric in build_metrics(lines).items()
    }
    for name in added.keys() & kind.metrics.keys():
        raise InputError(f"torchmetrics.{name} has the name of one of the eval's own metrics.")
    return replace(kind, metrics={**kind.metrics, **added})


def update_on_tokens(
    metrics: Mapping[str, torchmetrics.Metric], logits: Tensor, labels: Tensor
) -> None:
    for name, metric in metrics.items():
        batch = (None,) * isinstance(metric, Perplexity)  # It alone wants a batch of texts.
        try:
            metric.to(logits.device).update(logits[batch], labels[batch])
        except (RuntimeError, ValueError, TypeError) as error:
            what = f"logits for {logits.shape[1]} classes"
            raise InputError(f"trainer.torchmetrics.{name} cannot take {what}: {error}") from error


def values_by_example(
    lines: Sequence[str], guesses: Tensor, targets: Tensor, groups: Sequence[str], inside: NDArray
) -> dict[str, NDArray[np.float64]]:
    """Jackknife pseudo-values of the examples `inside`, whose mean is the metric."""
    if not lines:
        return {}
    values = {}
    _, member, sizes = np.unique(np.array(groups)[inside], return_inverse=True, return_counts=True)
    for name, metric in build_metrics(lines).items():
        is_binary = type(metric).__name__.startswith("Binary") and guesses.shape[1:] == (2,)
        given = (guesses[:, 1] if is_binary else guesses)[inside], targets[inside]
        kept = (member != group for group in range(-1, len(sizes) * (len(sizes) > 1)))
        try:
            whole, *without = (_score(metric, *(each[rows] for each in given)) for rows in kept)
        except (RuntimeError, ValueError, TypeError) as error:
            raise InputError(f"torchmetrics.{name} gives no single number here: {error}") from error
        moves = np.mean(without or [0]) - np.array(without or [0])
        offsets = (moves * (len(member) - sizes) / sizes)[member]
        values[name] = np.full(len(inside), np.nan)
        values[name][inside] = whole + offsets - offsets.mean()
    return values


def _score(metric: torchmetrics.Metric, guesses: Tensor, targets: Tensor) -> float:
    metric.reset()
    metric.update(guesses, targets)
    return float(metric.compute())
