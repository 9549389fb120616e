"""Classifying a text or a pair from the state at CLS."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm_ablate.backbones.base import States
from lm_ablate.evals.accuracy import accuracy_outcome
from lm_ablate.evals.batches import Numbers
from lm_ablate.evals.examples import Example
from lm_ablate.evals.heads import ClassificationHead
from lm_ablate.evals.inputs import Batch, Tokens, framed_length, trimmed
from lm_ablate.evals.options import ClassificationOptions
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.readers.classification import label_name
from lm_ablate.evals.tuned_task import Predict, TunedTask

_NO_NAME = re.compile(r"(label_)?\d+")


class Labelled(NamedTuple):
    texts: list[Tokens]
    label: int


class Classification(TunedTask[ClassificationOptions, ClassificationHead, Labelled]):
    @property
    def labels(self) -> list[str]:
        return self.folder.record["labels"]

    def new_head(self) -> ClassificationHead:
        return ClassificationHead(self.width, len(self.labels), label_names=self.labels)

    def adopted_head(self, imported: nn.Module) -> ClassificationHead | None:
        if not isinstance(imported, ClassificationHead):
            return None
        if imported.classifier.out_features != len(self.labels):
            return None
        names = [label_name(name) for name in imported.label_names or []]
        if sorted(names) == sorted(self.labels):
            order = [names.index(label) for label in self.labels]
            for parameter in imported.classifier.parameters():
                parameter.data = parameter.data[order]
        elif any(all(map(_NO_NAME.fullmatch, each)) for each in (names, self.labels)):
            self.notes.append(
                f"The imported head's labels are taken to be, in order: {', '.join(self.labels)}."
            )
        else:
            return None
        imported.label_names = imported.settings["label_names"] = self.labels
        return imported

    def items(self, examples: Sequence[Example]) -> list[Labelled]:
        tokens = self.framing.encode(text for example in examples for text in example.texts)
        return [
            Labelled(
                trimmed([tokens[text] for text in each.texts], self.options.length), each.label
            )
            for each in examples
        ]

    def lengths(self, items: Sequence[Labelled]) -> Numbers:
        return np.array([framed_length(item.texts) for item in items])

    def batch(self, items: Sequence[Labelled]) -> Batch:
        problem = self.framing.problem([item.texts for item in items], only_cls=True)
        return Batch(problem, {"labels": torch.tensor([item.label for item in items])})

    def losses(self, head: ClassificationHead, states: States, batch: Batch) -> Tensor:
        logits = self.predictions(head, states, batch)
        return F.cross_entropy(logits, batch.targets["labels"], reduction="none")

    def predictions(self, head: ClassificationHead, states: States, batch: Batch) -> Tensor:
        return head(states.pooled).float()

    def outcome(self, split: str, head: ClassificationHead, predict: Predict[Labelled]) -> Outcome:
        examples = self.folder.scored_examples(split)
        chosen = predict(self.items(examples)).argmax(1)
        return accuracy_outcome(self.folder, split, examples, chosen, self.labels)
