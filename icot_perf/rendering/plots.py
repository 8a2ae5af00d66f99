"""What each figure draws. Shape, fill and dash tell rows apart as well as colour does, so greyscale loses nothing."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from matplotlib import font_manager, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.textpath import TextPath, text_to_path
from matplotlib.transforms import Affine2D

from icot_perf.analysis.results import Interval, Result
from icot_perf.analysis.validity import Attempt
from icot_perf.records.conditions import CardState, Snapshot
from icot_perf.rendering.evidence import Evidence
from icot_perf.rendering.latex_text import code_point
from icot_perf.text import printable

MOST_POINTS = 500  # per row; more would only make the files larger
_WIDTH_IN, _PLOT_HEIGHT_IN, _LINE_IN = 3.3, 2.1, 0.145  # a column of a two-column paper is about 3.3 inches
_COLOURS = (
    "#000000",
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#946200",
)  # after Okabe and Ito, dark enough to print
_SHAPES = "os^DvP<X>"
_DASHES = ("-", "--", ":", "-.")
_DROPPED: dict[str, Any] = {"facecolor": "0.75", "linewidth": 0}
_REPLACED: dict[str, Any] = {"facecolor": "0.95", "edgecolor": "0.6", "hatch": "////", "linewidth": 0}

Item = TypeVar("Item")


class Series(NamedTuple):
    """A row keeps its `look`, an index, in all the figures of a report."""

    evidence: Evidence
    look: int


class _Gauge(NamedTuple):
    label: str
    read: Callable[[Snapshot], float | None]


def _power_w(snapshot: Snapshot) -> float | None:
    card = snapshot.card or CardState()
    milliwatts = card.power_mw if card.instant_power_mw is None else card.instant_power_mw
    return None if milliwatts is None else milliwatts / 1000


_CARD_GAUGES = (
    _Gauge("SM clock\n(MHz)", lambda snapshot: snapshot.card.sm_clock_mhz if snapshot.card else None),
    _Gauge("Memory clock\n(MHz)", lambda snapshot: snapshot.card.memory_clock_mhz if snapshot.card else None),
    _Gauge("Power\n(W)", _power_w),
)
_HOST_GAUGES = (
    _Gauge("CPU clock\n(MHz)", lambda snapshot: snapshot.host.cpu_frequency_mhz),
    _Gauge("Load\n(1 min)", lambda snapshot: snapshot.host.load_1min),
)


def accuracy_against_speed(title: str, series: Sequence[Series]) -> Figure:
    figure, (axes,) = _figure(title, _keys(series, dashed=False))
    for (row, _), look in series:
        assert row.accuracy is not None and row.speed_normalized is not None
        axes.errorbar(
            row.speed_normalized,
            row.accuracy,
            xerr=_arms(row.speed_normalized, row.speed_interval),
            yerr=_arms(row.accuracy, row.accuracy_interval),
            elinewidth=0.8,
            capsize=1.5,
            **_look(look, dashed=False),
        )
    for points in _curves([one.evidence.result for one in series]):
        axes.plot(*zip(*points, strict=True), color="0.45", linewidth=0.9, zorder=1)
    axes.axvline(1, color="0.6", linewidth=0.6, zorder=0)
    axes.set(xlabel="Speed, relative to the baseline", ylabel="Accuracy", ylim=(-0.05, 1.05))
    axes.set_xlim(0, 1.08 * axes.get_xlim()[1])
    return figure


def _curves(rows: Sequence[Result]) -> list[list[tuple[float | None, float | None]]]:
    """The points of each sweep, in the order of its values."""
    sweeps = defaultdict(list)
    for row in rows:
        if row.series is not None:
            sweeps[row.run, row.series].append((row.speed_normalized, row.accuracy))
    return [points for points in sweeps.values() if len(points) > 1]


def latency_distributions(title: str, series: Sequence[Series]) -> Figure:
    """Each row's empirical distribution, with its fastest and slowest call always among the points."""
    figure, (axes,) = _figure(title, _keys(series, dashed=True))
    for (_, measurement), look in series:
        ordered = sorted(sample.latency_ns / 1e6 for sample in measurement.valid_samples)
        points = [(ordered[0], 0.0), *_thinned([(ms, rank / len(ordered)) for rank, ms in enumerate(ordered, 1)])]
        marked = [round((len(points) - 1) * (share + 0.06 * (look % 5))) for share in (0.15, 0.6)]
        axes.plot(*zip(*points, strict=True), drawstyle="steps-post", markevery=marked, **_look(look, dashed=True))
    axes.set(xlabel="Latency (ms)", ylabel="Share of examples", ylim=(-0.03, 1.03))
    low, high = axes.dataLim.intervalx
    if low > 0 and high > 10 * low:
        axes.set_xscale("log")
        _plain_log_ticks(axes.xaxis, decades_only=high > 1000 * low)
    return figure


