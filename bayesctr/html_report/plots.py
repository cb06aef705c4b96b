"""Render the report's plots as SVG elements.

A predictor is a model, or a column of predicted probabilities. It has the same color and marker in
every plot. The first predictor is the reference model. The baseline predicts the dataset's overall
click rate for every row.
"""

from collections.abc import Mapping, Sequence
from datetime import UTC

import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from bayesctr.html_report.style import (
    DEFAULT_WIDTH_INCHES,
    GRAY,
    Canvas,
    get_color,
    get_line_style,
    set_percent_ticks,
)
from bayesctr_common.array_types import Float64Array
from bayesctr_trainer.evaluation.comparison import ComparisonResult
from bayesctr_trainer.evaluation.curves import CalibrationCurve, Ranking
from bayesctr_trainer.evaluation.loss_breakdown import LossBreakdown, LossTimeline

_BASELINE_BAR_COLOR = "#d5d9de"
_STRIPE_COLOR = "#f3f4f6"
_WARMUP_COLOR = "#e3e6ea"
_MAX_LABEL_LENGTH = 20
"""Maximum number of characters of a field value in an axis label."""
_CALIBRATION_ASPECT_RATIO = 0.76
"""Height of a calibration plot divided by its width."""
_MIN_LOG_SCALE_RATIO = 15
_MAX_LOG_SCALE_RATIO = 1e5
"""Calibration axes are logarithmic if `max_rate / min_rate`, the ratio of the highest to the lowest
plotted click rate, is between `_MIN_LOG_SCALE_RATIO` and `_MAX_LOG_SCALE_RATIO`."""
_MIN_RATE_DIVISOR = 1e-300
"""Lower bound of the divisor in `max_rate / min_rate`, which prevents a division by zero."""
_MIN_EXPECTED_LIFT_CLICK_COUNT = 10
_MIN_FIRST_LIFT_FRACTION = 0.01
_MAX_FIRST_LIFT_FRACTION = 0.2
"""A lift curve starts at a fraction of the impressions between `_MIN_FIRST_LIFT_FRACTION` and
`_MAX_FIRST_LIFT_FRACTION`."""
_LIFT_POINT_COUNT = 199
_DIFFERENCE_PLOT_WIDTH_INCHES = 7
_CATEGORY_ROW_HEIGHT_INCHES = 0.3
"""Height of a category row: the horizontal band of a plot that shows one value of a field."""
_CATEGORY_MARGIN_HEIGHT_INCHES = 0.8
"""Height of a plot of category rows, excluding those rows."""
_SERIES_HEIGHT_FRACTION = 0.7
"""Fraction of a category row's height over which the predictors' markers are distributed."""
_TIME_GAP_RATIO = 3
"""A line over time is interrupted between consecutive periods if the difference of their start
times exceeds `_TIME_GAP_RATIO` times the median difference."""


def plot_calibration(
    canvas: Canvas,
    curves: Mapping[int, CalibrationCurve],
    width_inches: float = DEFAULT_WIDTH_INCHES,
) -> Markup:
    """Plot the actual against the predicted click rate, with a confidence interval for each bin.

    Args:
        canvas: Canvas of the report.
        curves: Calibration curve by predictor index.
        width_inches: Width of the figure.
    """
    axes = canvas.create_axes(
        "Predicted click rate",
        "Actual click rate",
        height_inches=_CALIBRATION_ASPECT_RATIO * width_inches,
        width_inches=width_inches,
    )
    for predictor_index, curve in curves.items():
        color = get_color(predictor_index)
        axes.vlines(curve.predicted, curve.low, curve.high, color=color, alpha=0.45, linewidth=1)
        axes.plot(curve.predicted, curve.actual, clip_on=False, **get_line_style(predictor_index))

    min_rate = min(min(curve.predicted.min(), curve.actual.min()) for curve in curves.values())
    max_rate = max(max(curve.predicted.max(), curve.high.max()) for curve in curves.values())
    limits: tuple[float, float]  # Lower and upper limit of both axes.
    if _MIN_LOG_SCALE_RATIO < max_rate / max(min_rate, _MIN_RATE_DIVISOR) < _MAX_LOG_SCALE_RATIO:
        axes.set(xscale="log", yscale="log")
        limits = (0.7 * min_rate, min(1.2 * max_rate, 1))
    else:
        limits = (0.0, min(1.05 * max_rate, 1))
    axes.plot(limits, limits, "--", color=GRAY, zorder=1)  # Perfect calibration.
    axes.set(xlim=limits, ylim=limits)
    return _render_with_percent_axes(canvas, axes)


