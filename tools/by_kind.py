"""Splits a study's differences on one column by the kind of word, question or English pair.

    python -m tools.by_kind COLUMN STUDY KEY=VALUE ...

Give it the arguments of a finished `lm-ablate run`, in the folder where that ran: a pack does not
hold the examples' texts. The intervals are computed as in the report, on a ladder's top rung.
"""

import argparse
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from lm_ablate.config.resolve import resolve_study
from lm_ablate.evals.data.examples import Example
from lm_ablate.evals.material import Material
from lm_ablate.evals.outcome import Outcome
from lm_ablate.evals.zero_shot.words import RunningText
from lm_ablate.models.files import load
from lm_ablate.pipeline.plan import Plan
from lm_ablate.pipeline.stages.evaluate import EvalStage
from lm_ablate.stats.table import Arm, Examples, MetricSpec, Score, ScoreTable
from lm_ablate.stats.verdicts import analyse

COMMON_WORDS = 100
_NONE = (np.nan, np.nan)  # A kind that occurs in only one document has no interval.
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


def kinds_of_words(stage: EvalStage, runs: Path, metric: str) -> dict[str, str]:
    """By the position of the word's first token, which is its id in `cloze` and `context`."""
    model, options = load(runs / stage.parents["model"]), stage.eval.values
    examples = Material(runs / stage.parents["task"]).examples
    text = RunningText(model, examples, options.get("passages") or options["targets"])
    is_next_word = options["kind"] == "context" and metric == "loss"
    spans = text.words() if is_next_word else text.whole_words()
    spans = spans.at(spans.sizes > 0)
    spelt = [tuple(text.tokens[start:stop].tolist()) for start, stop, _ in zip(*spans, strict=True)]
    words = {tokens: model.tokenizer.decode(list(tokens)).strip() for tokens in set(spelt)}
    counts = Counter(words[tokens] for tokens in spelt if words[tokens].isalnum())
    common = {word for word, _ in counts.most_common(COMMON_WORDS)}
    return {
        str(start): kind_of_word(words[tokens], len(tokens), common)
        for start, tokens in zip(spans.starts, spelt, strict=True)
    }


def kinds_by_id(stage: EvalStage, runs: Path, metric: str) -> dict[str, str]:
    if (kind := stage.eval.values["kind"]) in ("cloze", "context"):
        return kinds_of_words(stage, runs, metric)
    if kind not in _KIND_OF_EXAMPLE:
        raise SystemExit(f"The examples of a `{kind}` eval have no kinds.")
    examples = Material(runs / stage.parents["task"]).examples
    return {example.id: _KIND_OF_EXAMPLE[kind](example) for example in examples}


def scores_by_kind(plan: Plan, eval_name: str, metric: str) -> Iterator[Score]:
    """Each kind is a metric of its own, which leaves out the other kinds' examples."""
    runs, top = plan.study.runs, plan.study.top_arms[0].rung
    known: dict[tuple[str, ...], dict[str, str]] = {}  # Most runs have the same examples.
    for cell in (each for each in plan.cells if (each.eval, each.rung) == (eval_name, top)):
        stage, outcome = plan.stages[cell.stage], Outcome.load(runs / cell.stage)
        assert isinstance(stage, EvalStage)
        if (asked := (outcome.examples_id, *outcome.ids)) not in known:
            known[asked] = kinds_by_id(stage, runs, metric)
        by_id, values = known[asked], outcome.values[metric]
        kinds = np.where(np.isnan(values), "", [by_id.get(each, "") for each in outcome.ids])
        groups = np.unique(outcome.groups, return_inverse=True)[1]
        weights = outcome.own_weights.get(metric, outcome.weights)
        for kind in sorted(set(kinds.tolist()) - {""}):
            chosen = kinds == kind
            mean = np.average(values[chosen], weights=None if weights is None else weights[chosen])
            examples = Examples(np.where(chosen, values, np.nan), groups, weights)
            conditions = outcome.conditions.get(metric, ())
            yield Score(cell.arm, cell.seed, kind, float(mean), examples, conditions)


def compare(plan: Plan, column: str) -> pd.DataFrame:
    if plan.to_run(with_undecided=True):
        raise SystemExit("The study has not finished. Run it first.")
    scores = list(scores_by_kind(plan, *column.split(".", 1)))
    sizes = {row.metric: np.isfinite(row.examples.values).sum() for row in scores if row.examples}
    arms = [Arm(arm.name, tuple(arm.baselines)) for arm in plan.study.top_arms]
    rows = [
        (each.contrast.label, kind.key, sizes[kind.key], each.difference, *(each.bounds or _NONE))
        for kind in analyse(ScoreTable(arms, [MetricSpec(each) for each in sizes], scores))
        for each in kind.differences
        if each.difference is not None
    ]
    names = ["comparison", "kind", "examples", "difference", "low", "high"]
    return pd.DataFrame(rows, columns=names).sort_values("comparison", kind="stable")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("column")
    parser.add_argument("study")
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    plan = Plan.of(resolve_study(given.study, given.overrides))
    print(compare(plan, given.column).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
