"""Run the derivation steps of a `FeaturePlan`: crosses, time parts, joins and aggregate lookups.

Files, Spark, /predict and the online learner all use the same kernel. A step runs once for the
context of a request, and again only for the candidates that set one of its source fields. The
exception is a `REQUIRE` step, which checks every candidate. `execution_plan` lists the step kinds.

The kernels share one buffer of entries, each with a key and a feature value x.
`entry_ranges[field_index, 1 + row]` is the start and end in that buffer of the entries that the
row itself has in the field, or (0, 0) if it has none. `row` is a row index, and is -1 for the
context. Entry 0 of the buffer is a missing value, which is the context's default in every field.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int32Array, Int64Array, UInt64Array
from bayesctr_common.errors import InputError, LimitError
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, splitmix64
from bayesctr_common.kernels.jit import gil_kernel, inline_kernel, kernel
from bayesctr_common.timestamps import MICROSECONDS_PER_HOUR
from bayesctr_featurestore.encoding.encoder import (
    MAX_VALUES,
    SparseFeatures,
    allocate_features,
    write_entry,
)
from bayesctr_featurestore.encoding.lookup_table import LookupTable, find_record_range
from bayesctr_featurestore.encoding.timestamp_keys import decode_timestamp
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY, NONZERO_BIT, decode_number
from bayesctr_featurestore.spec.execution_plan import (
    COUNT,
    CROSS,
    GROUP,
    HOUR,
    JOIN,
    LIKELIHOOD,
    REAL,
    REQUIRE,
    SINGLE_VALUE,
    WEEKDAY,
    DerivationStep,
    FeaturePlan,
)

PRESENT_KEY = np.uint64(1)
"""The key of every non-missing value of a `real` or `likelihood` field, whose values differ only
in x. In a `count` or `distinct` field, a count of n has the key `PRESENT_KEY + n`."""
MAX_REQUEST_ENTRIES = 2_000_000
"""The number of derived entries beyond which a request's buffer does not grow. A request whose
entries do not fit in the buffer is rejected."""
MAX_STANDARDIZED_VALUE = 2.0
"""The bound on the absolute x of a `real` field."""

# The error codes of `derive_features`.
_OK, _REQUIRED_VALUE_MISSING, _CROSS_TOO_LARGE, _BUFFER_FULL = range(4)
# The columns of `FeatureDeriver.steps`.
_STEP_KIND, _STEP_FIELD_INDEX, _STEP_SOURCE_COUNT, _STEP_FIRST_SOURCE = range(4)
_BUFFER_GROWTH_FACTOR = 4
# The indices of the 1%, 50% and 99% quantiles in the lookup record of a `real` field.
_QUANTILE_COUNT = 3
_LOW_QUANTILE, _MEDIAN, _HIGH_QUANTILE = range(_QUANTILE_COUNT)
_EPOCH_WEEKDAY = 3
"""1970-01-01 was a Thursday, and Monday is 0."""


class FeatureDeriver(NamedTuple):
    """The derivation steps of a plan and their lookup tables, in the form that kernels accept.

    Attributes:
        steps: One row per step: its kind, field index, source count and source field indices.
        model_field_count: The number of fields in the spec.
        total_field_count: `model_field_count` plus the number of auxiliary fields, which are
            intermediate results that the model does not score.
        is_lenient: Whether to accept a missing required value, and to replace a cross of more than
            `MAX_VALUES` combinations with a missing value, instead of reporting an error.
        statistics: The aggregate features and the quantiles of `real` fields, from training.
        tables: The rows of the entity tables.
    """

    steps: Int64Array
    model_field_count: int
    total_field_count: int
    is_lenient: bool
    statistics: LookupTable
    tables: LookupTable

    @classmethod
    def from_plan(
        cls,
        plan: FeaturePlan,
        statistics: LookupTable,
        tables: LookupTable,
        steps: Sequence[DerivationStep] | None = None,
    ) -> FeatureDeriver:
        """Create a deriver with `is_lenient` set to False.

        Args:
            plan: The feature plan.
            statistics: The aggregate features and the quantiles of `real` fields, from training.
            tables: The rows of the entity tables.
            steps: The steps to run. The default is all steps of `plan`.
        """
        if steps is None:
            steps = plan.steps
        max_source_count = max((len(step.sources) for step in steps), default=0)
        step_table = np.zeros((len(steps), _STEP_FIRST_SOURCE + max_source_count), np.int64)
        for step_row, step in zip(step_table, steps, strict=True):
            step_values = [step.kind, step.field_index, len(step.sources), *step.sources]
            step_row[: len(step_values)] = step_values
        return cls(
            steps=step_table,
            model_field_count=len(plan.spec.fields),
            total_field_count=plan.total_field_count,
            is_lenient=False,
            statistics=statistics,
            tables=tables,
        )


def raise_for_derivation_error(
    plan: FeaturePlan,
    format_location: Callable[[int], str],
    error_code: int,
    row: int,
    field_index: int,
) -> None:
    """Raise the exception for an error code of `derive_features`. Code 0 raises nothing.

    Args:
        plan: The plan whose steps were run.
        format_location: Converts a row index to its description in an error message.
        error_code: The error code that `derive_features` returned.
        row: The index of the row in which the error occurred.
        field_index: The index of the field in which the error occurred.

    Raises:
        InputError: A required value is missing.
        LimitError: A cross or the whole request has too many values.
    """
    if error_code == _OK:
        return
    if error_code == _BUFFER_FULL:
        raise LimitError(
            f"The request has more than {MAX_REQUEST_ENTRIES:,} derived values. "
            "Send fewer candidates or shorter lists."
        )
    columns = dict(plan.inputs)
    for table_columns in plan.table_inputs.values():
        columns |= table_columns
    if field_index in columns:
        name = columns[field_index].name
    else:
        name = plan.spec.field_names[field_index]
    location = f"{format_location(row)}: {name}"
    if error_code == _REQUIRED_VALUE_MISSING:
        raise InputError(f"{location} is missing, and the spec requires it.")
    raise LimitError(
        f"{location} crosses more than {MAX_VALUES:,} values. "
        "Send fewer values in its source fields."
    )


@gil_kernel
def derive_features(
    deriver: FeatureDeriver, inputs: SparseFeatures, first_row: int, row_count: int
) -> tuple[SparseFeatures, int, int, int]:
    """Compute the entries of the derived fields.

    Args:
        deriver: The steps and their lookup tables.
        inputs: The encoded input columns.
        first_row: The index of the first row. It is -1 for a request, which has a context and to
            which `MAX_REQUEST_ENTRIES` applies. It is 0 for a dataset, in which each row must have
            an entry for each input column.
        row_count: The number of rows, excluding the context.

    Returns:
        The derived entries in step order, then an error code (0 on success) with its row index
        and field index. Pass those three integers to `raise_for_derivation_error`.
    """
    is_request = first_row < 0
    derived_start = 1 + len(inputs.keys)  # After the missing value and the input entries.
    max_request_capacity = derived_start + MAX_REQUEST_ENTRIES
    capacity = derived_start + (1 + row_count) * len(deriver.steps)
    while True:  # Retry with a larger buffer until the derived entries fit.
        buffer = allocate_features(capacity)
        entry_ranges = np.zeros((deriver.total_field_count, 1 + row_count, 2), np.int32)
        derived_end, error_code, row, field_index = _run_steps(
            deriver, inputs, first_row, buffer, entry_ranges
        )
        if error_code != _BUFFER_FULL or (is_request and capacity >= max_request_capacity):
            derived_features = SparseFeatures(
                rows=buffer.rows[derived_start:derived_end],
                fields=buffer.fields[derived_start:derived_end],
                keys=buffer.keys[derived_start:derived_end],
                values=buffer.values[derived_start:derived_end],
            )
            return derived_features, error_code, row, field_index
        capacity *= _BUFFER_GROWTH_FACTOR
        if is_request:
            capacity = min(capacity, max_request_capacity)


@gil_kernel
def select_model_features(
    inputs: SparseFeatures, derived_features: SparseFeatures, model_field_count: int
) -> SparseFeatures:
    """Concatenate input and derived entries, and drop those of auxiliary fields.

    Args:
        inputs: The encoded input columns.
        derived_features: The result of `derive_features`.
        model_field_count: The number of fields in the spec.

    Returns:
        The entries that the model scores.
    """
    buffer = allocate_features(len(inputs.keys) + len(derived_features.keys))
    entry_count = 0
    for features in (inputs, derived_features):
        for index, field_index in enumerate(features.fields):
            # To avoid a branch, write every entry and advance only past those to keep.
            row = features.rows[index]
            write_entry(
                buffer, entry_count, row, field_index, features.keys[index], features.values[index]
            )
            entry_count += field_index < model_field_count
    return SparseFeatures(
        rows=buffer.rows[:entry_count],
        fields=buffer.fields[:entry_count],
        keys=buffer.keys[:entry_count],
        values=buffer.values[:entry_count],
    )


@inline_kernel
def _run_steps(
    deriver: FeatureDeriver,
    inputs: SparseFeatures,
    first_row: int,
    buffer: SparseFeatures,
    entry_ranges: Int32Array,
) -> tuple[int, int, int, int]:
    """Fill `buffer` and `entry_ranges` with the input entries and then the derived entries.

    Return the entry count, an error code, and the row index and field index of the error.
    """
    # Entry 0 is a missing value. The context's range in every field starts as (0, 1).
    entry_count = write_entry(
        buffer, entry_index=0, row_index=-1, field_index=0, key=MISSING_KEY, value=1.0
    )
    for field_index in range(len(entry_ranges)):
        entry_ranges[field_index, 0, 1] = 1
    for index, field_index in enumerate(inputs.fields):
        entry_range = entry_ranges[field_index, 1 + inputs.rows[index]]
        entry_range[0] = entry_range[0] or entry_count  # Only the first entry sets the start.
        entry_range[1] = entry_count + 1
        entry_count = write_entry(
            buffer,
            entry_count,
            inputs.rows[index],
            field_index,
            inputs.keys[index],
            inputs.values[index],
        )

    for step_index in range(len(deriver.steps)):
        step = deriver.steps[step_index]
        kind = step[_STEP_KIND]
        field_index = step[_STEP_FIELD_INDEX]
        source_field_indices = step[
            _STEP_FIRST_SOURCE : _STEP_FIRST_SOURCE + step[_STEP_SOURCE_COUNT]
        ]
        for row in range(first_row, entry_ranges.shape[1] - 1):
            if kind == REQUIRE:
                start, _ = _get_entry_range(entry_ranges, field_index, row)
                if buffer.keys[start] == MISSING_KEY and row >= 0 and not deriver.is_lenient:
                    return 0, _REQUIRED_VALUE_MISSING, row, field_index
            elif row < 0 or _has_any_source(entry_ranges, source_field_indices, row):
                end_or_error = _derive_row(
                    deriver,
                    kind,
                    field_index,
                    source_field_indices,
                    row,
                    buffer,
                    entry_ranges,
                    entry_count,
                )
                if end_or_error < 0:
                    return 0, -end_or_error, row, field_index
                entry_ranges[field_index, 1 + row, 0] = entry_count
                entry_ranges[field_index, 1 + row, 1] = end_or_error
                entry_count = end_or_error
    return entry_count, _OK, 0, 0


@inline_kernel
def _has_any_source(entry_ranges: Int32Array, source_field_indices: Int64Array, row: int) -> bool:
    """Return whether `row` itself has an entry in any of the source fields."""
    has_entry = False
    for source_field_index in source_field_indices:
        has_entry |= entry_ranges[source_field_index, 1 + row, 1] > 0
    return has_entry


@inline_kernel
def _get_entry_range(entry_ranges: Int32Array, field_index: int, row: int) -> tuple[int, int]:
    """Return the range of the row's entries in a field, or the context's if the row has none."""
    index = 1 + row if entry_ranges[field_index, 1 + row, 1] else 0
    return entry_ranges[field_index, index, 0], entry_ranges[field_index, index, 1]


@inline_kernel
def _get_single_key(
    buffer: SparseFeatures, entry_ranges: Int32Array, field_index: int, row: int
) -> np.uint64:
    """Return the row's (or else the context's) key in a field, or `MISSING_KEY` if multi-valued."""
    start, end = _get_entry_range(entry_ranges, field_index, row)
    return np.uint64(buffer.keys[start] if end == start + 1 else MISSING_KEY)


@inline_kernel
def _derive_row(
    deriver: FeatureDeriver,
    kind: int,
    field_index: int,
    source_field_indices: Int64Array,
    row: int,
    buffer: SparseFeatures,
    entry_ranges: Int32Array,
    entry_count: int,
) -> int:
    """Append the entries that one step derives for one row to `buffer`.

    Return the new `entry_count`, or a negated error code.
    """
    if entry_count == len(buffer.keys):
        return -_BUFFER_FULL
    if kind == CROSS:
        return _derive_cross(
            deriver.is_lenient,
            field_index,
            source_field_indices,
            row,
            buffer,
            entry_ranges,
            entry_count,
        )
    key = _get_single_key(buffer, entry_ranges, source_field_indices[0], row)
    value = 1.0
    if kind in (JOIN, COUNT, LIKELIHOOD):
        table = deriver.tables if kind == JOIN else deriver.statistics
        # The sources of a likelihood are group keys, from most to least specific, and the first
        # one that has a record is used. A join or a count looks up only its first source.
        for source_field_index in source_field_indices[
            : len(source_field_indices) if kind == LIKELIHOOD else 1
        ]:
            source_key = _get_single_key(buffer, entry_ranges, source_field_index, row)
            start, end = find_record_range(table, field_index, source_key)
            if entry_count + end - start > len(buffer.keys):
                return -_BUFFER_FULL
            for index in range(start, end):
                entry_count = write_entry(
                    buffer, entry_count, row, field_index, table.keys[index], table.values[index]
                )
            if start < end:
                return entry_count
        # Without a record, a join yields a missing value, a count is 0, and a likelihood has x = 0.
        key = MISSING_KEY if kind == JOIN else PRESENT_KEY
        value = 0.0 if kind == LIKELIHOOD else 1.0
    elif kind == GROUP:
        key = _hash_group(source_field_indices, row, buffer, entry_ranges)
    elif kind == REAL and key != MISSING_KEY:
        start, end = find_record_range(deriver.statistics, field_index, PRESENT_KEY)
        value = _standardize_key(key, deriver.statistics.keys[start:end])
        key = PRESENT_KEY
    elif kind != SINGLE_VALUE and key != MISSING_KEY:  # HOUR, WEEKDAY or DAY
        key = _hash_time_part(kind, key)
    return write_entry(buffer, entry_count, row, field_index, key, value)


@inline_kernel
def _hash_time_part(kind: int, timestamp_key: np.uint64) -> np.uint64:
    """Return the key of a time's hour of day, weekday or date, in UTC, as `kind` selects."""
    epoch_hours = decode_timestamp(timestamp_key) // MICROSECONDS_PER_HOUR
    epoch_days = epoch_hours // 24
    if kind == HOUR:
        time_part = epoch_hours % 24
    elif kind == WEEKDAY:
        time_part = (epoch_days + _EPOCH_WEEKDAY) % 7
    else:
        time_part = epoch_days
    return splitmix64(np.uint64(time_part) + GOLDEN_GAMMA) | NONZERO_BIT


