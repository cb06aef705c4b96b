"""Score a labeled dataset with all predictors in one scan, so that they score the same rows.

A predictor is a model or a column of predictions. A slice is the set of rows that have one value,
or one range of values, of a field. A slicer extracts that field's values from a batch, and a
slicing records the slices of each row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from bayesctr_common.array_types import Float32Array, Int64Array, UInt64Array
from bayesctr_common.errors import InputError, quote_value
from bayesctr_featurestore.batches.batch import find_column_name
from bayesctr_featurestore.batches.labels import LabeledBatch
from bayesctr_featurestore.batches.timestamps import TIME_COLUMN_NAMES, find_row_timestamps
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec.execution_plan import InputColumn
from bayesctr_featurestore.spec.schema import AGGREGATE_KINDS, Field, Spec
from bayesctr_model.model import Model
from bayesctr_trainer.evaluation.predictors import Predictor, rename_columns_for_model
from bayesctr_trainer.evaluation.scored_rows import ScoredRows
from bayesctr_trainer.evaluation.slicers import ColumnSlicer, Slicer, create_slicer
from bayesctr_trainer.evaluation.slices import (
    MAX_SLICE_COUNT,
    BatchSlices,
    Slicing,
    assign_slices,
    count_values,
    select_slice_keys,
)

# Limits on the HTML report's loss by value: the field count, and the value count of each field.
MAX_REPORT_FIELDS = 48
MAX_REPORT_VALUES_PER_FIELD = 7


class ScoredDataset(NamedTuple):
    """The result of `score_dataset`: each row's predictions, slices and time.

    Attributes:
        predictors: The predictors, in the order of `rows.predictions`.
        rows: The labels, weights and predictions.
        requested_slicing: The slices of the field that the user selected, or None.
        field_slicings: The slices of the first model's fields, up to `MAX_REPORT_FIELDS` and
            without aggregate features. Empty unless `score_dataset` was called with `for_report`.
        interval_widths: For each predictor, the width of each row's credible interval, or None if
            the predictor has no posterior. Empty unless `for_report` is true.
        timestamps: Each row's time in microseconds since 1970, or 0 if it has none. None unless
            `for_report` is true and the dataset has a time column.
        skipped_row_count: Number of invalid rows that were skipped.
    """

    predictors: Sequence[Predictor]
    rows: ScoredRows
    requested_slicing: Slicing | None
    field_slicings: list[Slicing]
    interval_widths: list[Float32Array | None]
    timestamps: Int64Array | None
    skipped_row_count: int


class _ScoredBatch(NamedTuple):
    """One batch's part of a `ScoredDataset`. `slices` has one item per slicer."""

    rows: ScoredRows
    slices: list[BatchSlices]
    interval_widths: list[Float32Array | None]
    timestamps: Int64Array | None


def score_dataset(
    predictors: Sequence[Predictor],
    dataset: Dataset,
    slice_field: str | None = None,
    for_report: bool = False,
) -> ScoredDataset:
    """Predict every valid row with each predictor.

    With `slice_field` or `for_report`, the dataset is read twice: the first scan selects the values
    that define the slices.

    Args:
        predictors: The predictors. The first must be a model, whose spec names the label.
        dataset: The labeled rows.
        slice_field: A field or a column by which to slice the rows, or None.
        for_report: Whether to also collect what the HTML report needs: the slices by field,
            the interval widths and the timestamps.

    Raises:
        InputError: If the dataset has no valid rows, lacks a column or has an invalid value.
    """
    models = [predictor.model for predictor in predictors if predictor.model]
    # The names that the parser assigns to the columns of a file with no header.
    positional_names = next((model.spec.columns for model in models if model.spec.columns), ())
    time_column = next(filter(None, (model.plan.time_column for model in models)), None)
    requested_slicer = None
    if slice_field is not None:
        requested_slicer = create_slicer(slice_field, models, positional_names)
    report_slicers = _create_report_slicers(models, positional_names) if for_report else []

    number_column_names = [predictor.name for predictor in predictors if not predictor.model]
    number_column_names += dataset.options.count_columns
    extra_columns = [InputColumn(name, "number") for name in number_column_names]
    if isinstance(requested_slicer, ColumnSlicer):
        extra_columns.append(requested_slicer.column)
    if for_report:
        extra_columns += map(InputColumn, TIME_COLUMN_NAMES)
    spec = _create_parser_spec(models, extra_columns, positional_names)
    slicers_with_keys = _scan_for_slice_keys(dataset, spec, requested_slicer, report_slicers)

    def score_batch(labeled: LabeledBatch) -> _ScoredBatch:
        batch = labeled.batch
        predictions = []
        interval_widths = []
        for predictor in predictors:
            predictor_batch = batch
            if predictor.model:
                predictor_batch = rename_columns_for_model(predictor.model, batch, positional_names)
            probabilities, widths = predictor.predict(predictor_batch)
            predictions.append(probabilities)
            interval_widths.append(widths)
        repeat_counts = labeled.repeat_counts
        if repeat_counts is None:
            repeat_counts = np.ones(len(batch), np.float32)
        return _ScoredBatch(
            rows=ScoredRows(
                clicks=labeled.clicks,
                weights=_compute_corrected_weights(labeled, dataset.options.negative_rate),
                repeat_counts=repeat_counts,
                is_continuation=labeled.is_continuation,
                predictions=predictions,
            ),
            slices=[assign_slices(slicer, keys, batch) for slicer, keys in slicers_with_keys],
            interval_widths=interval_widths if for_report else [],
            timestamps=find_row_timestamps(batch, time_column) if for_report else None,
        )

    scan = dataset.map_labeled_batches(spec, score_batch)
    batches = list(scan)
    if not batches:
        raise dataset.create_empty_error(scan.skipped_row_count)
    slicings = [
        Slicing.from_batches(slicer.name, [batch.slices[index] for batch in batches])
        for index, (slicer, _) in enumerate(slicers_with_keys)
    ]
    requested_slicing = slicings.pop(0) if requested_slicer else None
    return ScoredDataset(
        predictors=predictors,
        rows=ScoredRows.concatenate([batch.rows for batch in batches]),
        requested_slicing=requested_slicing,
        field_slicings=slicings,
        interval_widths=_concat_interval_widths(batches),
        timestamps=_concat_timestamps(batches),
        skipped_row_count=scan.skipped_row_count,
    )


