"""Choosing the checkpoint and the threshold on the scored split."""

import numpy as np
import pytest

from lm_ablate.evals.finetune.oracle import Oracle
from lm_ablate.evals.kinds import KINDS
from lm_ablate.evals.outcome import Outcome
from tests.evals.tasks import ROWS, planted, sensitive_model, tuning_of


class Replay:
    """A fine-tuning whose checkpoints score as it is told."""

    steps = 10

    def __init__(self, *values):
        self.values = iter(values)

    def outcome(self, split, prunes):
        values = {name: np.array([value]) for name, value in next(self.values).items()}
        return Outcome(["id"], ["group"], ["answer"], values, "examples")


def test_every_metric_comes_from_the_best_checkpoint_at_its_best_threshold(tmp_path):
    kind = KINDS["span"]
    seen = [
        {"f1": f1, "f1_oracle_threshold": best, "em": 0, "em_oracle_threshold": em}
        for f1, best, em in [(50, 51, 9), (40, 60, 7), (55, 60, 8), (45, 46, 6)]
    ]
    recipe = kind.options(kind="span", oracle=3, rate=0.5)
    Replay(seen[-1]).outcome("test", False).save(tmp_path)
    steps = []
    for part in (seen[:3], seen[3:]):  # The second is a resumed stage's.
        looks = Oracle(tmp_path, kind, "test").looks(Replay(*part), recipe)
        for step in sorted(looks)[: len(part)]:
            steps.append(step)
            looks[step]()
    Oracle(tmp_path, kind, "test").add_to_outcome()
    outcome = Outcome.load(tmp_path)
    assert steps[:3] == [4, 7, 10]
    assert outcome.scores() == seen[-1] | {"f1_oracle": 60, "em_oracle": 7}
    assert outcome.details["oracle"] == {"rate": 0.5, "step": 7}


@pytest.mark.parametrize("kind", ROWS)
def test_a_saved_outcome_loads_whole(tokenizer, tmp_path, kind):
    tuning = tuning_of(sensitive_model(tokenizer), tmp_path, kind, planted(ROWS[kind], 30, 8))
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir()
    tuning.outcome("test").save(first)
    Outcome.load(first).save(second)
    assert {f.name: f.read_bytes() for f in first.iterdir()} == {
        f.name: f.read_bytes() for f in second.iterdir()
    }
