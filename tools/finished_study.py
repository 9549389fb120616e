"""The command line of the tools that look more closely at one column of a finished study."""

import argparse
from collections.abc import Callable

import pandas as pd

from lm_ablate.commands.planning import Planned, plan_study
from lm_ablate.config.resolve import resolve_study


def print_comparisons(compare: Callable[[Planned, str], pd.DataFrame], usage: str) -> None:
    parser = argparse.ArgumentParser(description=usage)
    parser.add_argument("column")
    parser.add_argument("study")
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    planned = plan_study(resolve_study(given.study, given.overrides))
    if planned.plan.rates.undecided:
        raise SystemExit("The study's searches have not finished. Run it first.")
    print(compare(planned, given.column).round(4).to_string(index=False))
