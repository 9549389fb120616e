"""The outcome of any eval whose examples are either right or wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics.functional.classification import multiclass_exact_match

from lm_ablate.evals.added_metrics import values_by_example
from lm_ablate.evals.data.examples import Example, TaskFolder
from lm_ablate.evals.outcome import Outcome


def accuracy_outcome(
    folder: TaskFolder,
    split: str,
    examples: Sequence[Example],
    chosen: Tensor,
    names: Sequence[str],
) -> Outcome:
    """`chosen` is each example's predicted label. The baseline always gives the commonest one."""
    labels = np.array([example.label for example in examples])
    pair = chosen[:, None], torch.from_numpy(labels)[:, None]
    correct = 100 * multiclass_exact_match(*pair, len(names), "samplewise").double().numpy()
    covered = coverage(folder, examples)
    return Outcome(
        ids=[example.id for example in examples],
        groups=[example.article for example in examples],
        predictions=[names[label] for label in chosen.tolist()],
        values={name: np.where(inside, correct, np.nan) for name, inside in covered.items()},
        examples_id=folder.examples_id(split),
        trivial={
            name: float(100 * np.bincount(labels[inside]).max() / inside.sum())
            for name, inside in covered.items()
            if inside.any()
        },
    )


def choice_outcome(
    task: Any, split: str, examples: Sequence[Example], logits: Tensor, names: Sequence[str]
) -> Outcome:
    """Of a fine-tuned task, with the user's own metrics of its probabilities."""
    outcome = accuracy_outcome(task.folder, split, examples, logits.argmax(1), names)
    labels, inside = torch.tensor([e.label for e in examples]), coverage(task.folder, examples)
    given = logits.softmax(1), labels, outcome.groups, inside["accuracy"]
    outcome.values |= values_by_example(task.options.torchmetrics, *given)
    return outcome


def coverage(folder: TaskFolder, examples: Sequence[Example]) -> dict[str, NDArray[np.bool_]]:
    """The examples that each metric counts."""
    subsets = np.array([example.subset for example in examples])
    main = folder.record["main_subset"]
    covered = {"accuracy": subsets == main if main else np.ones(len(examples), bool)}
    others = [subset for subset in folder.record["subsets"] if subset != main]
    return covered | {f"accuracy_{subset}": subsets == subset for subset in others}
