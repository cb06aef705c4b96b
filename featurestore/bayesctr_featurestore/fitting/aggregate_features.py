"""Fit the features that depend on the whole dataset: counts, likelihoods and `real` scaling.

A likelihood is the smoothed click rate of a group: the rows with equal values in the source fields.

Each fit yields a key and a feature value x for each training row, and the lookup records that
provide them for new rows. To avoid leakage, a training row is treated like a new row: counts
exclude the row's own impression, and likelihoods use only the rows of earlier time periods.

Counts and likelihoods follow algorithms 1 and 2 of Efimov (2015), a talk on the Avazu contest.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import (
    BoolArray,
    Float32Array,
    Float64Array,
    Int64Array,
    UInt64Array,
)
from bayesctr_common.distributed.aggregation import KeyAggregator
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_featurestore.encoding.derived_features import PRESENT_KEY, standardize_keys
from bayesctr_featurestore.encoding.lookup_table import (
    EMPTY_LOOKUP_RECORDS,
    LookupRecords,
    compute_record_ids,
)
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY, ZERO_KEY
from bayesctr_featurestore.spec.execution_plan import COUNT, REAL, DerivationStep

PERIOD_COUNT = 16
"""The number of time periods, with approximately equal row counts, into which the rows are split.
A training row's likelihood uses only the periods before its own."""
MAX_LOG_ODDS_RATIO = 3.0
"""The bound on the absolute x of a `likelihood` field."""
TIE_BREAK_BITS = np.uint64(21)
"""The number of pseudorandom bits in a row's sort key, below its time in milliseconds."""

_STANDARDIZATION_QUANTILES = (0.01, 0.5, 0.99)
_DEFAULT_ALPHA_CLICK_COUNT = 10
"""Alpha is the impression count at which a group's own click rate has a smoothing weight of 1/2.
Its default is `_DEFAULT_ALPHA_CLICK_COUNT / base_rate`, where `base_rate` is the click rate of all
groups together."""
_MIN_SMOOTHING_WEIGHT_LOGIT = -7.0
"""A smoothing weight of sigmoid(-7) = 0.0009 or less is rounded to 0."""
_MIN_IMPRESSION_COUNT = 1e-30
"""Prevents division by zero for an empty group."""
_MIN_RATE = 1e-12
"""Keeps the log odds of a click rate finite."""


class FittedFeature(NamedTuple):
    """The result of fitting one field.

    Attributes:
        keys: The key of each local training row.
        values: The feature value x of each local training row.
        lookup_records: The records for new rows. Empty except on the root process.
    """

    keys: UInt64Array
    values: Float32Array
    lookup_records: LookupRecords


