"""Time today's steps against those of the first release, in turns. It is no test.

git worktree add ../first 17b3f32
python -m tests.released.compare_speed ../first narrow tiny base --spans SQUAD/ --corpus TEXT/
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import torch

import lm_ablate.bench
from lm_ablate.bench.cases import SHAPES
from lm_ablate.bench.spans import TURNS
from lm_ablate.bench.steps import cases_of, turns_of
from lm_ablate.bench.turns import require, time_in_turns

TODAY = Path(lm_ablate.__file__).parents[1]
# Today's benchmark drives both versions, and knows these modules by other names.
MOVED = {
    "evals.data.examples": "evals.examples",
    "evals.data.tasks": "evals.tasks",
    "evals.finetune.loop": "evals.finetune",
    "optimizers.optimization": "objectives.learner",
    "text.tokenizers.base": "text.tokenizer",
    "text.tokenizers.training": "text.tokenizer_training",
    "training.schedule": "training.fit",
}


def in_release(checkout, work, *arguments):
    """For a rival's own process."""
    for name in [name for name in sys.modules if name.startswith("lm_ablate")]:
        del sys.modules[name]
    sys.path.insert(0, str(checkout))
    for new, old in MOVED.items():
        sys.modules[f"lm_ablate.{new}"] = import_module(f"lm_ablate.{old}")
    # Today's modules import these, and do not need them here.
    sys.modules["lm_ablate.objectives.learner"].optimizer_class = None
    sys.modules["lm_ablate.training.machine"].peak_bytes = None
    import_module("lm_ablate.bench").__path__ = lm_ablate.bench.__path__
    work(*arguments)


def pretrain(case, precision, steps, after_step):
    cases = import_module("lm_ablate.bench.cases")
    cases.train_ours(replace(case, precision=precision), steps, after_step)


def finetune(path, precision, steps, after_step):
    spans = import_module("lm_ablate.bench.spans")
    with spans.span_tuning(path, steps) as tuning:
        spans.fit_briefly(tuning.module, tuning.loader, steps, after_step, precision)


def compare(title, work, turns, options):
    rivals = {"first": partial(in_release, options.checkout, work, "fp32")}
    rivals |= {precision: partial(work, precision) for precision in options.precision}
    timings = {name: require(each) for name, each in time_in_turns(rivals, turns).items()}
    for precision in options.precision:
        ratios = timings[precision].beside(timings["first"], 1)
        print(
            title, precision, "{ratio:.2f} ({ratio_low:.2f} to {ratio_high:.2f})".format(**ratios)
        )


def preparation_seconds(checkout, path):
    """From files to a token store, for each token; and the whole command from an empty cache."""

    def run(*words):
        command = [sys.executable, "-m", "lm_ablate", *words]
        return subprocess.run(command, cwd=checkout, check=True, capture_output=True).stdout

    (row,) = json.loads(run("bench", "corpus", path, "--json"))
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        run("run", "objective=none", "seeds=1", "evals=[]", f"corpus.path={path}", f"out={out}")
        return 1 / row["tokens_per_second"], time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("shapes", nargs="*")
    parser.add_argument("--precision", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--spans")
    parser.add_argument("--corpus", type=lambda path: Path(path).absolute())
    options = parser.parse_args()
    torch.set_num_threads(1)
    shapes = {name: SHAPES[name] for name in options.shapes}
    for name, case in cases_of(shapes, ["plm", "mlm", "ar"], 1, False, "fp32"):
        compare(f"{name} {case.objective}", partial(pretrain, case), turns_of(case.shape), options)
    if options.spans:
        compare("tiny spans", partial(finetune, options.spans), TURNS, options)
    if options.corpus:
        versions = options.checkout, TODAY
        rounds = [[preparation_seconds(v, options.corpus) for v in versions] for _ in range(3)]
        for n, title in enumerate(["token store", "whole command"]):
            ratios = sorted(first[n] / ours[n] for first, ours in rounds)
            print(title, "{1:.2f} ({0:.2f} to {2:.2f})".format(*ratios))


if __name__ == "__main__":
    main()