def latency_against_tokens(title: str, series: Sequence[Series]) -> Figure:
    """A cloud hides the shape of its points, so the row's marker stands at its mean."""
    figure, (axes,) = _figure(title, _keys(series, dashed=False))
    for (row, measurement), look in series:
        assert row.tokens_per_example is not None and row.examples_per_s is not None
        points = [(len(sample.token_ids), sample.latency_ns / 1e6) for sample in _thinned(measurement.valid_samples)]
        style = _look(look, dashed=False)
        tokens, latencies_ms = zip(*points, strict=True)
        axes.scatter(tokens, latencies_ms, s=3, color=_tint(style["color"]), linewidths=0)
        axes.plot(row.tokens_per_example, 1000 / row.examples_per_s, **style)
    axes.set(xlabel="Tokens generated", ylabel="Latency (ms)")
    axes.set(xlim=(0, 1.06 * axes.dataLim.x1 + 0.5), ylim=(0, 1.08 * axes.dataLim.y1 or 1))
    axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure


def gauges(attempts: Sequence[Attempt]) -> list[_Gauge]:
    """What the card recorded or, where it recorded nothing, what the host did."""

    def recorded(offered: Sequence[_Gauge]) -> list[_Gauge]:
        snapshots = [reading.after for attempt in attempts for reading in attempt.readings]
        return [gauge for gauge in offered if any(gauge.read(snapshot) is not None for snapshot in snapshots)]

    return recorded(_CARD_GAUGES) or recorded(_HOST_GAUGES)


def conditions_over_run(title: str, attempts: Sequence[Attempt]) -> Figure:
    """One step along the axis for each attempt at a round. By the clock, a resumed run would be mostly a gap."""
    kinds = [(_DROPPED if one.last else _REPLACED) if one.faults else None for one in attempts]
    meanings = ((_DROPPED, "Dropped from Speed"), (_REPLACED, "Dropped, and measured again"))
    shown = gauges(attempts)
    figure, panels = _figure(title, [(Patch(**kind), text) for kind, text in meanings if kind in kinds], len(shown))
    readings = [
        (step + place / len(attempt.readings), reading.after)
        for step, attempt in enumerate(attempts)
        for place, reading in enumerate(attempt.readings, 1)
    ]
    for axes, gauge in zip(panels, shown, strict=True):
        values = [float("nan") if (value := gauge.read(snapshot)) is None else value for _, snapshot in readings]
        steps = [0, *(step for step, _ in readings)]
        axes.plot(steps, [values[0], *values], color="black", linewidth=0.9, drawstyle="steps-pre")
        for kind, stretch in groupby(range(len(kinds)), kinds.__getitem__):
            if kind and (places := list(stretch)):
                axes.axvspan(places[0], places[-1] + 1, zorder=0, **kind)
        axes.set(ylabel=gauge.label, xlim=(0, len(attempts)), ylim=(0, 1.15 * axes.dataLim.y1 or 1))
    panels[-1].set_xlabel("Rounds, in the order measured")
    panels[-1].xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    figure.align_ylabels()
    return figure