class AggregateFeatureFitter:
    """Fits aggregate features on training rows that are partitioned across processes.

    `fit` is a collective operation: all processes must call it, in the same order. A local row is
    one that this process holds. `KeyAggregator` assigns each group to one process, its owner.
    """

    def __init__(
        self,
        communicator: Communicator,
        clicks: BoolArray,
        weights: Float32Array,
        sort_keys: UInt64Array,
    ) -> None:
        """Store the row attributes that all fits share.

        Args:
            communicator: The processes that hold the rows.
            clicks: The label of each local row.
            weights: The number of impressions that each local row represents.
            sort_keys: A key for each local row that orders the rows by time.
        """
        self._communicator = communicator
        self._clicks = clicks
        self._row_weights = weights
        self._sort_keys = sort_keys

    def fit(
        self, step: DerivationStep, source_keys: list[UInt64Array], alpha: float | None
    ) -> FittedFeature:
        """Fit the field that a step computes.

        Args:
            step: A step of kind `REAL`, `COUNT` or `LIKELIHOOD`.
            source_keys: For each of `step.sources`, the key of each local row.
            alpha: For a likelihood, the impression count at which a group's own click rate has a
                smoothing weight of 1/2. None selects the default.

        Returns:
            The field's training values and lookup records.
        """
        if step.kind == REAL:
            return self._fit_real(step.field_index, source_keys[0])
        if step.kind == COUNT:
            return self._fit_count(step.field_index, *source_keys)
        # `source_keys` starts with the finest grouping, and smoothing starts with the coarsest.
        return self._fit_likelihood(step.field_index, source_keys[::-1], alpha)

    def _fit_real(self, field_index: int, keys: UInt64Array) -> FittedFeature:
        """Standardize numbers. The field's only lookup record holds their quantiles."""
        is_present = keys != MISSING_KEY
        quantile_keys = compute_key_quantiles(
            self._communicator, keys[is_present], np.array(_STANDARDIZATION_QUANTILES)
        )
        quantile_keys[quantile_keys == MISSING_KEY] = ZERO_KEY  # If all values are missing.
        record = LookupRecords(
            ids=compute_record_ids(field_index, np.array([PRESENT_KEY])),
            lengths=np.array([len(quantile_keys)], np.int32),
            keys=quantile_keys,
            values=np.ones(len(quantile_keys), np.float32),
        )
        return FittedFeature(
            keys=np.where(is_present, PRESENT_KEY, MISSING_KEY),
            values=np.where(is_present, standardize_keys(keys, quantile_keys), np.float32(1)),
            lookup_records=record if self._communicator.is_root else EMPTY_LOOKUP_RECORDS,
        )

    def _fit_count(
        self, field_index: int, group_keys: UInt64Array, pair_keys: UInt64Array | None = None
    ) -> FittedFeature:
        """Count each group's impressions or, with `pair_keys`, its distinct values.

        `group_keys` identifies each local row's group, and `pair_keys` its (group, value) pair.
        """
        row_contributions = self._row_weights.astype(np.float64)
        # Whether removing one impression of the row would lower its group's count by 1.
        is_self_counted = np.ones(len(group_keys), bool)
        if pair_keys is not None:
            aggregator = KeyAggregator(self._communicator, pair_keys)
            is_self_counted = aggregator.all_reduce(row_contributions) <= 1
            # The first row of each pair contributes 1, and the other rows contribute 0.
            row_contributions = (aggregator.compute_occurrence_indices() == 0).astype(np.float64)
        aggregator = KeyAggregator(self._communicator, group_keys)
        group_counts = np.ceil(aggregator.reduce_to_owners(row_contributions)).astype(np.uint64)
        records = self._gather_records(
            field_index,
            aggregator,
            group_keys,
            entry_keys=PRESENT_KEY + group_counts,
            entry_values=np.ones(len(group_counts)),
        )
        return FittedFeature(
            keys=PRESENT_KEY + aggregator.fetch_from_owners(group_counts) - is_self_counted,
            values=np.ones(len(group_keys), np.float32),
            lookup_records=records,
        )

    def _fit_likelihood(
        self, field_index: int, groupings: list[UInt64Array], alpha: float | None
    ) -> FittedFeature:
        """Smooth click rates hierarchically, from the coarsest grouping to the finest.

        A row's rate f starts as the base rate, which is the click rate of all rows. Each grouping
        then updates f with the clicks and impressions of the row's group:

            f = (1 - w) f + w clicks / impressions,  with w = sigmoid(impressions - alpha)

        The feature value x is the log odds ratio of f to the base rate. For a training row, the
        base rate and the counts include only the periods before the row's own.
        """
        impression_counts = self._row_weights.astype(np.float64)
        click_counts = 1.0 * self._row_weights * self._clicks
        period_end_keys = compute_key_quantiles(
            self._communicator, self._sort_keys, np.arange(1, PERIOD_COUNT) / PERIOD_COUNT
        )
        row_period_indices = np.searchsorted(period_end_keys, self._sort_keys)
        row_indices_by_period = [
            np.flatnonzero(row_period_indices == period) for period in range(PERIOD_COUNT)
        ]
        # The last element of `base_rates` and of `alphas` covers all periods, and is for serving.
        base_rates = self._compute_base_rates(row_period_indices, impression_counts, click_counts)
        if alpha:
            alphas = np.full(len(base_rates), alpha)
        else:
            alphas = _DEFAULT_ALPHA_CLICK_COUNT / base_rates

        # A training rate uses the earlier periods. A serving rate, for new rows, uses all periods.
        training_rates = base_rates[row_period_indices]
        serving_rates = np.full(len(self._clicks), base_rates[-1])
        record_lists = []
        empty_indices = np.empty(0, np.int64)
        for group_keys in groupings:
            aggregator = KeyAggregator(self._communicator, group_keys)
            # Running totals of the groups that this process owns. Reducing no rows gives zeros.
            group_impression_counts = aggregator.reduce_to_owners(
                impression_counts[:0], key_indices=empty_indices
            )
            group_click_counts = aggregator.reduce_to_owners(
                click_counts[:0], key_indices=empty_indices
            )
            for period, row_indices in enumerate(row_indices_by_period):
                training_rates[row_indices] = _smooth_rates(
                    prior_rates=training_rates[row_indices],
                    impression_counts=aggregator.fetch_from_owners(
                        group_impression_counts, key_indices=row_indices
                    ),
                    click_counts=aggregator.fetch_from_owners(
                        group_click_counts, key_indices=row_indices
                    ),
                    alpha=alphas[period],
                )
                group_impression_counts += aggregator.reduce_to_owners(
                    impression_counts[row_indices], key_indices=row_indices
                )
                group_click_counts += aggregator.reduce_to_owners(
                    click_counts[row_indices], key_indices=row_indices
                )

            # All rows of a group have the same serving rate, so the maximum is that rate.
            group_rates = _smooth_rates(
                prior_rates=aggregator.reduce_to_owners(serving_rates, np.maximum),
                impression_counts=group_impression_counts,
                click_counts=group_click_counts,
                alpha=alphas[-1],
            )
            serving_rates = aggregator.fetch_from_owners(group_rates)
            records = self._gather_records(
                field_index,
                aggregator,
                group_keys,
                entry_keys=np.full(len(group_rates), PRESENT_KEY),
                entry_values=_compute_log_odds_ratio(group_rates, base_rates[-1]),
                is_stored=_compute_smoothing_weights(group_impression_counts, alphas[-1]) > 0,
            )
            record_lists.append(records)
        return FittedFeature(
            keys=np.full(len(training_rates), PRESENT_KEY),
            values=_compute_log_odds_ratio(training_rates, base_rates[row_period_indices]),
            lookup_records=LookupRecords.concatenate(record_lists),
        )

    def _compute_base_rates(
        self,
        row_period_indices: Int64Array,
        impression_counts: np.ndarray,
        click_counts: np.ndarray,
    ) -> Float64Array:
        """Return `PERIOD_COUNT + 1` click rates. Rate p is that of all rows before period p."""
        period_totals = self._communicator.all_reduce_sum(
            np.bincount(row_period_indices, impression_counts, PERIOD_COUNT).astype(np.float64),
            np.bincount(row_period_indices, click_counts, PERIOD_COUNT).astype(np.float64),
        )
        # Prepend a zero, so that element p of each cumulative sum excludes period p.
        earlier_impression_counts, earlier_click_counts = np.cumsum(
            np.pad(period_totals, ((0, 0), (1, 0))), axis=1
        )
        # A prior of half a click in one impression keeps each rate strictly between 0 and 1.
        return np.asarray((earlier_click_counts + 0.5) / (earlier_impression_counts + 1))

    def _gather_records(
        self,
        field_index: int,
        aggregator: KeyAggregator,
        group_keys: UInt64Array,
        entry_keys: UInt64Array,
        entry_values: np.ndarray,
        is_stored: BoolArray | slice = slice(None),
    ) -> LookupRecords:
        """Build, on the root process, one record for each group that `is_stored` selects.

        `group_keys` has one element for each local row. `entry_keys`, `entry_values` and
        `is_stored` have one for each group that this process owns. `entry_keys` and `entry_values`
        become the key and the feature value x of each record's entry. The default of `is_stored`
        selects every group.
        """
        # All rows of a group have the same key, so the maximum is that key.
        owned_group_keys = aggregator.reduce_to_owners(group_keys, np.maximum)
        source_keys, keys, values = (
            np.concatenate(self._communicator.gather(array[is_stored]))
            for array in (owned_group_keys, entry_keys, entry_values)
        )
        return LookupRecords.from_single_entries(field_index, source_keys, keys, values)


