"""Deciding which questions to leave unanswered."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lm_ablate.evals.data.examples import Example
from lm_ablate.evals.finetune.answer_match import AnswerMatch

Values = NDArray[np.float64]


@dataclass
class Attempts:
    """Each question's best answer, and what giving it or withholding it would score."""

    texts: list[str]
    nulls: Values  # The model abstains where this is above the threshold.
    answering: dict[str, Values]  # By metric.
    abstaining: dict[str, Values]

    @classmethod
    def scored(
        cls, texts: list[str], nulls: Values, examples: Sequence[Example], scoring: str
    ) -> "Attempts":
        def scores(predictions: list[str]) -> dict[str, Values]:
            metric = AnswerMatch(scoring)
            metric.update(predictions, [example.answers for example in examples])
            return metric.per_example()

        return cls(texts, nulls, scores(texts), scores([""] * len(texts)))

    def values(self, metric: str, threshold: float) -> Values:
        return np.where(self.nulls > threshold, self.abstaining[metric], self.answering[metric])

    def predictions(self, threshold: float) -> list[str]:
        pairs = zip(self.texts, self.nulls, strict=True)
        return ["" if null > threshold else text for text, null in pairs]

    def best_threshold(self, metric: str) -> float:
        """Midway between two questions' null scores, or infinite to treat all alike."""
        levels, level = np.unique(self.nulls, return_inverse=True)
        gains = np.bincount(level, self.answering[metric] - self.abstaining[metric])
        answered = int(np.concatenate([[0], gains.cumsum()]).argmax())
        if answered in (0, len(levels)):
            return np.inf if answered else -np.inf
        below, above = levels[answered - 1 : answered + 1]
        return float((below + above) / 2 if np.isfinite(above) else below)