def _figure(title: str, keys: Sequence[tuple[Artist, str]], panels: int = 1) -> tuple[Figure, list[Axes]]:
    """The plot keeps its size; the figure grows to hold the title above it and the legend below."""
    title = _drawable(title, _WIDTH_IN - 0.2)
    labels = [_drawable(label, _WIDTH_IN - 0.45) for _, label in keys]
    lines = sum(text.count("\n") + 1.15 for text in [title, *labels])
    figure = Figure((_WIDTH_IN, _PLOT_HEIGHT_IN + 0.4 * (panels - 1) + _LINE_IN * lines), layout="constrained")
    figure.suptitle(title)
    axes = list(figure.subplots(panels, sharex=True, squeeze=False)[:, 0])
    if keys:
        legend = figure.legend([handle for handle, _ in keys], ["-"] * len(keys), loc="outside lower left")
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)  # given to legend(), a label that starts with _ would be left out
    return figure, axes


def _keys(series: Sequence[Series], dashed: bool) -> list[tuple[Artist, str]]:
    """A figure travels without its table, so the legend names the kinds of each row's notes."""
    caveats = [_caveats(one.evidence.result) for one in series]
    common = [word for word in caveats[0] if len(series) > 1 and all(word in words for words in caveats)]
    keys: list[tuple[Artist, str]] = []
    for ((row, _), look), words in zip(series, caveats, strict=True):
        own = ", ".join(word for word in words if word not in common)
        keys.append((Line2D([], [], **_look(look, dashed)), f"{row.label} ({own})" if own else row.label))
    return [*keys, (Patch(visible=False), f"All rows: {', '.join(common)}")] if common else keys


def _caveats(row: Result) -> list[str]:
    wording = {"several-runs": f"run {row.run}", "generated": "generated examples"}
    return list(dict.fromkeys(wording.get(note.kind, note.kind) for note in row.notes))


def _tint(colour: str) -> tuple[float, ...]:
    return tuple(0.55 + 0.45 * channel for channel in to_rgb(colour))


def _look(index: int, dashed: bool) -> dict[str, Any]:
    colour = _COLOURS[index % len(_COLOURS)]
    look = {"color": colour, "linewidth": 1.0, "linestyle": _DASHES[index % len(_DASHES)] if dashed else "none"}
    if index < len(_SHAPES):
        return look | {"marker": _SHAPES[index], "markersize": 5, "markerfacecolor": "none" if index % 2 else colour}
    numeral = TextPath((0, 0), str(index + 1))
    centred = numeral.transformed(Affine2D().translate(*-numeral.get_extents().get_points().mean(axis=0)))
    return look | {"marker": centred, "markersize": 8, "markeredgewidth": 0}


def _arms(value: float, bounds: Interval | None) -> list[list[float]] | None:
    return None if bounds is None else [[max(0, value - bounds[0])], [max(0, bounds[1] - value)]]


def _thinned(items: Sequence[Item]) -> Sequence[Item]:
    """Evenly spaced, from the first to the last."""
    if len(items) <= MOST_POINTS:
        return items
    return [items[place * (len(items) - 1) // (MOST_POINTS - 1)] for place in range(MOST_POINTS)]


def _plain_log_ticks(axis: Axis, decades_only: bool) -> None:
    """The usual labels of a log axis are mathtext, which is off so that a $ in a label stays a $."""
    axis.set_major_locator(ticker.LogLocator(subs=(1,) if decades_only else (1, 2, 5)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _drawable(text: str, room_in: float) -> str:
    """Wrapped by its width in the font, with a code point for each character that the font lacks."""
    spelled = "".join(char if ord(char) in _glyphs() else code_point(char) for char in printable(text))
    font = font_manager.FontProperties()
    for length in range(64, 0, -4):
        lines = textwrap.wrap(spelled, length, break_on_hyphens=False)
        if all(text_to_path.get_text_width_height_descent(line, font, False)[0] <= 72 * room_in for line in lines):
            break
    return "\n".join(lines)


@cache
def _glyphs() -> frozenset[int]:
    return frozenset(font_manager.get_font(font_manager.findfont("DejaVu Sans")).get_charmap())
