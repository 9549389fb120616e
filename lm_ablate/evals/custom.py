"""A fine-tuned task of the user's: their reader, head, loss and scores in our loop."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lm_ablate.backbones.base import States
from lm_ablate.errors import InputError
from lm_ablate.evals.batches import Numbers
from lm_ablate.evals.examples import Example, Reading, Splits
from lm_ablate.evals.groups import text_id
from lm_ablate.evals.inputs import Batch, Tokens, framed_length, trimmed
from lm_ablate.evals.options import CustomOptions
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.tuned_task import Predict, TunedTask


class Task:
    """Subclass it, and name it as `evals.NAME.kind: FILE.py:Class`.

    Each example is a dict: `texts` (one or two), `label` (a number, or a list of a fixed size),
    and if some are not independent, a `group` that they share.
    """

    metrics: Sequence[str] = ()  # Those that the table shows. Lower is better if named "...loss".

    def examples(self, path: Path, split: str) -> Iterable[dict[str, Any]]:
        """Those of "train" or "test", from `evals.NAME.path`."""
        raise NotImplementedError

    def head(self, width: int) -> nn.Module:
        """From the (batch, width) states at CLS to outputs."""
        raise NotImplementedError

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """(batch,)"""
        raise NotImplementedError

    def scores(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Each metric's value for each example. The table shows the means."""
        raise NotImplementedError


def read_custom(task: Task, path: Path) -> Reading:
    splits: Splits = {}
    name, shapes = type(task).__name__, set()
    for split in ("train", "test"):
        splits[split] = examples = []
        for number, row in enumerate(task.examples(path, split), 1):
            try:
                texts, label = row["texts"], torch.tensor(row["label"])
                is_text = not isinstance(texts, str) and all(isinstance(t, str) for t in texts)
                shapes.add(label.shape)
                if (
                    not (is_text and 1 <= len(texts) <= 2 and label.isfinite().all())
                    or len(shapes) > 1
                ):
                    raise ValueError(row)
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"{name}.examples: number {number} of {split} needs `texts`, a list of one or "
                    f"two, and a finite `label` of the same shape as the others: {error}"
                ) from error
            group, answers = str(row.get("group", text_id(texts[0]))), [json.dumps(row["label"])]
            examples.append(
                Example(f"{split}-{number}", list(texts), group, group, answers=answers)
            )
        if not examples:
            raise InputError(f"{name}.examples gives nothing for {split} from {path}.")
    return Reading(splits)


class _Item(NamedTuple):
    texts: list[Tokens]
    label: Tensor


class CustomTask(TunedTask[CustomOptions, nn.Module, _Item]):
    own: Task

    def new_head(self) -> nn.Module:
        return self.own.head(self.width)

    def adopted_head(self, imported: nn.Module) -> None:
        return None

    def items(self, examples: Sequence[Example]) -> list[_Item]:
        tokens = self.framing.encode(text for example in examples for text in example.texts)
        labels = torch.tensor([json.loads(example.answers[0]) for example in examples])
        return [
            _Item(trimmed([tokens[text] for text in example.texts], self.options.length), label)
            for example, label in zip(examples, labels, strict=True)
        ]

    def lengths(self, items: Sequence[_Item]) -> Numbers:
        return np.array([framed_length(item.texts) for item in items])

    def batch(self, items: Sequence[_Item]) -> Batch:
        problem = self.framing.problem([item.texts for item in items], only_cls=True)
        return Batch(problem, {"labels": torch.stack([item.label for item in items])})

    def losses(self, head: nn.Module, states: States, batch: Batch) -> Tensor:
        labels = batch.targets["labels"]
        losses = self.own.losses(self.predictions(head, states, batch), labels)
        return self._one_each(losses, len(labels), "losses")

    def predictions(self, head: nn.Module, states: States, batch: Batch) -> Tensor:
        return head(states.pooled).float()

    def outcome(self, split: str, head: nn.Module, predict: Predict[_Item]) -> Outcome:
        examples = self.folder.scored_examples(split)
        items = self.items(examples)
        outputs = predict(items)
        scores = self.own.scores(outputs, torch.stack([item.label for item in items]))
        values = {k: self._one_each(v, len(items), "scores").double() for k, v in scores.items()}
        if not all(each.isfinite().all() for each in values.values()):
            raise FloatingPointError(f"{type(self.own).__name__}.scores gives NaN or infinity.")
        if absent := set(self.own.metrics) - values.keys():
            raise InputError(f"{type(self.own).__name__}.scores gives no '{min(absent)}'.")
        return Outcome(
            ids=[example.id for example in examples],
            groups=[example.group for example in examples],
            predictions=[json.dumps(output) for output in outputs.tolist()],
            values={name: each.numpy() for name, each in values.items()},
            examples_id=self.folder.examples_id(split),
        )

    def _one_each(self, values: Tensor, count: int, method: str) -> Tensor:
        """Broadcasting (batch, 1) against (batch,) would train on nonsense in silence."""
        if values.shape != (count,):
            raise InputError(
                f"{type(self.own).__name__}.{method} must give one number for each of the {count} "
                f"examples, and not the shape {tuple(values.shape)}."
            )
        return values
