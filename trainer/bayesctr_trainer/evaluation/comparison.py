"""Compute each predictor's metrics, and their differences from the first predictor's metrics.

A predictor is a model or a column of predictions. The results cover all rows, and optionally each
slice: the rows that have one value of a field. The pooled slice has the rows that are in no other
slice. A source row is a row of the click log, which may represent many impressions.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Float64Array
from bayesctr_model.metrics import Metrics, compute_metrics
from bayesctr_trainer.evaluation.bootstrap import (
    METRIC_NAMES,
    compute_percentile_interval,
    resample_metrics,
)
from bayesctr_trainer.evaluation.dataset_scoring import ScoredDataset
from bayesctr_trainer.evaluation.predictors import PROBABILITY_EPSILON, Predictor
from bayesctr_trainer.evaluation.scored_rows import ScoredRows
from bayesctr_trainer.evaluation.slices import Slicing, get_slice_memberships

MIN_SAMPLE_SIZE = 20
"""Minimum count of clicks, of non-clicks and of source rows for reliable bootstrap intervals."""


class MetricDifference(NamedTuple):
    """A predictor's metric minus that of the first predictor.

    Attributes:
        difference: The observed difference. None if the metric is undefined for either predictor.
        low: The lower bound of the difference's bootstrap interval. None if there is only one
            source row, or if the metric is undefined in the data or in too many resamples.
        high: The upper bound of that interval. None if `low` is None.
    """

    difference: float | None
    low: float | None
    high: float | None

    def to_dict(self) -> dict[str, float | None]:
        """Return the values under their public keys, as in `evaluate --json`."""
        return {"difference": self.difference, "low": self.low, "high": self.high}


class ComparisonResult(NamedTuple):
    """The comparison of all predictors on one set of rows.

    Attributes:
        metrics: The metrics of each predictor.
        differences: For each predictor but the first, its difference in each of `METRIC_NAMES`.
        has_small_sample: Whether the number of clicks, non-clicks or source rows is below
            `MIN_SAMPLE_SIZE`, which makes the intervals unreliable.
    """

    metrics: list[Metrics]
    differences: list[dict[str, MetricDifference]]
    has_small_sample: bool


class SliceResult(NamedTuple):
    """The comparison on the rows that have one value of a field.

    Attributes:
        value: The field's value, as text. None for the missing value and for the pooled slice.
        is_pooled: Whether this is the pooled slice, whose rows have none of the most frequent
            values.
        result: The comparison on the slice's rows.
    """

    value: str | None
    is_pooled: bool
    result: ComparisonResult


class Comparison(NamedTuple):
    """The result of evaluating one or more predictors on a dataset.

    Attributes:
        predictors: The predictors. The others are compared with the first.
        overall: The comparison on all rows.
        slice_field: The field or column by which the rows were sliced, or None.
        slices: The comparison on each non-empty slice.
        clipped_row_counts: For each predictor, the number of source rows in which its probability
            was clipped because it was within `PROBABILITY_EPSILON` of 0 or 1. It is 0 for a model,
            because only the probabilities from a column are clipped.
        skipped_row_count: Number of invalid rows that were skipped.
    """

    predictors: Sequence[Predictor]
    overall: ComparisonResult
    slice_field: str | None
    slices: list[SliceResult]
    clipped_row_counts: list[int]
    skipped_row_count: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `evaluate --json`.

        It has the first predictor's metrics, plus `comparisons` if there are other predictors, and
        `by` if the rows were sliced.
        """
        output = self._convert_result_to_dict(self.overall)
        for predictor_output, clipped_row_count in zip(
            output.get("comparisons", []), self.clipped_row_counts[1:], strict=True
        ):
            predictor_output["clipped_rows"] = clipped_row_count
        if self.slice_field is not None:
            groups = [
                {"value": value, "pooled": is_pooled, **self._convert_result_to_dict(result)}
                for value, is_pooled, result in self.slices
            ]
            output["by"] = {"field": self.slice_field, "groups": groups}
        return output

    def _convert_result_to_dict(self, result: ComparisonResult) -> dict[str, Any]:
        """Return the first predictor's metrics as a dict.

        The key `comparisons` lists the metrics and differences of any other predictors.
        """
        output: dict[str, Any] = result.metrics[0].to_dict()
        comparisons = [
            {
                "name": predictor.name,
                "kind": "model" if predictor.model else "column",
                **{name: metrics.to_dict()[name] for name in METRIC_NAMES},
                "differences": {name: value.to_dict() for name, value in differences.items()},
                "rough": result.has_small_sample,
            }
            for predictor, metrics, differences in zip(
                self.predictors[1:], result.metrics[1:], result.differences, strict=True
            )
        ]
        if comparisons:
            output["comparisons"] = comparisons
        return output


