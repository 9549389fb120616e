"""A committed pack gives the tables that are committed beside it, and the manual quotes them."""

import re
from itertools import product

import pandas as pd
import pytest

from tests.support import PUBLISHED, REPOSITORY, RESULTS
from tools.transfer import counts, judged

XLNET_COLUMNS = [
    "cloze.word_loss",
    "cloze.word_start_loss",
    "cloze.word_inside_loss",
    "context.recall_loss",
    "context.copy_gain",
    "pos.accuracy",
    "relations.accuracy",
]


def rebuild(here, name):
    here.run("merge", str(RESULTS / name))
    here.run("report", name)


def effects_by_comparison(name):
    effects = pd.read_csv(f"results/{name}/effects.csv")
    return effects.set_index(
        effects.arm + " vs " + effects.baseline + ": " + effects["eval"] + "." + effects.metric
    )


def table_rows(page, pattern):
    lines = (REPOSITORY / page).read_text("utf-8").replace("−", "-").splitlines()
    rows = (line.split("|")[1:-1] for line in lines if re.match(pattern, line))
    return [[cell.strip() for cell in row] for row in rows]


def rounded_like(cell, numbers):
    """The cell, with these numbers in place of its own."""
    numbers = iter(numbers)

    def rounded(own):
        sign = "+" if own[1] else ""
        return f"{next(numbers):{sign}.{len(own[2])}f}"

    return re.sub(r"([-+]?)\d+\.?(\d*)", rounded, cell)


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.lengthy
def test_a_published_pack_rebuilds_its_tables(here, name):
    rebuild(here, name)
    for file in ("scores.csv", "table.md"):
        assert here.report(file, name) == (RESULTS / name / file).read_text("utf-8")


def test_the_manuals_xlnet_table_has_the_published_means():
    scores = pd.read_csv(RESULTS / "xlnet/scores.csv")
    means = scores.groupby(["arm", scores["eval"] + "." + scores.metric]).value.mean()
    rows = table_rows("docs/results.md", r"\| [^|`]+ \|( [\d.]* \|){7}$")
    for arm, (_, *cells) in zip(scores.arm.unique(), rows, strict=True):
        for column, cell in zip(XLNET_COLUMNS, cells, strict=True):
            assert bool(cell) == ((arm, column) in means), (arm, column)
            assert cell == rounded_like(cell, [means.get((arm, column))]), (arm, column)


def test_the_manuals_pilot_table_has_the_published_scores():
    scores = pd.read_csv(RESULTS / "matching/scores.csv").set_index(["arm", "eval", "metric"]).value
    rows = table_rows("docs/reference/methods.md", r"\| [^|`]+ \|( ?[\d.]* \|){4}$")
    assert len(rows) == 6
    for arm, *cells in rows:
        control = own if (own := f"untrained, {arm}") in scores else "untrained"
        columns = product([("squad1", "f1"), ("mnli", "accuracy")], [arm, control])
        expected = [scores.get((name, *column)) for column, name in columns]
        assert cells == ["" if each is None else f"{each:.1f}" for each in expected]


@pytest.mark.lengthy
def test_the_conclusions_effects_are_quoted_rightly(here):
    rebuild(here, "conclusions")
    effects = effects_by_comparison("conclusions")
    for page, rungs in (("README.md", 1), ("docs/results.md", 2)):
        rows = table_rows(page, r"\| [^|]+ vs [^|]+ \| `\w+\.\w+` \|")
        assert len(rows) >= 4
        for comparison, column, *cells in rows:
            key = f"{comparison}: {column.strip('`')}"
            own = effects[effects.index == key]
            top_rungs = own[own.kind == "difference"].tail(rungs)
            quoted = pd.concat([top_rungs, own[own.kind == "equal compute"]])
            for cell, numbers in zip(
                (cell for cell in cells if "[" in cell),
                quoted[["difference", "low", "high"]].values,
                strict=True,
            ):
                assert cell == rounded_like(cell, numbers), key


@pytest.mark.lengthy
def test_the_effects_on_the_tasks_are_quoted_rightly(here):
    rebuild(here, "reading")
    effects = effects_by_comparison("reading")
    columns = ("squad1.f1", "squad2.f1", "mnli.accuracy", "race.accuracy")
    for page, count in (("README.md", 2), ("docs/results.md", 5)):
        rows = table_rows(page, r"\| [^|]+ vs [^|]+ \| [-+]\d+\.\d \[")
        assert len(rows) == count
        for comparison, *cells in rows:
            for column, cell in zip(columns, cells, strict=True):
                effect = effects.loc[f"{comparison}: {column}"]
                assert cell.endswith("at floor" if effect.verdict == "at floor" else "]")
                assert cell == rounded_like(cell, effect[["difference", "low", "high"]])


@pytest.mark.lengthy
def test_the_effects_and_verdicts_of_the_defaults_are_quoted_rightly(here):
    rebuild(here, "defaults")
    effects = effects_by_comparison("defaults")
    columns = ("cloze.word_loss", "context.loss", "context.recall_loss")
    for page in ("README.md", "docs/results.md"):
        rows = table_rows(page, r"\| (Muon vs AdamW|memory vs no memory) \|")
        assert len(rows) == 2
        for comparison, *cells in rows:
            for column, cell in zip(columns, cells[:3], strict=True):
                effect = effects.loc[f"{comparison}: {column}"]
                assert "[" in cell
                assert cell == rounded_like(cell, effect[["difference", "low", "high"]])
                if page == "README.md":
                    assert cell.partition("] ")[2].strip("*") == effect.verdict


@pytest.mark.lengthy
def test_the_signs_that_carry_over_are_quoted_rightly(here):
    rebuild(here, "transfer")
    changes = judged(pd.read_csv("results/transfer/effects.csv"))
    found, page = counts(changes), "docs/reference/transfer.md"
    default, smaller = 1, 0  # The rungs, in the order of the manual's columns.

    sentence = "{} agree, {} are unresolved and {} are reversed".format(
        *found.loc[(default, "all")]
    )
    for each in ("README.md", "docs/results.md", page):
        assert sentence in (REPOSITORY / each).read_text("utf-8"), each
    by_kind = {
        kind.lower(): list(map(int, cells))
        for kind, *cells in table_rows(page, r"\| \w+ \|( \d+ \|){6}$")
    }
    assert by_kind == {
        kind: [*row, *found.loc[(smaller, kind)]] for kind, row in found.loc[default].iterrows()
    }
    rows = table_rows(page, r"\| [^|]+ \| (helps|hurts|nothing) \| [-+]")
    for rung, columns in ((default, slice(2, 4)), (smaller, slice(4, 6))):
        for change, row in zip(changes[changes.rung == rung].itertuples(), rows, strict=True):
            cell, outcome = row[columns]
            assert (*row[:2], outcome) == (change.arm, change.published, change.outcome)
            assert cell == rounded_like(cell, [change.difference, change.low, change.high])
