"""A stand-in for a model that knows every answer's tokens."""

import torch
import torch.nn.functional as F

from lm_ablate.backbones.base import States
from lm_ablate.evals.finetune.heads import BertSpanHead


def oracle_outcome(task):
    """The training targets, passed through the real head's search and the real decoder."""
    head = BertSpanHead(2)
    head.positions.weight.data = torch.eye(2)

    def best_spans(windows):
        batch = task.batch(windows)
        marks = F.one_hot(batch.targets["answers"], batch.problem.tokens.shape[1]).mT.float()
        return task.predictions(head, States(marks, None, None), batch).detach()

    def predict(windows):
        return torch.cat([best_spans(windows[at : at + 64]) for at in range(0, len(windows), 64)])

    return task.outcome("test", head, predict)
