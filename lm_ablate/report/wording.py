"""How numbers and names are written, the same way in every output."""

import json
import math
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from lm_ablate.report.stats.analysis import Column, Effect
from lm_ablate.report.stats.multipliers import Multiplier
from lm_ablate.study_results import Metric

ABSENT = "–"
UNSET = "unset"  # A setting that does not apply to an arm.
AT_FLOOR = "at floor"
PRIMARY = "primary"


def one_line(text: str) -> str:
    """Line breaks and control characters would break a table, or steer a terminal."""
    return "".join(" " if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in text)


def metric_name(column: Column) -> str:
    name = column.measure.title + " ↓" * column.measure.lower_is_better
    return name + f", {PRIMARY}" * column.is_primary + f", {AT_FLOOR}" * bool(column.floor)


def column_name(column: Column) -> str:
    return f"{column.eval.title} {column.measure.title}"


def panel_title(column: Column) -> str:
    return f"{one_line(column.eval.title)}\n{one_line(metric_name(column))}"


def score(value: float, measure: Metric, *, signed: bool = False) -> str:
    return f"{value:{'+' if signed else ''}.{measure.places}f}"


def bounds(effect: Effect, measure: Metric) -> str:
    ends = (score(end, measure, signed=True) for end in effect.bounds or ())
    return f"[{', '.join(ends)}]" if effect.bounds else ""


def multiple(multiplier: Multiplier) -> tuple[str, str]:
    """Its value or its bound, and the interval of a value."""
    value, low, high = multiplier.value, multiplier.low, multiplier.high
    if value is None:
        ends = [f"over {low:.2f}×"] if low else []
        ends += [f"under {high:.2f}×"] if high and high < math.inf else []
        return " and ".join(ends) or "open", ""
    if low is None or high is None:
        return f"{value:.2f}×", ""
    ends = [f"{end:.2f}" if 0 < end < math.inf else "open" for end in (low, high)]
    return f"{value:.2f}×", f"[{', '.join(ends)}]"


def listed(words: Sequence[str], most: int = 4) -> str:
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def quantity(value: float) -> str:
    """Three significant digits with an SI prefix: 6.29M."""
    rounded = float(f"{value:.3g}")
    for power, prefix in reversed(list(enumerate("kMGTPEZ", start=1))):
        if abs(rounded) >= 1000**power:
            return f"{rounded / 1000**power:.3g}{prefix}"
    return f"{rounded:g}"


def setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def seed_list(seeds: Iterable[int]) -> str:
    distinct = sorted(set(seeds))
    return f"seed{'s' if len(distinct) > 1 else ''} {', '.join(map(str, distinct))}"


def arm_list(arms: Iterable[str], everyone: Sequence[str]) -> str:
    """The arms in the study's order, or the exceptions if those are far fewer."""
    chosen = set(arms)
    others = [name for name in everyone if name not in chosen]
    if len(chosen) > max(2, 2 * len(others)):
        return f"all arms except {', '.join(others)}" if others else "all arms"
    return ", ".join(name for name in everyone if name in chosen)
