"""A change that alters a stage's result must raise that kind's number in `keys.REVISIONS`,
or the `revision` of that kind of eval.

After raising it, store the new outputs with `UPDATE_REFERENCE=1 pytest` on this file.
"""

import json
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from lm_ablate.evals.kinds import KINDS
from lm_ablate.plan.keys import REVISIONS
from lm_ablate.storage import digest, file_digest
from lm_ablate.text.tokenizers.base import load_tokenizer
from tests.workspace import XLNET

REFERENCE = Path(__file__).with_name("reference_outputs.json")
STUDY = f"""
evals: [cloze, likelihood, context, pets]
arms:
  XLNet: {{{XLNET}, data.segments: 2, targets.spans: true, backbone.dropout: 0.1}}
  BERT: {{data.segments: 2, data.cls: first, targets.next_sentence: true, backbone.init: paper}}
  GPT: {{objective: ar, backbone.variant: gpt2}}
"""
EVAL_KINDS = ("heldout", "cloze", "likelihood", "context", "classification")
# A raised revision also reruns every stage below it.
PARENTS = {"store": ["tokenizer"], "pretrain": ["store"], "eval": ["pretrain", "task"]}


def revisions_of(kind):
    own = [REVISIONS[kind]] + [KINDS[name].revision for name in EVAL_KINDS] * (kind == "eval")
    return [*own, *(n for each in PARENTS.get(kind, ()) for n in revisions_of(each))]


def outputs_of(workspace):
    def last_loss(label):
        curve = json.loads((workspace.stage(label) / "training.json").read_text())["curve"]
        return curve[-1]["train"]

    (store,), (task,) = workspace.done("store"), workspace.done("task")
    arms = ("XLNet", "BERT", "GPT")
    losses = {
        key: float(value)
        for key, value in workspace.scores().items()
        if key[3].endswith(("loss", "byte"))
    }
    return {
        "tokenizer": {"pieces": digest(load_tokenizer(store).pieces())},
        "store": {name: file_digest(store / name) for name in ("tokens.bin", "flags.bin")},
        "task": {f.stem: digest(pq.read_table(f).to_pydict()) for f in task.glob("*.parquet")},
        "pretrain": {arm: last_loss(f"{arm}, seed 0") for arm in arms},
        "eval": {f"{arm} {name}.{metric}": loss for (arm, _, name, metric), loss in losses.items()}
        | {f"{arm} pets": last_loss(f"{arm}, seed 0: pets") for arm in arms},
    }


def test_no_result_changes_without_a_new_revision(here):
    here.run("run", here.study(STUDY))
    found = {
        kind: {"revisions": revisions_of(kind), "outputs": outputs}
        for kind, outputs in outputs_of(here).items()
    }
    for kind, stored in json.loads(REFERENCE.read_text()).items():
        assert found[kind]["outputs"]
        if stored["revisions"] == found[kind]["revisions"]:
            # Processors round differently.
            expected = pytest.approx(stored["outputs"], abs=1e-4)
            assert found[kind]["outputs"] == expected, f"raise REVISIONS['{kind}']"
        else:
            assert os.environ.get("UPDATE_REFERENCE"), "store the new revision's outputs"
    if os.environ.get("UPDATE_REFERENCE"):
        REFERENCE.write_text(json.dumps(found, indent=1) + "\n")
