"""Loss against the length of the text before a target."""

from collections import defaultdict
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from lm_ablate.drawing import Drawing, draw, legend_beside, line_style, panels
from lm_ablate.report import wording
from lm_ablate.study_results import Measurement, StudyResults

_FAMILIES = {"loss_at_": "any token", "recall_loss_at_": "words from beyond the window"}

Curves = dict[str, dict[int, list[float]]]  # arm -> length -> losses


def draw_context(results: StudyResults) -> Drawing | None:
    found = {}
    for info in results.evals:
        runs = [r for r in results.measurements if r.eval == info.name and "window" in r.details]
        for prefix, name in _FAMILIES.items():
            if curves := _curves(runs, prefix):
                windows = {run.details["window"] for run in runs}
                found[f"{wording.one_line(info.title)}: {name}"] = curves, windows
    numbers = {arm.name: number for number, arm in enumerate(results.arms)}

    def make() -> Figure:
        figure, grid = panels(len(found))
        lines = {}
        for axes, (title, (curves, windows)) in zip(grid, found.items(), strict=True):
            for arm, curve in curves.items():
                means = [fmean(curve[length]) for length in sorted(curve)]
                (lines[arm],) = axes.plot(sorted(curve), means, **line_style(numbers[arm]))
            for window in windows:
                axes.axvline(window, color="#777777", linewidth=0.7, linestyle=":")
            axes.set(title=title, xlabel="Tokens in sight", ylabel="Loss (nats)")
            axes.set_xscale("log", base=2)
            axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        legend_beside(figure, [(lines[a], wording.one_line(a)) for a in numbers if a in lines])
        return figure

    return draw("context", make, [*found, *numbers]) if found else None


def _curves(runs: list[Measurement], prefix: str) -> Curves:
    curves: Curves = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for metric, loss in run.scores.items():
            if loss is not None and metric.startswith(prefix) and metric[len(prefix) :].isdigit():
                curves[run.arm][int(metric[len(prefix) :])].append(loss)
    return curves
