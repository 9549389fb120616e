"""Scoring a text or a pair from the state at CLS."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from lm_ablate.backbones.base import States
from lm_ablate.evals.added_metrics import values_by_example
from lm_ablate.evals.correlation import pearson_by_example, spearman_by_example
from lm_ablate.evals.data.examples import Example
from lm_ablate.evals.finetune.heads import ClassificationHead
from lm_ablate.evals.finetune.task import Labelled, PooledTask, Predict
from lm_ablate.evals.inputs import Batch
from lm_ablate.evals.options import RegressionOptions
from lm_ablate.evals.outcome import Outcome

_COLLAPSED_SPREAD = 1e-3  # As a share of the targets'.


class Regression(PooledTask[RegressionOptions, ClassificationHead]):
    """A new head learns standardised targets, so that one rate suits scores on any scale."""

    _is_adopted = False

    def new_head(self) -> ClassificationHead:
        return ClassificationHead(self.width, 1)

    def adopted_head(self, imported: nn.Module) -> ClassificationHead | None:
        if isinstance(imported, ClassificationHead) and imported.classifier.out_features == 1:
            self._is_adopted = True
            return imported
        return None

    def labels_of(self, examples: Sequence[Example]) -> Tensor:
        return torch.tensor([float(example.answers[0]) for example in examples])

    @cached_property
    def _scale(self) -> tuple[float, float]:
        targets = self.labels_of(self.folder.examples("train"))
        if self._is_adopted or len(targets) < 2:
            return 0.0, 1.0
        return float(targets.mean()), float(targets.std()) or 1.0

    def losses(self, head: ClassificationHead, states: States, batch: Batch) -> Tensor:
        errors = self.predictions(head, states, batch) - batch.targets["labels"]
        return (errors / self._scale[1]).square()

    def predictions(self, head: ClassificationHead, states: States, batch: Batch) -> Tensor:
        mean, spread = self._scale
        return mean + spread * head(states.pooled).float()[:, 0]

    def outcome(self, split: str, head: ClassificationHead, predict: Predict[Labelled]) -> Outcome:
        examples = self.folder.scored_examples(split)
        guesses = predict(self.items(examples)).double().numpy()
        targets = np.array([float(example.answers[0]) for example in examples])
        has_collapsed = guesses.std() <= _COLLAPSED_SPREAD * targets.std()
        groups, inside = [example.article for example in examples], np.ones(len(examples), bool)
        given = torch.from_numpy(guesses), torch.from_numpy(targets), groups, inside
        return Outcome(
            ids=[example.id for example in examples],
            groups=groups,
            predictions=[f"{guess:.9g}" for guess in guesses],
            values={
                "spearman": spearman_by_example(guesses, targets),
                "pearson": pearson_by_example(guesses, targets),
            }
            | values_by_example(self.options.torchmetrics, *given),
            examples_id=self.folder.examples_id(split),
            trivial={"spearman": 0.0, "pearson": 0.0},
            details={"sole_answer": f"{guesses.mean():.3g}" if has_collapsed else None},
        )