def compare_predictors(scored_dataset: ScoredDataset, seed: int) -> Comparison:
    """Compare all predictors on all rows, and on each requested slice.

    Args:
        scored_dataset: The result of `score_dataset`.
        seed: The bootstrap's seed. It is unused if there is only one predictor.
    """
    rows = scored_dataset.rows
    slicing = scored_dataset.requested_slicing
    slice_results = []
    if slicing:
        for value, is_pooled, slice_rows in iter_slices(rows, slicing):
            slice_results.append(SliceResult(value, is_pooled, compare_on_rows(slice_rows, seed)))
    clipped_row_counts = [
        0 if predictor.model else _count_clipped_rows(rows, predictions)
        for predictor, predictions in zip(scored_dataset.predictors, rows.predictions, strict=True)
    ]
    return Comparison(
        predictors=scored_dataset.predictors,
        overall=compare_on_rows(rows, seed),
        slice_field=slicing.name if slicing else None,
        slices=slice_results,
        clipped_row_counts=clipped_row_counts,
        skipped_row_count=scored_dataset.skipped_row_count,
    )


def iter_slices(
    rows: ScoredRows, slicing: Slicing
) -> Iterator[tuple[str | None, bool, ScoredRows]]:
    """Yield (value, is_pooled, rows) for each non-empty slice, with the pooled slice last.

    Args:
        rows: All scored rows.
        slicing: The slices to which each of those rows belongs.
    """
    *value_memberships, is_pooled_member = get_slice_memberships(slicing.masks, len(slicing.values))
    for value, is_member in zip(slicing.values, value_memberships, strict=True):
        if is_member.any():
            yield value, False, rows.take_rows(np.flatnonzero(is_member))
    if is_pooled_member.any():
        yield None, True, rows.take_rows(np.flatnonzero(is_pooled_member))


def compare_on_rows(rows: ScoredRows, seed: int) -> ComparisonResult:
    """Compute each predictor's metrics, and bootstrap their differences from the first predictor.

    Args:
        rows: At least one scored row.
        seed: The bootstrap's seed.
    """
    metrics = [
        compute_metrics(rows.clicks, predictions, rows.weights) for predictions in rows.predictions
    ]
    source_row_count = int((~rows.is_continuation).sum())
    click_count = int(rows.repeat_counts[rows.clicks].sum())
    non_click_count = int(rows.repeat_counts[~rows.clicks].sum())
    has_small_sample = min(click_count, non_click_count, source_row_count) < MIN_SAMPLE_SIZE
    if len(metrics) == 1:
        return ComparisonResult(metrics, [], has_small_sample)
    resamples = resample_metrics(rows, seed)

    def compute_difference(predictor_index: int, metric_index: int) -> MetricDifference:
        first_value = metrics[0].to_dict()[METRIC_NAMES[metric_index]]
        other_value = metrics[predictor_index].to_dict()[METRIC_NAMES[metric_index]]
        if first_value is None or other_value is None:
            return MetricDifference(None, None, None)
        if source_row_count == 1:  # All resamples are identical, so there is no interval.
            return MetricDifference(other_value - first_value, None, None)
        low, high = compute_percentile_interval(
            resamples[predictor_index, metric_index] - resamples[0, metric_index]
        )
        return MetricDifference(other_value - first_value, low, high)

    differences = [
        {
            name: compute_difference(predictor_index, metric_index)
            for metric_index, name in enumerate(METRIC_NAMES)
        }
        for predictor_index in range(1, len(metrics))
    ]
    return ComparisonResult(metrics, differences, has_small_sample)


def _count_clipped_rows(rows: ScoredRows, predictions: Float32Array | Float64Array) -> int:
    """Count the source rows whose prediction is within `PROBABILITY_EPSILON` of 0 or 1."""
    is_clipped = (predictions <= PROBABILITY_EPSILON) | (predictions >= 1 - PROBABILITY_EPSILON)
    return int((is_clipped & ~rows.is_continuation).sum())