def plot_roc(canvas: Canvas, rankings: Sequence[Ranking]) -> Markup:
    """Plot the ROC curve of each predictor.

    Args:
        canvas: Canvas of the report.
        rankings: The rows ranked by each predictor. They must have both clicks and non-clicks.
    """
    axes = canvas.create_axes("Fraction of non-clicks", "Fraction of clicks")
    axes.plot([0, 1], [0, 1], "--", color=GRAY)  # A random ranking.
    for predictor_index, ranking in enumerate(rankings):
        axes.plot(
            *ranking.compute_roc_curve(),
            # (Index of the first marked point, step). The first index differs by predictor, so that
            # the markers of similar curves do not overlap.
            markevery=(40 + 17 * predictor_index, 80),
            clip_on=False,
            **get_line_style(predictor_index),
        )
    axes.set(xlim=(0, 1), ylim=(0, 1))
    return _render_with_percent_axes(canvas, axes)


def plot_lift(canvas: Canvas, rankings: Sequence[Ranking]) -> Markup:
    """Plot the lift in click rate against the fraction of top-ranked impressions.

    The lift is the click rate of those impressions divided by the overall click rate. The curves
    start at the fraction in which a random ranking would have `_MIN_EXPECTED_LIFT_CLICK_COUNT`
    clicks, because the lift of a smaller fraction is mostly noise. That fraction is clipped to the
    range from `_MIN_FIRST_LIFT_FRACTION` to `_MAX_FIRST_LIFT_FRACTION`.

    Args:
        canvas: Canvas of the report.
        rankings: The rows ranked by each predictor. They must have both clicks and non-clicks.
    """
    axes = canvas.create_axes("Top fraction of impressions", "Click rate ÷ overall click rate")
    click_count = rankings[0].click_counts.sum()
    first_fraction = np.clip(
        _MIN_EXPECTED_LIFT_CLICK_COUNT / click_count,
        _MIN_FIRST_LIFT_FRACTION,
        _MAX_FIRST_LIFT_FRACTION,
    )
    fractions = np.linspace(first_fraction, 1, _LIFT_POINT_COUNT)
    axes.axhline(1, linestyle="--", color=GRAY)  # A random ranking.
    for predictor_index, ranking in enumerate(rankings):
        axes.plot(
            fractions,
            ranking.compute_lift(fractions),
            markevery=(8 * predictor_index, 40),  # (First marked index, step).
            **get_line_style(predictor_index),
        )
    axes.set(xlim=(0, 1), ylim=(0, None))
    set_percent_ticks(axes.xaxis)
    return canvas.render_svg(axes)