@inline_kernel
def _derive_cross(
    is_lenient: bool,
    field_index: int,
    source_field_indices: Int64Array,
    row: int,
    buffer: SparseFeatures,
    entry_ranges: Int32Array,
    entry_count: int,
) -> int:
    """Append the Cartesian product of the source fields' entries to `buffer`.

    With `is_lenient`, a product of more than `MAX_VALUES` combinations becomes one missing value.
    Return the new `entry_count`, or a negated error code.
    """
    combination_count = 1
    for source_field_index in source_field_indices:
        start, end = _get_entry_range(entry_ranges, source_field_index, row)
        combination_count = min(combination_count * (end - start), MAX_VALUES + 1)
    if combination_count > MAX_VALUES:
        if is_lenient:
            return write_entry(buffer, entry_count, row, field_index, MISSING_KEY, 1.0)
        return -_CROSS_TOO_LARGE
    if entry_count + combination_count > len(buffer.keys):
        return -_BUFFER_FULL

    for combination_index in range(combination_count):
        key = GOLDEN_GAMMA
        value = 1.0
        remaining_digits = combination_index  # A mixed-radix number with one digit per source.
        for source_field_index in source_field_indices:
            start, end = _get_entry_range(entry_ranges, source_field_index, row)
            entry_index = start
            if end > start + 1:
                entry_index = start + remaining_digits % (end - start)
                remaining_digits = remaining_digits // (end - start)
            key = splitmix64(key + buffer.keys[entry_index])
            value = value * buffer.values[entry_index]
        entry_count = write_entry(buffer, entry_count, row, field_index, key | NONZERO_BIT, value)
    return entry_count


