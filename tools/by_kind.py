"""Splits a study's differences on one column by the kind of word, question or English pair.

    python -m tools.by_kind COLUMN STUDY KEY=VALUE ...

Give it the arguments of a finished `lm-ablate run`, in the folder where that ran or where its pack
was merged. It needs the study's data, since a pack does not hold the examples' texts. The intervals
are computed as in the report, on a ladder's top rung.
"""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pandas as pd

from lm_ablate.commands.collect import collect_results
from lm_ablate.commands.planning import Planned
from lm_ablate.config.arm import Arm
from lm_ablate.evals.data.examples import Example
from lm_ablate.evals.material import Material
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.zero_shot.words import RunningText
from lm_ablate.models.files import load
from lm_ablate.pipeline.plan import Plan
from lm_ablate.pipeline.stages.evaluate import EvalStage
from lm_ablate.pipeline.worker import run_in_this_process
from lm_ablate.report.score_table import score_table
from lm_ablate.stats.table import Score
from lm_ablate.stats.verdicts import analyse
from tools.finished_study import print_comparisons

COMMON_WORDS = 100
_NONE = (np.nan, np.nan)  # The interval of a kind at its floor, or in only one document.
# Such a question can often be answered without reading it, by the passage's only date or number.
_ASKS_FOR_A_NUMBER = re.compile(
    r"\b(when|how (many|much|long|old)|(what|which) (year|date|century|decade|percent\w*))\b", re.I
)
_ASKS_FOR_A_NAME = re.compile(r"\b(who|whom|whose|where)\b", re.I)
# In MNLI, a negated hypothesis is mostly a contradiction, whatever the premise says.
_NEGATION = re.compile(r"\b(no|not|never|nothing|nobody|none|cannot)\b|n['’]t\b", re.I)


def kind_of_word(word: str, tokens: int, common: set[str]) -> str:
    if not any(map(str.isalnum, word)):
        return "punctuation"
    if tokens > 1:
        return "split word"
    return "common word" if word in common else "other word"


def kind_of_question(example: Example) -> str:
    if not example.answers:
        return "no answer"
    if _ASKS_FOR_A_NUMBER.search(question := example.texts[1]):
        return "date or number"
    return "person or place" if _ASKS_FOR_A_NAME.search(question) else "other question"


def kind_of_pair(example: Example) -> str:
    return "negated" if _NEGATION.search(example.texts[-1]) else "not negated"


_KIND_OF_EXAMPLE: dict[str, Callable[[Example], str]] = {
    "span": kind_of_question,
    "classification": kind_of_pair,
}


def _run_with_its_needs(plan: Plan, path: str) -> None:
    for needed in plan.stages[path].needs:
        _run_with_its_needs(plan, needed)
    run_in_this_process(plan.stages[path], plan.study.runs)


def kinds_of_words(plan: Plan, stage: EvalStage, metric: str) -> tuple[str, list[str]]:
    """A word's id in `cloze` and `context` is the position of its first token."""
    runs, options = plan.study.runs, stage.eval.values
    _run_with_its_needs(plan, stage.path)
    model, outcome = load(runs / stage.parents["model"]), Outcome.load(runs / stage.path)
    examples = Material(runs / stage.parents["task"]).examples
    text = RunningText(model, examples, options.get("passages") or options["targets"])
    is_next_word = options["kind"] == "context" and metric == "loss"
    spans = text.words() if is_next_word else text.whole_words()
    spans = spans.at(spans.sizes > 0)
    spelt = [tuple(text.tokens[start:stop].tolist()) for start, stop, _ in zip(*spans, strict=True)]
    words = {tokens: model.tokenizer.decode(list(tokens)).strip() for tokens in set(spelt)}
    counts = Counter(words[tokens] for tokens in spelt if words[tokens].isalnum())
    common = {word for word, _ in counts.most_common(COMMON_WORDS)}
    by_id = {
        str(start): kind_of_word(words[tokens], len(tokens), common)
        for start, tokens in zip(spans.starts, spelt, strict=True)
    }
    return outcome.examples_id, [by_id.get(each, "") for each in outcome.ids]


def kinds_of(plan: Plan, arm: Arm, eval_name: str, metric: str) -> tuple[str, list[str]]:
    """The id of the eval's examples, and the kind of each. They do not depend on training."""
    untrained = replace(arm, train=replace(arm.train, tokens=0))
    stage = plan.evaluate(arm, 0, plan.pretrain(untrained, 0), eval_name)
    if (kind := stage.eval.values["kind"]) in ("cloze", "context"):
        return kinds_of_words(plan, stage, metric)
    if kind not in _KIND_OF_EXAMPLE:
        raise SystemExit(f"The examples of a `{kind}` eval have no kinds.")
    _run_with_its_needs(plan, stage.parents["task"])
    material = Material(plan.study.runs / stage.parents["task"])
    return material.examples_id, list(map(_KIND_OF_EXAMPLE[kind], material.examples))


def _of_one_kind(score: Score, kind: str, kinds: list[str]) -> Score:
    """As a metric of its own, which leaves out the other kinds' examples."""
    assert score.examples is not None
    values = np.where(np.equal(kinds, kind), score.examples.values, np.nan)
    mean = np.ma.average(np.ma.masked_invalid(values), weights=score.examples.weights)
    examples = replace(score.examples, values=values)
    return replace(score, metric=kind, value=float(mean), examples=examples, trivial=None)


def compare(planned: Planned, column: str) -> pd.DataFrame:
    plan, (eval_name, metric) = planned.plan, column.split(".", 1)
    results = collect_results(planned.manifest, plan.study.runs)
    if results.holes:
        raise SystemExit("The study has not finished. Run it first.")
    results = results.on_rung(results.rungs[-1]) if results.rungs else results
    first = next(arm for arm in plan.study.top_arms if eval_name in arm.evals)
    examples_id, kinds = kinds_of(plan, first, eval_name, metric)
    if {run.examples_id for run in results.measurements if run.eval == eval_name} != {examples_id}:
        raise SystemExit(f"Not every arm was scored on the examples that {eval_name} has here.")

    table = score_table(results)
    (whole,) = (each for each in table.metrics if each.key == column)
    scores = [score for score in table.scores if score.metric == column]
    assert scores[0].examples is not None
    sizes = Counter(np.array(kinds)[~np.isnan(scores[0].examples.values)].tolist())
    split = replace(
        table,
        metrics=[replace(whole, key=kind) for kind in sorted(sizes)],
        scores=[_of_one_kind(score, kind, kinds) for score in scores for kind in sizes],
    )
    rows = [
        (each.contrast.label, kind.key, sizes[kind.key], each.difference, *(each.bounds or _NONE))
        for kind in analyse(split)
        for each in kind.differences
        if each.difference is not None
    ]
    names = ["comparison", "kind", "examples", "difference", "low", "high"]
    return pd.DataFrame(rows, columns=names).sort_values("comparison", kind="stable")


if __name__ == "__main__":
    print_comparisons(compare, __doc__)