def _create_report_slicers(
    models: Sequence[Model], positional_names: Sequence[str]
) -> list[Slicer]:
    """Create slicers for up to `MAX_REPORT_FIELDS` non-aggregate fields of the first model."""
    names = [field.name for field in models[0].spec.fields if field.kind not in AGGREGATE_KINDS]
    return [
        create_slicer(name, models, positional_names, should_bin_numbers=True)
        for name in names[:MAX_REPORT_FIELDS]
    ]


def _create_parser_spec(
    models: Sequence[Model],
    extra_columns: Sequence[InputColumn],
    positional_names: tuple[str, ...],
) -> Spec:
    """Create a spec that makes the parsers read the inputs of all models, and `extra_columns`.

    This spec is used only for parsing. Each model encodes the parsed rows with its own spec.
    """
    label = models[0].spec.label
    model_columns = [column for model in models for column in model.plan.inputs.values()]
    fields: dict[str, Field] = {}
    for name, value_type, separator in (*model_columns, *extra_columns):
        if name != label:
            # "time" is not a field kind, and the parsers read times as text, like a category.
            kind = "category" if value_type == "time" else value_type
            fields.setdefault(name, Field(name, kind, separator))
    return Spec(label, tuple(fields.values()), positional_names)


def _scan_for_slice_keys(
    dataset: Dataset, spec: Spec, requested_slicer: Slicer | None, report_slicers: Sequence[Slicer]
) -> list[tuple[Slicer, UInt64Array]]:
    """Scan the dataset to select the value keys, or bin edges, that define each slicer's slices.

    With the keys known, the scoring scan stores only a 16-bit slice mask for each row and slicer.

    Returns:
        Each slicer with its keys: first `requested_slicer`, if any, and then `report_slicers`.
    """
    slicers_with_limits = [(slicer, MAX_REPORT_VALUES_PER_FIELD) for slicer in report_slicers]
    if requested_slicer:
        slicers_with_limits.insert(0, (requested_slicer, MAX_SLICE_COUNT))
    if not slicers_with_limits:
        return []

    def count_batch(labeled: LabeledBatch) -> tuple[list[str], list[pl.DataFrame]]:
        """Return the batch's column names, and the result of `count_values` for each slicer."""
        batch = labeled.batch
        if not batch.allows_missing_columns:
            _check_slice_column(requested_slicer, batch.table.column_names, batch.source)
        weights = _compute_corrected_weights(labeled, dataset.options.negative_rate)
        counts = [count_values(slicer, batch, weights) for slicer, _ in slicers_with_limits]
        return batch.table.column_names, counts

    scan = dataset.map_labeled_batches(spec, count_batch)
    batch_summaries = list(scan)
    if not batch_summaries:
        raise dataset.create_empty_error(scan.skipped_row_count)
    # Even if the format allows missing columns, the slice column must occur in at least one batch.
    column_names = dict.fromkeys(name for names, _ in batch_summaries for name in names)
    _check_slice_column(requested_slicer, list(column_names), dataset.name)
    return [
        (
            slicer,
            select_slice_keys(
                slicer, [counts[index] for _, counts in batch_summaries], max_slice_count
            ),
        )
        for index, (slicer, max_slice_count) in enumerate(slicers_with_limits)
    ]


def _check_slice_column(slicer: Slicer | None, column_names: Sequence[str], source: str) -> None:
    """Raise `InputError` if `slicer` is a `ColumnSlicer` whose column is not in `column_names`."""
    if isinstance(slicer, ColumnSlicer) and not find_column_name(slicer.column.name, column_names):
        available_names = quote_value(", ".join(column_names), max_length=300)
        raise InputError(
            f"{quote_value(slicer.column.name)} is neither a field of a model nor a column of "
            f"{source}, whose columns are {available_names}. Pass one of these to --by."
        )


def _compute_corrected_weights(labeled: LabeledBatch, negative_rate: float) -> Float32Array:
    """Return the number of impressions that each row represents, corrected for `negative_rate`."""
    if labeled.weights is None:
        weights = np.ones(len(labeled.clicks), np.float32)
    else:
        weights = labeled.weights.copy()
    weights[~labeled.clicks] /= negative_rate
    return weights


def _concat_interval_widths(batches: Sequence[_ScoredBatch]) -> list[Float32Array | None]:
    """Concatenate each predictor's interval widths, with None for one that has no posterior."""
    widths_by_predictor = zip(*(batch.interval_widths for batch in batches), strict=True)
    return [None if chunks[0] is None else np.concatenate(chunks) for chunks in widths_by_predictor]


def _concat_timestamps(batches: Sequence[_ScoredBatch]) -> Int64Array | None:
    """Concatenate the timestamps, with zeros for a batch that has no time column.

    Return None if no batch has a time column.
    """
    if all(batch.timestamps is None for batch in batches):
        return None
    chunks = [
        np.zeros(len(batch.rows.clicks), np.int64) if batch.timestamps is None else batch.timestamps
        for batch in batches
    ]
    return np.concatenate(chunks)