def _compute_smoothing_weights(impression_counts: Float64Array, alpha: float) -> Float64Array:
    """Return sigmoid(impression_counts - alpha) for each group.

    An empty group or a negligible result gives 0, so that the group needs no lookup record.
    """
    logits = np.maximum(impression_counts - alpha, _MIN_SMOOTHING_WEIGHT_LOGIT)
    return np.where(
        (impression_counts > 0) & (logits > _MIN_SMOOTHING_WEIGHT_LOGIT),
        1 / (1 + np.exp(-logits)),
        0,
    )


def _smooth_rates(
    prior_rates: Float64Array,
    impression_counts: Float64Array,
    click_counts: Float64Array,
    alpha: float,
) -> Float64Array:
    """Interpolate between `prior_rates` and the groups' observed click rates."""
    observed_rates = click_counts / np.maximum(impression_counts, _MIN_IMPRESSION_COUNT)
    smoothing_weights = _compute_smoothing_weights(impression_counts, alpha)
    return prior_rates + smoothing_weights * (observed_rates - prior_rates)


def _compute_log_odds_ratio(rates: Float64Array, base_rate: Float64Array | float) -> Float32Array:
    """Return logit(rates) - logit(base_rate), clipped to ±`MAX_LOG_ODDS_RATIO`."""
    rates = rates.clip(_MIN_RATE, 1 - _MIN_RATE)
    log_odds_ratio = np.log(rates / (1 - rates) * (1 - base_rate) / base_rate)
    return np.asarray(log_odds_ratio.clip(-MAX_LOG_ODDS_RATIO, MAX_LOG_ODDS_RATIO), np.float32)


def compute_key_quantiles(
    communicator: Communicator, keys: UInt64Array, fractions: Float64Array
) -> UInt64Array:
    """Compute exact quantiles of the keys of all processes, by binary search over the 64 bits.

    Args:
        communicator: The processes that hold the keys. All must call this together.
        keys: This process's keys.
        fractions: The cumulative probability of each quantile, from 0 to 1.

    Returns:
        For each fraction, the smallest key with at least that fraction of all keys at or below it.
        The result is 0 for a fraction of 0, or if there are no keys.

    >>> keys = np.array([9, 2, 5, 7], np.uint64)
    >>> compute_key_quantiles(Communicator(), keys, np.array([0.25, 0.6, 1])).tolist()
    [2, 7, 9]
    """
    sorted_keys = np.sort(keys)
    target_counts = fractions * communicator.all_reduce_sum(len(keys))[0]
    quantile_keys = np.zeros(len(fractions), np.uint64)
    # From the highest bit down, set each bit if fewer than the target count of keys are smaller.
    for bit in np.uint64(1) << np.arange(63, -1, -1, dtype=np.uint64):
        local_counts_below = np.searchsorted(sorted_keys, quantile_keys + bit)
        quantile_keys += bit * (communicator.all_reduce_sum(local_counts_below)[0] < target_counts)
    return quantile_keys
