"""Scores against the number of attention heads that were kept."""

import re
from collections import defaultdict
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from lm_ablate.drawing import COLOURS, Drawing, draw, legend_beside, panels
from lm_ablate.report import wording
from lm_ablate.study_results import AT_RANDOM, BY_IMPORTANCE, StudyResults

_POINT = re.compile(rf"({BY_IMPORTANCE}|{AT_RANDOM})_to_(\d+)")
_STYLES = {BY_IMPORTANCE: ("-", "by importance"), AT_RANDOM: (":", "at random")}

Curves = dict[tuple[str, str], dict[int, list[float]]]  # (arm, order) -> heads kept -> scores


def draw_pruning(results: StudyResults) -> Drawing | None:
    found = {
        wording.one_line(info.title): curves
        for info in results.evals
        if (curves := _curves(results, info.name))
    }
    drawn = {arm for curves in found.values() for arm, _ in curves}
    arms = [arm.name for arm in results.arms if arm.name in drawn]
    colours = {arm: COLOURS[number % len(COLOURS)] for number, arm in enumerate(arms)}

    def make() -> Figure:
        figure, grid = panels(len(found))
        for axes, (title, curves) in zip(grid, found.items(), strict=True):
            for (arm, order), curve in curves.items():
                means = [fmean(curve[kept]) for kept in sorted(curve)]
                axes.plot(
                    sorted(curve), means, f"o{_STYLES[order][0]}", c=colours[arm], ms=2.5, lw=1.1
                )
            axes.set(title=title, xlabel="Heads kept", ylabel="Score")
            axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
        keys = [(Line2D([], [], color=colours[arm]), wording.one_line(arm)) for arm in arms]
        keys += [(Line2D([], [], color="#555555", ls=ls), name) for ls, name in _STYLES.values()]
        legend_beside(figure, keys)
        return figure

    return draw("heads", make, [*found, *arms]) if found else None


def _curves(results: StudyResults, name: str) -> Curves:
    curves: Curves = defaultdict(lambda: defaultdict(list))
    for run in results.measurements:
        for metric, score in run.scores.items():
            if run.eval == name and score is not None and (point := _POINT.fullmatch(metric)):
                curves[run.arm, point[1]][int(point[2])].append(score)
    return curves