def plot_loss_by_value(
    canvas: Canvas, value_names: Sequence[str], losses: LossBreakdown, total_impression_count: float
) -> Markup:
    """Plot the log-loss for each value of a field: a marker per predictor, and a baseline bar.

    Args:
        canvas: Canvas of the report.
        value_names: Display name of each value in `losses`.
        losses: Impressions and losses for each value. Values without impressions are omitted.
        total_impression_count: Number of impressions in the dataset.
    """
    value_indices = np.flatnonzero(losses.impression_counts).tolist()
    labels = [
        f"{_shorten_label(value_names[index])}  "
        f"({_format_percentage(losses.impression_counts[index] / total_impression_count)})"
        for index in value_indices
    ]
    axes = _create_category_axes(canvas, "Log-loss", labels, DEFAULT_WIDTH_INCHES)
    baseline_losses = losses.baseline_losses[value_indices]
    axes.barh(range(len(labels)), baseline_losses, height=0.8, color=_BASELINE_BAR_COLOR)
    predictor_count = len(losses.predictor_losses)
    for predictor_index, predictor_losses in enumerate(losses.predictor_losses):
        axes.plot(
            predictor_losses[value_indices],
            _compute_y_positions(len(labels), predictor_index, predictor_count),
            linestyle="",
            **get_line_style(predictor_index),
        )
    return canvas.render_svg(axes)


def plot_loss_differences(
    canvas: Canvas, slice_names: Sequence[str], results: Sequence[ComparisonResult]
) -> Markup:
    """Plot each compared predictor's log-loss minus the reference model's, for each slice.

    A slice is the subset of the rows that have one value of the `--by` field.

    Args:
        canvas: Canvas of the report.
        slice_names: Display name of each slice.
        results: Comparison within each slice, with the confidence intervals to draw.
    """
    labels = [_shorten_label(name) for name in slice_names]
    axes = _create_category_axes(
        canvas, "Difference in log-loss", labels, _DIFFERENCE_PLOT_WIDTH_INCHES
    )
    axes.axvline(0, color=get_color(predictor_index=0))
    for row_index in range(0, len(labels), 2):  # Shade every second row.
        axes.axhspan(row_index - 0.5, row_index + 0.5, color=_STRIPE_COLOR, zorder=0)
    difference_count = len(results[0].differences)
    for difference_index in range(difference_count):
        predictor_index = difference_index + 1  # The reference model has no differences.
        differences, lows, highs = np.array(
            [result.differences[difference_index]["logloss"] for result in results], float
        ).T
        y_positions = _compute_y_positions(len(labels), difference_index, difference_count)
        axes.hlines(y_positions, lows, highs, color=get_color(predictor_index))
        axes.plot(differences, y_positions, linestyle="", **get_line_style(predictor_index))
    return canvas.render_svg(axes)


