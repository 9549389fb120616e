"""Scores against the size of the corpus or of the budget, with their fitted lines."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from lm_ablate.drawing import COLOURS, Drawing, draw, panels
from lm_ablate.report import wording
from lm_ablate.report.stats.analysis import Column, Effect

_AXIS_NAMES = {"corpus.tokens": "Tokens in the corpus", "train.tokens": "Input tokens"}


def draw_slopes(columns: Sequence[Column]) -> Drawing | None:
    found = [
        (column, key, effects)
        for key in _AXIS_NAMES
        for column in columns
        if (effects := [e for e in column.slopes if e.contrast.against == key and _is_drawn(e)])
    ]
    labels = [c.eval.title + e.contrast.subject for c, _, effects in found for e in effects]

    def make() -> Figure:
        figure, grid = panels(len(found))
        for axes, (column, key, effects) in zip(grid, found, strict=True):
            for number, effect in enumerate(effects):
                _series(axes, column, effect, COLOURS[number % len(COLOURS)], len(effects) > 1)
            axes.set(xscale="log", xlabel=_AXIS_NAMES[key], title=wording.panel_title(column))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: wording.quantity(x)))
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.25), frameon=False, fontsize=7)
        return figure

    return draw("trends", make, labels) if found else None


def _is_drawn(effect: Effect) -> bool:
    return effect.difference is not None


def _series(axes: Axes, column: Column, effect: Effect, colour: str, is_named: bool) -> None:
    """Each seed's score, and the line with the fan of slopes that its interval allows."""
    assert effect.difference is not None
    sizes = effect.contrast.sizes
    for arm, size in sizes.items():
        scores = column.samples[arm].scores
        axes.plot([size] * len(scores), scores, "o", color=colour, markersize=3, alpha=0.7)
    logs = np.array([math.log10(size) for size in sizes.values()])
    along = np.array([logs.min(), logs.mean(), logs.max()])
    middle = np.mean([column.samples[arm].mean for arm in sizes])
    label = f"slope {wording.score(effect.difference, column.measure, signed=True)}"
    if effect.bounds:
        lines = [middle + slope * (along - logs.mean()) for slope in effect.bounds]
        axes.fill_between(10**along, *lines, color=colour, alpha=0.15, linewidth=0)
        low, high = (wording.score(x, column.measure, signed=True) for x in effect.bounds)
        label += f" [{low}, {high}]"
    label += f": {wording.one_line(effect.contrast.subject)}" * is_named
    line = middle + effect.difference * (along - logs.mean())
    axes.plot(10**along, line, color=colour, linewidth=1.1, label=label)
