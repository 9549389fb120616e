"""A committed pack gives the tables that are committed beside it, and the README quotes them."""

import pandas as pd
import pytest

from tests.support import REPOSITORY

RESULTS = REPOSITORY / "results"
README_COLUMNS = [
    "cloze.loss",
    "cloze.chain_loss",
    "likelihood.bits_per_byte",
    "pos.accuracy",
    "relations.accuracy",
    "ner.f1",
]


@pytest.mark.parametrize(
    "name",
    ["xlnet", "spans", "recipes", "laptop", "starts", "worth", "claims", "pilot", "conclusions"],
)
@pytest.mark.lengthy
def test_a_published_pack_rebuilds_its_tables(here, name):
    here.run("merge", str(RESULTS / name))
    here.run("report", name)
    for file in ("scores.csv", "table.md"):
        assert here.report(file, name) == (RESULTS / name / file).read_text("utf-8")


def test_the_readmes_table_follows_from_the_published_scores():
    scores = pd.read_csv(RESULTS / "xlnet/scores.csv")
    lines = (REPOSITORY / "README.md").read_text("utf-8").splitlines()
    rows = [line.split("|")[2:-1] for line in lines if line.startswith("|") and "±" in line]
    for arm, row in zip(scores.arm.unique(), rows, strict=True):
        for column, cell in zip(README_COLUMNS, row, strict=True):
            values = scores[(scores.arm == arm) & (scores["eval"] + "." + scores.metric == column)]
            by_seed = values.dropna(subset="value").groupby("seed").value.mean()
            digits = len(cell.strip().rpartition(".")[2])
            expected = f"{by_seed.mean():.{digits}f} ± {by_seed.std():.{digits}f}"
            assert cell.strip() == (expected if len(by_seed) else ""), (arm, column)
