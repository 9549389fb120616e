"""Each comparison's effect against compute."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from lm_ablate.drawing import Drawing, draw, legend_beside, line_style, panels
from lm_ablate.report import wording
from lm_ablate.report.stats.ladder import Climb, Ladder

_NUDGE = 1.035  # Between two comparisons' points, so that their intervals do not hide each other.


def draw_ladder(ladder: Ladder | None, only_primary: bool = False) -> Drawing | None:
    """Comparisons with the control would dwarf the rest, and are left out if there are others."""
    if ladder is None:
        return None
    wanted = [climb for climb in ladder.climbs if climb.column.is_primary or not only_primary]
    if not wanted:
        return None
    controls = {arm.name for arm in ladder.rungs[-1].results.arms if arm.is_control}
    climbs = [climb for climb in wanted if controls.isdisjoint(climb.contrast.weights)] or wanted
    by_column = defaultdict(list)
    for climb in sorted(climbs, key=lambda climb: not climb.column.is_primary):
        by_column[climb.column.key].append(climb)
    labels = list(dict.fromkeys(climb.contrast.label for climb in climbs))

    def make() -> Figure:
        figure, grid = panels(len(by_column))
        for axes, own in zip(grid, by_column.values(), strict=True):
            _panel(axes, own, labels)
        keys = [
            (Line2D([], [], **line_style(n)), wording.one_line(t)) for n, t in enumerate(labels)
        ]
        legend_beside(figure, keys)
        return figure

    name = "primary" if only_primary else "ladder"
    return draw(name, make, [*labels, *(wording.panel_title(c.column) for c in climbs)])


def _panel(axes: Axes, climbs: list[Climb], labels: list[str]) -> None:
    axes.axhline(0, color="#333333", linewidth=0.7)
    if margin := climbs[0].column.margin:
        axes.axhspan(-margin, margin, color="#eceef1", linewidth=0, zorder=0)
    for place, climb in enumerate(climbs):
        style, nudge = (
            line_style(labels.index(climb.contrast.label)),
            _NUDGE ** (place - (len(climbs) - 1) / 2),
        )
        points = [(r.compute() * nudge, e) for r, e in climb.effects if e.difference is not None]
        axes.plot([x for x, _ in points], [e.difference or 0 for _, e in points], **style)
        for x, effect in (point for point in points if point[1].bounds):
            axes.plot([x, x], effect.bounds or (), color=style["color"], linewidth=0.8)
    ticks = [rung.compute() for rung, _ in climbs[0].effects]
    axes.set(xscale="log", xlabel="FLOPs of a run", title=wording.panel_title(climbs[0].column))
    axes.set_xticks(ticks, [wording.quantity(tick) for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
