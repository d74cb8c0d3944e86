"""index.html of the history site."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import cycle

from matplotlib.axes import Axes

from gpu_matrix.matrix.report import page, plots
from gpu_matrix.matrix.report.history_records import RUNS_FOLDER, Conditions, Entry, History, Point

MOST_TRENDS = 8
MOST_RUNS_PLOTTED = 60
MOST_LINES = 60
# Each of matplotlib's markers maps to the character that the legend shows for it.
_MARKERS = {"x": "\u2715", "o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "*": "★"}


@dataclass
class Trend:
    """The runs of one workload and profile on one kind of hardware, oldest first."""

    conditions: Conditions
    runs: list[tuple[Entry, list[Point]]] = field(default_factory=list)

    @property
    def points(self) -> list[Point]:
        return [point for _, points in self.runs for point in points]

    @property
    def markers(self) -> dict[str, str]:
        return dict(zip(dict.fromkeys(p.devices for p in self.points), cycle(_MARKERS)))


def render(history: History) -> str:
    trends: dict[str, Trend] = {}
    for entry in reversed(history.runs):
        for series in entry.series:
            trend = trends.setdefault(series.conditions.key, Trend(series.conditions))
            if len(trend.runs) < MOST_RUNS_PLOTTED:
                trend.runs.insert(0, (entry, series.points[:MOST_LINES]))
    shown = list(trends.values())[:MOST_TRENDS]
    colours = plots.colours(point.environment for trend in shown for point in trend.points)
    return page.render_template(
        "history.html",
        runs=history.runs[::-1],
        runs_folder=RUNS_FOLDER,
        trends=[(trend, _plots(trend, colours)) for trend in shown],
        trends_left_out=len(trends) - len(shown),
        colours=colours,
        glyphs=_MARKERS,
    )


def _plots(trend: Trend, colours: Mapping[str, str]) -> list[plots.Plot]:
    mark = " (simulated)" if trend.conditions.simulated else ""
    times = plots.to_svg(lambda axes: _draw(axes, trend, colours, "epoch_seconds"))
    metrics = plots.to_svg(lambda axes: _draw(axes, trend, colours, "metric_value"))
    caption = "A flat line means that training has not changed."
    return [
        plots.Plot(f"Epoch time{mark}", "The median of each run.", times),
        plots.Plot(f"Test {trend.conditions.metric}", caption, metrics),
    ]


def _draw(axes: Axes, trend: Trend, colours: Mapping[str, str], figure: str) -> None:
    """`figure` names a field of `Point`."""
    markers = trend.markers
    lines: dict[tuple[str, str], dict[int, float]] = {}
    for position, (_, points) in enumerate(trend.runs):
        for point in points:
            if (y := getattr(point, figure)) is not None:
                lines.setdefault((point.environment, point.devices), {})[position] = y
    for (environment, devices), line in lines.items():
        colour, marker = colours[environment], markers[devices]
        axes.plot(list(line), list(line.values()), color=colour, marker=marker, linewidth=1)
    plots.label_positions(
        axes, [entry.started.strftime("%d %b\n%H:%M") for entry, _ in trend.runs], 5
    )
    if figure == "epoch_seconds":
        axes.set(ylabel="seconds", ylim=(0, axes.get_ylim()[1] * 1.08))
