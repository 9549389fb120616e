"""A committed pack gives the scores that are committed beside it."""

import pytest

from tests.support import REPOSITORY


@pytest.mark.parametrize("name", ["xlnet", "spans", "recipes", "laptop", "starts", "worth"])
def test_a_published_pack_rebuilds_its_scores(here, name):
    folder = REPOSITORY / "results" / name
    here.run("merge", str(folder))
    here.run("report", name)
    assert here.report("scores.csv", name) == (folder / "scores.csv").read_text("utf-8")
