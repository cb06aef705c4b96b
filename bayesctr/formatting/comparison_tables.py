"""Convert a comparison of predictors into tables and notes for the terminal and the HTML report.

A predictor is a model, or a column of predicted probabilities. The first predictor of a comparison
is the reference. A difference is another predictor's metric minus the reference's, and
`difference_index` 0 selects the differences of the second predictor.

A slice is the subset of the rows that have one value of the `--by` field. The *pooled* slice has
the rows with the less frequent values, which have no slice of their own.
"""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from bayesctr.formatting.terminal import (
    LINE_WIDTH,
    Column,
    format_count,
    format_table,
    to_printable,
)
from bayesctr_model.metrics import Metrics
from bayesctr_trainer.evaluation.bootstrap import CONFIDENCE_LEVEL, METRIC_NAMES
from bayesctr_trainer.evaluation.comparison import MIN_SAMPLE_SIZE, Comparison, ComparisonResult
from bayesctr_trainer.evaluation.predictors import PROBABILITY_EPSILON

_HEADING_BY_METRIC = dict(
    zip(METRIC_NAMES, ["Log-loss", "AUC", "RMSE", "Calibration"], strict=True)
)
_DIFFERENCE_HEADINGS = ["Difference", f"{CONFIDENCE_LEVEL:.0%} interval", "Result"]
_IMPROVEMENT_SIGN_BY_METRIC = {"logloss": -1, "auc": 1, "rmse": -1}
"""Sign of a difference that is an improvement. Calibration has none, because it is best at 1."""
_SMALL_SAMPLE_LABEL = "too little data"
"""Text in the Result column for a difference whose confidence interval is absent or unreliable."""
_MIN_DECIMALS = 4
_MAX_DECIMALS = 9


class ComparisonTable(NamedTuple):
    """A table of formatted cells.

    Attributes:
        title: Caption of the table.
        headings: Heading of each column.
        rows: Cells of each row.
        label_column_count: Number of leading columns that hold left-aligned labels. The remaining
            columns are right-aligned.
    """

    title: str
    headings: list[str]
    rows: list[list[str]]
    label_column_count: int = 1


def format_comparison(comparison: Comparison) -> list[str]:
    """Return the tables and notes that `evaluate` prints after the reference model's metrics.

    Args:
        comparison: Result of the evaluation.

    Returns:
        One paragraph for each table and note. There are no tables for one model without slices.
    """
    tables = build_overall_tables(comparison) if len(comparison.predictors) > 1 else []
    tables += build_slice_tables(comparison)
    unique_notes = dict.fromkeys(build_overall_notes(comparison) + build_slice_notes(comparison))
    return [
        *(_format_text_table(table) for table in tables),
        *(textwrap.fill(note, LINE_WIDTH) for note in unique_notes),
    ]


def format_slice_value(value: str | None, is_pooled: bool = False) -> str:
    """Return the display name of a slice.

    Args:
        value: The field's value, or None for the rows in which it is missing.
        is_pooled: Whether the slice pools all values that have no slice of their own.
    """
    if is_pooled:
        return "(all others)"
    return "(missing)" if value is None else to_printable(value)


def build_overall_tables(comparison: Comparison) -> list[ComparisonTable]:
    """Build a table of each predictor's metrics on all rows, and a table of their differences.

    Args:
        comparison: Result of the evaluation. With one predictor there is no second table.
    """
    predictor_names = _list_predictor_names(comparison)
    reference_name, *compared_names = predictor_names
    metric_rows = [
        [name, *_format_metric_cells(metrics)]
        for name, metrics in zip(predictor_names, comparison.overall.metrics, strict=True)
    ]
    headings = ["Predictions", *_HEADING_BY_METRIC.values()]
    tables = [ComparisonTable("Metrics", headings, metric_rows)]

    difference_rows = [
        [
            name if metric_name == METRIC_NAMES[0] else "",  # Only in the predictor's first row.
            _HEADING_BY_METRIC[metric_name],
            *_format_difference_cells(comparison.overall, difference_index, metric_name),
        ]
        for difference_index, name in enumerate(compared_names)
        for metric_name in METRIC_NAMES
    ]
    if difference_rows:
        tables.append(
            ComparisonTable(
                title=f"Each predictor's metrics minus those of {reference_name}",
                headings=["Predictions", "Metric", *_DIFFERENCE_HEADINGS],
                rows=difference_rows,
                label_column_count=2,
            )
        )
    return tables


def build_slice_tables(comparison: Comparison) -> list[ComparisonTable]:
    """Build a table of metrics by slice for each predictor, then tables of log-loss differences.

    Args:
        comparison: Result of the evaluation. If its `slice_field` is None, there are no tables.
    """
    if comparison.slice_field is None:
        return []
    field_name = to_printable(comparison.slice_field)
    predictor_names = _list_predictor_names(comparison)
    named_results = [
        (format_slice_value(slice_result.value, slice_result.is_pooled), slice_result.result)
        for slice_result in comparison.slices
    ]

    tables = []
    for predictor_index, name in enumerate(predictor_names):
        rows = [
            _format_slice_row(slice_name, result.metrics[predictor_index])
            for slice_name, result in named_results
        ]
        # The Constant column is the log-loss of predicting the slice's click rate for every row.
        headings = [field_name, "Rows", "Clicks", "Constant", *_HEADING_BY_METRIC.values()]
        tables.append(ComparisonTable(f"{name}, by {field_name}", headings, rows))

    reference_name, *compared_names = predictor_names
    for difference_index, name in enumerate(compared_names):
        rows = [
            [slice_name, *_format_difference_cells(result, difference_index, "logloss")]
            for slice_name, result in named_results
        ]
        title = f"Log-loss of {name} minus that of {reference_name}, by {field_name}"
        tables.append(ComparisonTable(title, [field_name, *_DIFFERENCE_HEADINGS], rows))
    return tables