def plot_loss_over_time(canvas: Canvas, timeline: LossTimeline, as_reduction: bool) -> Markup:
    """Plot each predictor's log-loss in each period of time.

    Args:
        canvas: Canvas of the report.
        timeline: Losses in at least two periods.
        as_reduction: Whether to plot the relative reduction from the constant baseline's log-loss,
            instead of the log-loss itself.
    """
    y_label = "Reduction from a constant prediction" if as_reduction else "Log-loss"
    axes = canvas.create_axes("Time (UTC)", y_label)
    baseline_losses = timeline.losses.baseline_losses
    y_values = timeline.losses.predictor_losses

    # Insert a NaN at each gap in the data, so that no line is drawn across it.
    time_steps = np.diff(timeline.start_times)
    gap_indices = 1 + np.flatnonzero(time_steps > _TIME_GAP_RATIO * np.median(time_steps))
    times = timeline.start_times.astype("datetime64[us]")
    times = np.insert(times, gap_indices, times[gap_indices])

    if as_reduction:
        y_values = 1 - y_values / baseline_losses
        axes.axhline(0, linestyle="--", color=GRAY)
        set_percent_ticks(axes.yaxis)
    else:
        baseline_line = np.insert(baseline_losses, gap_indices, np.nan)
        axes.plot(times, baseline_line, "--", marker="_", color=GRAY)
    for predictor_index, predictor_values in enumerate(y_values):
        line = np.insert(predictor_values, gap_indices, np.nan)
        axes.plot(times, line, markersize=3, **get_line_style(predictor_index))
    locator = AutoDateLocator(UTC, minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    formatter = ConciseDateFormatter(locator, UTC)  # type: ignore[no-untyped-call]
    axes.xaxis.set(major_locator=locator, major_formatter=formatter)
    return canvas.render_svg(axes)


def plot_width_distribution(
    canvas: Canvas, x_label: str, fractions: Float64Array, quantiles: Mapping[int, np.ndarray]
) -> Markup:
    """Plot the cumulative distribution of each predictor's interval widths.

    Args:
        canvas: Canvas of the report.
        x_label: Label of the horizontal axis.
        fractions: Cumulative fractions of the impressions, from 0 to 1.
        quantiles: Width of the 90% credible interval at each of `fractions`, by predictor index.
            The widths may be absolute, or relative to the prediction.
    """
    axes = canvas.create_axes(x_label, "Cumulative fraction of impressions")
    for predictor_index, widths in quantiles.items():
        marker_spacing = (10 + 4 * predictor_index, 20)  # (First marked index, step).
        axes.plot(widths, fractions, markevery=marker_spacing, **get_line_style(predictor_index))
    axes.set(xlim=(0, None), ylim=(0, 1))
    return _render_with_percent_axes(canvas, axes)


def plot_loss_trace(
    canvas: Canvas,
    predictor_index: int,
    losses: Float64Array,
    warmup_sweep_count: int,
    include_warmup: bool,
) -> Markup:
    """Plot a model's training loss at each sweep (iteration of the Gibbs sampler).

    Args:
        canvas: Canvas of the report.
        predictor_index: Index of the model in the comparison.
        losses: Training loss at each sweep, including warm-up.
        warmup_sweep_count: Number of initial sweeps that the sampler discarded as warm-up.
        include_warmup: Whether to plot the warm-up sweeps, on a shaded background.
    """
    axes = canvas.create_axes("Sweep", "Training loss", height_inches=2.4)
    if include_warmup and warmup_sweep_count:
        axes.axvspan(0, warmup_sweep_count + 0.5, color=_WARMUP_COLOR, zorder=0)
    start_index = 0 if include_warmup else warmup_sweep_count
    sweep_numbers = np.arange(start_index, len(losses)) + 1
    axes.plot(sweep_numbers, losses[start_index:], color=get_color(predictor_index), linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))
    axes.margins(x=0)
    return canvas.render_svg(axes)


def _render_with_percent_axes(canvas: Canvas, axes: Axes) -> Markup:
    set_percent_ticks(axes.xaxis)
    set_percent_ticks(axes.yaxis)
    return canvas.render_svg(axes)


def _create_category_axes(
    canvas: Canvas, x_label: str, labels: Sequence[str], width_inches: float
) -> Axes:
    """Create axes with one horizontal row for each of `labels`, from top to bottom."""
    height_inches = _CATEGORY_MARGIN_HEIGHT_INCHES + _CATEGORY_ROW_HEIGHT_INCHES * len(labels)
    axes = canvas.create_axes(
        x_label, y_label="", height_inches=height_inches, width_inches=width_inches
    )
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)  # Inverted, so that the first label is at the top.
    axes.grid(False, axis="y")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=round(width_inches) - 1, steps=[1, 2, 5, 10]))
    return axes


def _compute_y_positions(row_count: int, series_index: int, series_count: int) -> Float64Array:
    """Return the y position of one series (a predictor's markers) in each category row.

    Each of the `series_count` series is shifted within the row, so that markers do not coincide.
    """
    offset = _SERIES_HEIGHT_FRACTION * ((series_index + 0.5) / series_count - 0.5)
    return np.arange(row_count, dtype=np.float64) + offset


def _shorten_label(label: str) -> str:
    """Remove the middle of a long label, because ids may differ at either end."""
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    half_length = _MAX_LABEL_LENGTH // 2
    return f"{label[: half_length - 1]}…{label[-half_length:]}"


def _format_percentage(fraction: float) -> str:
    return "<1%" if fraction < 0.01 else f"{fraction:.0%}"
