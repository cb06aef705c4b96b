"""Build the report's tables and plots, and insert them into template.html, which has the text.

Each `_build_*` function returns the template variables for one section of the report. A predictor
is a model, or a column of predicted probabilities. The first predictor is the reference model.
"""

from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from bayesctr.formatting import comparison_tables
from bayesctr.formatting.comparison_tables import format_slice_value
from bayesctr.formatting.terminal import to_printable
from bayesctr.html_report import plots
from bayesctr.html_report.style import Canvas, get_color, get_marker_symbol, open_canvas
from bayesctr_featurestore.batches.timestamps import TIME_COLUMN_NAMES
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_trainer.evaluation import bootstrap
from bayesctr_trainer.evaluation.comparison import Comparison, iter_slices
from bayesctr_trainer.evaluation.curves import Ranking
from bayesctr_trainer.evaluation.dataset_scoring import ScoredDataset
from bayesctr_trainer.evaluation.loss_breakdown import compute_loss_by_value, compute_loss_over_time
from bayesctr_trainer.evaluation.predictors import Predictor
from bayesctr_trainer.evaluation.quantile_bins import compute_weighted_quantiles
from bayesctr_trainer.evaluation.scored_rows import ScoredRows
from bayesctr_trainer.gibbs.diagnostics import MIN_TRACE_LENGTH, compute_effective_sample_size

_PERCENTILE_FRACTIONS = np.arange(1, 100) / 100
"""The 1st to the 99th percentile, as fractions."""
_MAX_LEGIBLE_CALIBRATION_CURVES = 2
"""Predictor count above which the report adds a separate calibration plot for each predictor."""
_SMALL_PLOT_WIDTH_INCHES = 3.4


