"""Lays out a metric's curves for an SVG chart, in percent of the plot's width and height."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from nemo_vlm.reporting.run_report.history import Series

MAX_POINTS = 300  # a longer curve is averaged over runs of steps, which bounds the page's size
_MAX_DOTS = 40  # a curve of more points is only a line
_LOG_SCALE_RATIO = 100  # a loss or a norm that spans this factor gets a logarithmic axis


@dataclass(frozen=True)
class Axis:
    """Maps values to positions, and has round values for its ticks."""

    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    def position(self, value: float) -> float:
        """Returns how far along the axis `value` lies, in percent."""
        value = math.log10(value) if self.is_log else value
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def labels(self) -> list[tuple[float, str]]:
        """Each tick's position and text, with just enough digits to tell the ticks apart."""
        for digits in range(3, 17):
            texts = [format_number(tick, digits) for tick in self.ticks]
            if len(set(texts)) == len(texts):
                break
        return [(self.position(tick), text) for tick, text in zip(self.ticks, texts, strict=True)]


@dataclass(frozen=True)
class Dot:
    """A marked point of a curve."""

    x: float
    y: float
    label: str
    is_best: bool


@dataclass(frozen=True)
class Curve:
    """One run's curve. `line` and `band` are SVG paths."""

    run: int  # the run's index
    line: str
    band: str  # covers the lowest and highest values where the line is an average
    dots: list[Dot]


@dataclass(frozen=True)
class Chart:
    """One metric's curves and their axes."""

    name: str
    x: Axis
    y: Axis
    curves: list[Curve]
    not_finite: int  # how many values were NaN or infinite, and so are not drawn


def format_number(value: float, digits: int = 4) -> str:
    """Returns a number with `digits` significant digits, or all of its digits before the point."""
    if not math.isfinite(value):
        return "not finite"
    if 10**digits <= abs(value) < 1e9:
        return f"{value:,.0f}"
    if 0 < abs(value) < 1e-3:
        return np.format_float_scientific(value, digits - 1, trim="-", exp_digits=1).replace(
            ".e", "e"
        )
    return f"{value + 0.0:.{digits}g}"  # the sum turns -0 into 0


def make_chart(
    name: str, series: Sequence[Series], best_steps: Sequence[int | None], last_step: int
) -> Chart:
    """Lays out one metric of several runs.

    Args:
        name: The metric's name.
        series: Each run's values, which are empty if it lacks the metric.
        best_steps: The step to highlight in each run's curve, or None.
        last_step: Where the horizontal axis ends.
    """
    finite = [value for values in series for value in values.values() if math.isfinite(value)]
    x = _step_axis(last_step)
    y = _value_axis(min(finite, default=0), max(finite, default=1), name.endswith(("loss", "norm")))
    curves = [
        _curve(run, values, best, x, y)
        for run, (values, best) in enumerate(zip(series, best_steps, strict=True))
        if values
    ]
    return Chart(name, x, y, curves, sum(map(len, series)) - len(finite))


def _tick_spacing(span: float) -> float:
    """Returns 1, 2 or 5 times a power of ten, such that `span` has at most five intervals."""
    unit = 10.0 ** math.floor(math.log10(span / 5))
    return next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 5.000001)


def _step_axis(last_step: int) -> Axis:
    end = max(last_step, 1)
    return Axis(0, end, list(range(0, end + 1, max(round(_tick_spacing(end)), 1))))


def _value_axis(low: float, high: float, may_be_log: bool) -> Axis:
    """Returns an axis that begins and ends at ticks, and covers `low` to `high`."""
    if may_be_log and low > 0 and high / low >= _LOG_SCALE_RATIO:
        first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
        powers = range(first, last + 1, math.ceil((last - first) / 5))
        return Axis(first, last, [10.0**power for power in powers], is_log=True)
    if math.isclose(low, high, rel_tol=1e-6):
        low, high = (min(low, 0), max(high, 0)) if high else (0, 1)
    spacing = _tick_spacing(high - low)
    multiples = range(math.floor(low / spacing + 1e-9), math.ceil(high / spacing - 1e-9) + 1)
    ticks = [spacing * multiple for multiple in multiples]
    return Axis(ticks[0], ticks[-1], ticks)


def _curve(run: int, values: Series, best: int | None, x: Axis, y: Axis) -> Curve:
    """Returns a run's curve, with a gap wherever it has no finite value."""

    def position(step: float, value: float) -> tuple[float, float]:
        return x.position(step), round(100 - y.position(value), 2)

    def path(points: Sequence[tuple[float, float]]) -> str:
        return "M" + " ".join("{},{}".format(*position(*point)) for point in points)

    rows = np.array(list(values.items()), dtype=float)  # [steps, 2]: the step and the value
    groups = np.array_split(rows, min(len(rows), MAX_POINTS))
    line = band = ""
    finite_groups = [group[np.isfinite(group[:, 1])] for group in groups]
    for is_drawn, stretch in groupby(finite_groups, key=lambda group: len(group) > 0):
        if not is_drawn:
            continue
        summary = [(g[:, 0].mean(), g[:, 1].mean(), g[:, 1].min(), g[:, 1].max()) for g in stretch]
        line += path([(step, mean) for step, mean, _, _ in summary]) + "h0"  # a lone point shows
        if len(rows) > MAX_POINTS:
            lows = [(step, low) for step, _, low, _ in summary]
            band += path(lows + [(step, high) for step, _, _, high in reversed(summary)]) + "Z"
    dots = [
        Dot(*position(step, value), f"step {step:,}: {format_number(value)}", step == best)
        for step, value in values.items()
        if math.isfinite(value) and (len(values) <= _MAX_DOTS or step == best)
    ]
    return Curve(run, line, band, dots)