@inline_kernel
def _hash_group(
    source_field_indices: Int64Array, row: int, buffer: SparseFeatures, entry_ranges: Int32Array
) -> np.uint64:
    """Hash all values of the sources into one key, ignoring the order within each field."""
    key = GOLDEN_GAMMA
    for source_field_index in source_field_indices:
        start, end = _get_entry_range(entry_ranges, source_field_index, row)
        for entry_index in range(start, end):
            key += splitmix64(buffer.keys[entry_index])
        key = splitmix64(key)
    return key | NONZERO_BIT


@inline_kernel
def _standardize_key(key: np.uint64, quantile_keys: UInt64Array) -> float:
    """Standardize one key as `standardize_keys` describes. Return 0 if there are no quantiles."""
    if len(quantile_keys) < _QUANTILE_COUNT:
        return 0.0
    scale = (
        decode_number(quantile_keys[_HIGH_QUANTILE]) - decode_number(quantile_keys[_LOW_QUANTILE])
    ) / 2
    value = (decode_number(key) - decode_number(quantile_keys[_MEDIAN])) / (scale or 1.0)
    return min(max(value, -MAX_STANDARDIZED_VALUE), MAX_STANDARDIZED_VALUE)


@kernel
def standardize_keys(keys: UInt64Array, quantile_keys: UInt64Array) -> Float32Array:
    """Compute the feature values x of a `real` field, clipped to ±`MAX_STANDARDIZED_VALUE`.

    x = (number - median) / scale, where scale = (99% quantile - 1% quantile) / 2, or 1 if those
    two quantiles are equal.

    Args:
        keys: The keys of the numbers.
        quantile_keys: The keys of the 1%, 50% and 99% quantiles of the training values.

    Returns:
        One feature value for each key.
    """
    values = np.empty(len(keys), np.float32)
    for index, key in enumerate(keys):
        values[index] = _standardize_key(key, quantile_keys)
    return values