def render_report(scored_dataset: ScoredDataset, comparison: Comparison, dataset: Dataset) -> str:
    """Return the report as a self-contained HTML page, without scripts or external resources.

    Args:
        scored_dataset: Predictions and labels, from `score_dataset` with `for_report=True`.
        comparison: Metrics and differences that were computed from `scored_dataset`.
        dataset: The evaluation data, for its name and read options.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"to_printable": to_printable, "format_thousands": "{:,}".format}
    environment.globals |= {"get_color": get_color, "get_marker_symbol": get_marker_symbol}
    predictors = scored_dataset.predictors
    negative_rate = dataset.options.negative_rate
    with open_canvas() as canvas:
        return environment.get_template("template.html").render(
            dataset_name=dataset.name,
            read_options=dataset.options,
            skipped_row_count=scored_dataset.skipped_row_count,
            predictors=predictors,
            reference_metrics=comparison.overall.metrics[0],
            click_rate=scored_dataset.rows.click_rate,
            resample_count=bootstrap.RESAMPLE_COUNT,
            tables=comparison_tables.build_overall_tables(comparison),
            notes=comparison_tables.build_overall_notes(comparison),
            ranking_plots=_build_ranking_plots(
                canvas,
                scored_dataset.rows,
                negative_rate,
                add_individual_plots=len(predictors) > _MAX_LEGIBLE_CALIBRATION_CURVES,
            ),
            slice_section=_build_slice_section(canvas, scored_dataset, comparison, negative_rate),
            field_plots=_build_field_plots(canvas, scored_dataset),
            time_section=_build_time_section(canvas, scored_dataset),
            time_column_names=TIME_COLUMN_NAMES,
            width_section=_build_width_section(canvas, scored_dataset),
            chain_sections=[
                _build_chain_section(canvas, predictor_index, predictor)
                for predictor_index, predictor in enumerate(predictors)
            ],
            min_trace_length=MIN_TRACE_LENGTH,
        )


def _build_ranking_plots(
    canvas: Canvas, rows: ScoredRows, negative_rate: float, add_individual_plots: bool = False
) -> dict[str, Any]:
    """Build the calibration, ROC and lift plots, each with one curve for each predictor.

    The ROC and lift plots are None unless `rows` has both clicks and non-clicks.

    Args:
        canvas: Canvas of the report.
        rows: Labels and predictions of all rows, or of one slice of the `--by` field.
        negative_rate: Fraction of the non-clicks that the dataset retains after downsampling.
        add_individual_plots: Whether to also build a separate calibration plot for each predictor.
    """
    rankings = [Ranking.from_rows(rows, predictions) for predictions in rows.predictions]
    curves = {
        predictor_index: ranking.compute_calibration_curve(negative_rate)
        for predictor_index, ranking in enumerate(rankings)
    }
    calibration_plot = plots.plot_calibration(canvas, curves)
    individual_plots = []
    if add_individual_plots:
        individual_plots = [
            plots.plot_calibration(canvas, {predictor_index: curve}, _SMALL_PLOT_WIDTH_INCHES)
            for predictor_index, curve in curves.items()
        ]
    has_both_classes = 0 < rows.clicks.sum() < len(rows.clicks)
    return {
        "calibration": calibration_plot,
        "individual_calibrations": individual_plots,
        "roc": plots.plot_roc(canvas, rankings) if has_both_classes else None,
        "lift": plots.plot_lift(canvas, rankings) if has_both_classes else None,
    }


def _build_slice_section(
    canvas: Canvas, scored_dataset: ScoredDataset, comparison: Comparison, negative_rate: float
) -> dict[str, Any] | None:
    """Build the tables and plots for each slice, or return None if `--by` is unset.

    A slice has the rows with one frequent value of the `--by` field, or with any remaining value.
    """
    slicing = scored_dataset.requested_slicing
    if slicing is None:
        return None
    slice_names = [
        format_slice_value(slice_result.value, slice_result.is_pooled)
        for slice_result in comparison.slices
    ]
    ranking_plots = [
        _build_ranking_plots(canvas, slice_rows, negative_rate)
        for _value, _is_pooled, slice_rows in iter_slices(scored_dataset.rows, slicing)
    ]
    difference_plot = None
    if len(scored_dataset.predictors) > 1:
        results = [slice_result.result for slice_result in comparison.slices]
        difference_plot = plots.plot_loss_differences(canvas, slice_names, results)
    return {
        "field_name": slicing.name,
        "tables": comparison_tables.build_slice_tables(comparison),
        "notes": comparison_tables.build_slice_notes(comparison),
        "difference_plot": difference_plot,
        "named_ranking_plots": list(zip(slice_names, ranking_plots, strict=True)),
    }


def _build_field_plots(canvas: Canvas, scored_dataset: ScoredDataset) -> dict[str, Markup]:
    """Plot the log-loss by value for each field in `scored_dataset.field_slicings`.

    A slicing groups the rows by the frequent values of one field, and pools the remaining values.

    Returns:
        The plots by field name.
    """
    slicings = scored_dataset.field_slicings
    total_impression_count = scored_dataset.rows.weights.sum(dtype=float)
    breakdowns = compute_loss_by_value(scored_dataset.rows, slicings)
    plot_by_field = {}
    for slicing, losses in zip(slicings, breakdowns, strict=True):
        value_names = [format_slice_value(value) for value in slicing.values]
        value_names.append(format_slice_value(None, is_pooled=True))
        plot_by_field[slicing.name] = plots.plot_loss_by_value(
            canvas, value_names, losses, total_impression_count
        )
    return plot_by_field


def _build_time_section(canvas: Canvas, scored_dataset: ScoredDataset) -> dict[str, Any] | None:
    """Build the plots of log-loss over time, or None if the data has no timestamps.

    Both plots are None if all rows are in one period.
    """
    if scored_dataset.timestamps is None:
        return None
    timeline = compute_loss_over_time(scored_dataset.rows, scored_dataset.timestamps)
    loss_plot = None
    reduction_plot = None
    if len(timeline.start_times) > 1:
        loss_plot = plots.plot_loss_over_time(canvas, timeline, as_reduction=False)
        # The relative reduction divides by each period's baseline loss, which must be nonzero.
        if timeline.losses.baseline_losses.all():
            reduction_plot = plots.plot_loss_over_time(canvas, timeline, as_reduction=True)
    return {
        "period_name": timeline.period_name,
        "untimed_impression_count": timeline.untimed_impression_count,
        "loss_plot": loss_plot,
        "reduction_plot": reduction_plot,
    }


def _build_width_section(canvas: Canvas, scored_dataset: ScoredDataset) -> dict[str, Any] | None:
    """Build the plots of credible interval widths, or None if no predictor has intervals."""
    rows = scored_dataset.rows
    absolute_quantiles = {}
    relative_quantiles = {}
    for predictor_index, widths in enumerate(scored_dataset.interval_widths):
        if widths is None:
            continue
        absolute_quantiles[predictor_index] = compute_weighted_quantiles(
            widths, rows.weights, _PERCENTILE_FRACTIONS
        )
        relative_quantiles[predictor_index] = compute_weighted_quantiles(
            widths / rows.predictions[predictor_index], rows.weights, _PERCENTILE_FRACTIONS
        )
    if not absolute_quantiles:
        return None
    return {
        "absolute_plot": plots.plot_width_distribution(
            canvas, "Width of the 90% interval", _PERCENTILE_FRACTIONS, absolute_quantiles
        ),
        "relative_plot": plots.plot_width_distribution(
            canvas, "Width ÷ predicted click rate", _PERCENTILE_FRACTIONS, relative_quantiles
        ),
        # The median of the 99 percentiles is the 50th percentile of the widths.
        "medians_by_predictor_index": {
            index: (np.median(absolute_quantiles[index]), np.median(relative_quantiles[index]))
            for index in absolute_quantiles
        },
    }


def _build_chain_section(
    canvas: Canvas, predictor_index: int, predictor: Predictor
) -> dict[str, Any] | None:
    """Build the convergence diagnostics of a model's Markov chain.

    Return None if `predictor` is a column, a point estimate, or a model without a loss trace (the
    training loss at each sweep).
    """
    model = predictor.model
    if not (model and model.has_posterior and model.training.loss_trace):
        return None
    losses = np.array(model.training.loss_trace)
    warmup_sweep_count = model.training.warmup_sweep_count
    return {
        "post_warmup_sweep_count": len(losses) - warmup_sweep_count,
        "effective_sample_size": compute_effective_sample_size(losses[warmup_sweep_count:]),
        "full_plot": plots.plot_loss_trace(
            canvas, predictor_index, losses, warmup_sweep_count, include_warmup=True
        ),
        "post_warmup_plot": plots.plot_loss_trace(
            canvas, predictor_index, losses, warmup_sweep_count, include_warmup=False
        ),
    }
