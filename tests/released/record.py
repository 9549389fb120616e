"""Record what a release stores, for later releases to be tested against.

    PYTHONPATH=RELEASE python tests/released/record.py tests/released/formatN

RELEASE is a clean checkout of the released commit. A recorded folder is never made again.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import lm_ablate

NOUNS = ["cat", "dog", "sailor", "teacher", "river", "garden", "window", "letter"]
ADJECTIVES = ["old", "quiet", "green", "little", "enormous", "peculiar"]
BASE = """\
base:
  scale: smoke
  corpus.path: text.jsonl
  tokenizer.vocab_size: 330
  backbone: xl
  backbone.width: 8
  backbone.layers: 1
  data.length: 16
  train: {tokens: 8000, batch: 8, rate: 3e-2}
  trainer.validation_tokens: 256
  evals.heldout.tokens: 1024
  evals.cloze: {passages: 30, length: 12}
  finetune: {length: 32, batch: 8, epochs: 1}
"""
FILES = {
    "finished.yaml": f"""{BASE}\
  evals.answers: {{kind: span, path: answers.json, test_share: 0.5}}
  evals.sizes: {{kind: own.py:Sizes, path: pairs.tsv}}
seeds: 3
evals: [cloze, answers, sizes]
arms:
  own: {{objective: own.py:Forward}}
  shipped: {{objective: ar, backbone.mem_len: 0, vs: own}}
""",
    "searched.yaml": f"""{BASE}\
  objective: ar
tune: {{sampler: grid, metric: cloze.loss, space: {{train.rate: [1e-2, 2e-2]}}}}
""",
    "ladder.yaml": f"""{BASE}\
  train.schedule: wsd
  train.warmup: 4
  evals.likelihood.bytes: 1000
  evals.context.targets: 16
seeds: 3
evals: [cloze, likelihood, context]
primary: cloze.loss
ladder: [train.tokens: 4000, train.tokens: 8000]
arms:
  masked: {{objective: mlm}}
  permutation: {{objective: plm, vs: masked}}
""",
    "automatic.yaml": f"""{BASE.replace("3e-2", "auto")}\
  objective: ar
  corpus.deduplicate: true
  evals.answers: {{kind: span, path: answers.json, test_share: 0.5, validation_share: 0.3}}
  evals.answers.rate: auto
seeds: auto
max_seeds: 4
evals: [answers]
primary: heldout.loss
arms:
  first: {{}}
  again: {{seed_offset: 100, vs: first}}
""",
    "outside.csv": "arm,seed,loss\n"
    + "".join(f"old,{seed},3.3{seed}\nnew,{seed},3.1{2 * seed}\n" for seed in range(3)),
    "stopped.yaml": f"""{BASE.replace("8000", "60000").replace("3e-2", "1e-3")}\
  objective: plm
  backbone.dropout: 0.1
  trainer.checkpoint_minutes: 0.005
""",
    "own.py": """\
import torch

from lm_ablate import AutoregressiveLM, Task


class Forward(AutoregressiveLM):
    def __init__(self, backbone, unused: int = 0, **shared):
        super().__init__(backbone, **shared)


class Sizes(Task):
    metrics = ("squared_loss", "nearness")

    def examples(self, path, split):
        for line in path.read_text().splitlines()[split == "test" :: 2]:
            first, second, size = line.split()
            yield {"texts": [f"{first} {second}"], "label": float(size)}

    def head(self, width):
        return torch.nn.Linear(width, 1)

    def losses(self, outputs, labels):
        return (outputs[:, 0] - labels) ** 2

    def scores(self, outputs, labels):
        losses = self.losses(outputs, labels)
        return {"squared_loss": losses, "nearness": -losses}
""",
}


def write_inputs():
    rng = random.Random(0)

    def sentence():
        return f"The {rng.choice(ADJECTIVES)} {rng.choice(NOUNS)} sees the {rng.choice(NOUNS)}."

    documents = (" ".join(sentence() for _ in range(20)) for _ in range(60))
    passages = [sentence() for _ in range(48)]
    answers = [
        {
            "title": f"article {n % 8}",
            "context": text,
            "question": "Who?",
            "answer": text.split()[2],
        }
        for n, text in enumerate(passages)
    ]
    files = FILES | {
        "text.jsonl": "".join(json.dumps({"text": text}) + "\n" for text in documents),
        "answers.json": json.dumps(answers),
        "pairs.tsv": "".join(f"{a}\t{n}\t{len(n) / 4}\n" for a in ADJECTIVES for n in NOUNS),
    }
    for name, text in files.items():
        Path(name).write_text(text)


def run_studies():
    command = [sys.executable, "-m", "lm_ablate"]
    for words in (
        "run finished.yaml",
        "tune searched.yaml",
        "run searched.yaml",
        "run ladder.yaml",
        "run automatic.yaml",
        "compare outside.csv --baseline new",
        "pack automatic automatic.pack",
        "pack finished finished.pack",
        "pack searched searched.pack",
        "pack ladder ladder.pack",
    ):
        subprocess.run([*command, *words.split()], check=True)
    with subprocess.Popen([*command, "run", "stopped.yaml"]) as run:
        while not any(Path().glob("runs/pretrain/*/checkpoint-*.pt")):
            time.sleep(0.01)
        run.terminate()


def is_kept(path):
    """Logs and locks name the machine, and figures are large."""
    passing = ("log.txt", "lock.", "fingerprints", "tensorboard", "figures", "report.html")
    return not any(part.startswith((*passing, "__pycache__")) for part in path.parts)


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def record(target):
    target.mkdir()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        shutil.copytree(Path(lm_ablate.__file__).parent.parent / "sweeps", "sweeps")
        write_inputs()
        run_studies()
        with tarfile.open(target / "stored.tar.xz", "w:xz") as archive:
            for file in filter(is_kept, sorted(Path().rglob("*"))):
                archive.add(file, recursive=False, filter=anonymous)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
