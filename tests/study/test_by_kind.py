"""The tool that splits a difference by the kind of example."""

import json
from itertools import pairwise

import numpy as np
import pytest

from lm_ablate.commands.planning import plan_study
from lm_ablate.config.resolve import resolve_study
from lm_ablate.evals.data.examples import Example
from lm_ablate.evals.outcome import Outcome
from tests.support import NOUNS
from tests.workspace import Workspace
from tools.by_kind import compare, kind_of_pair, kind_of_question, kind_of_word

STUDY = """
evals: [cloze, context]
seeds: 3
arms:
  a: {}
  b: {from: a, objective.rate: 0.4}
"""


@pytest.mark.parametrize(
    ("word", "tokens", "kind"),
    [
        ("—", 3, "punctuation"),
        ("the", 1, "common word"),
        ("山", 1, "other word"),
        ("the", 2, "split word"),
    ],
)
def test_a_words_kind(word, tokens, kind):
    assert kind_of_word(word, tokens, {"the"}) == kind


@pytest.mark.parametrize(
    ("question", "answers", "kind"),
    [
        ("In what year did he leave?", ["1066"], "date or number"),
        ("To whom was it sold?", ["Ann"], "person or place"),
        ("What is the whole made of?", ["parts"], "other question"),
        ("When did he leave?", [], "no answer"),
    ],
)
def test_a_questions_kind(question, answers, kind):
    assert kind_of_question(Example("", ["", question], "", "", answers=answers)) == kind


def test_only_the_hypothesis_makes_a_pair_negated():
    pairs = (["He can't.", "He took notes."], ["He can.", "He can't."])
    assert [kind_of_pair(Example("", each, "", "")) for each in pairs] == ["not negated", "negated"]


def planned():
    return plan_study(resolve_study("study.yaml", []))


@pytest.mark.lengthy
def test_the_kinds_add_up_to_the_reports_difference_and_split_words_have_later_tokens(here):
    here.run("run", here.study(STUDY))
    study, scores = planned(), here.scores()
    for name, metric, later in (
        ("cloze", "word_loss", "word_inside_loss"),
        ("context", "loss", "word_inside_loss"),
        ("context", "recall_loss", "recall_inside_loss"),
    ):
        found = compare(study, f"{name}.{metric}").set_index("kind")
        a, b = (np.mean([float(scores[arm, n, name, metric]) for n in range(3)]) for arm in "ab")
        assert len(found) > 1
        assert np.average(found.difference, weights=found.examples) == pytest.approx(
            b - a, abs=1e-4
        )
        stage = next(cell.stage for cell in study.plan.cells if cell.eval == name)
        has_later = ~np.isnan(Outcome.load(study.plan.study.runs / stage).values[later])
        assert found.examples["split word"] == has_later.sum()


@pytest.mark.lengthy
def test_a_merged_pack_gives_each_kind_of_question_its_own_examples(here, tmp_path, monkeypatch):
    """The ids say each question's kind, and only the first workspace has them."""
    rows = [
        {
            "id": f"{question} {n}",
            "context": f"{a} {b} {n}",
            "question": question,
            "answer": a if question == "who" else b,
        }
        for n, (a, b) in enumerate(pairwise(NOUNS))
        for question in ("who", "when")
    ]
    other = Workspace(tmp_path / "other")
    for each in (here, other):
        each.write("answers.json", json.dumps(rows))
        each.study(
            "  evals.answers: {kind: span, path: answers.json, test_share: 0.5, epochs: 1}\n"
            + STUDY.replace("[cloze, context]", "[cloze, answers]")
        )
    here.run("run", "study.yaml")
    here.run("pack", "study", str(tmp_path / "study.pack"))
    other.run("merge", str(tmp_path / "study.pack"))
    study, means = planned(), {}
    for cell in (each for each in study.plan.cells if each.eval == "answers"):
        outcome = Outcome.load(study.plan.study.runs / cell.stage)
        is_who = [each.startswith("who") for each in outcome.ids]
        means.setdefault(cell.arm, []).append(outcome.values["f1"][is_who].mean())
    words = compare(study, "cloze.word_loss")

    monkeypatch.chdir(other.folder)
    found = compare(planned(), "answers.f1").set_index("kind")
    assert found.difference["person or place"] == pytest.approx(
        np.mean(means["b"]) - np.mean(means["a"])
    )
    assert found.difference["person or place"] != pytest.approx(found.difference["date or number"])
    assert compare(planned(), "cloze.word_loss").equals(words)