def build_overall_notes(comparison: Comparison) -> list[str]:
    """Build the notes for the overall tables, about clipped predictions and a small sample.

    Args:
        comparison: Result of the evaluation.
    """
    clipping_notes = [
        f"{name} is exactly 0 or 1 in {format_count(row_count, 'row')}. Those predictions are "
        f"clipped by {PROBABILITY_EPSILON:g}, so an incorrect one has a log-loss of "
        f"{-math.log(PROBABILITY_EPSILON):.1f}."
        for name, row_count in zip(
            _list_predictor_names(comparison), comparison.clipped_row_counts, strict=True
        )
        if row_count
    ]
    return clipping_notes + _build_small_sample_notes([comparison.overall])


def build_slice_notes(comparison: Comparison) -> list[str]:
    """Build the note for the slice tables, if a difference in a slice has too small a sample.

    Args:
        comparison: Result of the evaluation.
    """
    return _build_small_sample_notes([slice_result.result for slice_result in comparison.slices])


def _build_small_sample_notes(results: Sequence[ComparisonResult]) -> list[str]:
    """Return the explanation of `_SMALL_SAMPLE_LABEL` if a table shows it for one of `results`."""
    if not any(result.has_small_sample and result.differences for result in results):
        return []
    return [
        f'"{_SMALL_SAMPLE_LABEL}" means fewer than {MIN_SAMPLE_SIZE} rows with clicks, or with '
        "non-clicks. A bootstrap interval from so few rows is too narrow to be reliable."
    ]


def _list_predictor_names(comparison: Comparison) -> list[str]:
    return [to_printable(predictor.name) for predictor in comparison.predictors]


def _format_text_table(table: ComparisonTable) -> str:
    columns = [
        Column(heading, "left" if index < table.label_column_count else "right")
        for index, heading in enumerate(table.headings)
    ]
    return f"{table.title}:\n" + textwrap.indent(format_table(columns, table.rows), "  ")


def _format_slice_row(slice_name: str, metrics: Metrics) -> list[str]:
    return [
        slice_name,
        f"{metrics.row_count:,}",
        f"{metrics.click_count:,}",
        _format_metric_value(metrics.baseline_logloss),
        *_format_metric_cells(metrics),
    ]


def _format_metric_cells(metrics: Metrics) -> list[str]:
    value_by_name = metrics.to_dict()
    return [_format_metric_value(value_by_name[name]) for name in METRIC_NAMES]


def _format_metric_value(value: float | None) -> str:
    """Format a metric with at least four significant digits, or as "-" if it is undefined.

    A very small value has fewer digits, because there are at most `_MAX_DECIMALS` decimals.

    >>> _format_metric_value(0.41237), _format_metric_value(0.0075312), _format_metric_value(None)
    ('0.4124', '0.007531', '-')
    """
    if value is None:
        return "-"
    return f"{value:.{_count_decimals(value, significant_digits=4)}f}"


def _count_decimals(value: float, significant_digits: int) -> int:
    """Return the number of decimals that shows `significant_digits` digits of `value`.

    The result is clamped to the range from `_MIN_DECIMALS` to `_MAX_DECIMALS`.
    """
    exponent = math.floor(math.log10(abs(value) or 1))
    return min(max(_MIN_DECIMALS, significant_digits - 1 - exponent), _MAX_DECIMALS)


def _format_difference_cells(
    result: ComparisonResult, difference_index: int, metric_name: str
) -> list[str]:
    """Return the cells under `_DIFFERENCE_HEADINGS` for one compared predictor and one metric."""
    difference, low, high = result.differences[difference_index][metric_name]
    if difference is None:
        return ["-", "-", ""]
    if low is None or high is None:
        decimal_count = _count_decimals(difference, significant_digits=2)
        return [f"{difference:+.{decimal_count}f}", "-", _SMALL_SAMPLE_LABEL]
    # Use enough decimals to show two significant digits of the interval's width.
    number_format = f"+.{_count_decimals(high - low, significant_digits=2)}f"
    return [
        f"{difference:{number_format}}",
        f"{low:{number_format}} to {high:{number_format}}",
        _SMALL_SAMPLE_LABEL
        if result.has_small_sample
        else _interpret_interval(metric_name, low, high),
    ]


def _interpret_interval(metric_name: str, low: float, high: float) -> str:
    """Return the Result cell for a difference in `metric_name` with the interval [low, high]."""
    if low > 0:
        sign = 1
    elif high < 0:
        sign = -1
    else:
        return "no clear difference"
    if metric_name not in _IMPROVEMENT_SIGN_BY_METRIC:  # The metric is calibration.
        return "predicts more" if sign > 0 else "predicts less"
    return "better" if sign == _IMPROVEMENT_SIGN_BY_METRIC[metric_name] else "worse"
