"""Infer from a sample of rows which fields a column provides, or why it must be excluded."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from bayesctr_common.array_types import BoolArray, Float64Array, Int64Array
from bayesctr_common.errors import InputError, quote_value
from bayesctr_common.timestamps import MICROSECONDS_PER_DAY, MICROSECONDS_PER_HOUR
from bayesctr_featurestore.batches.batch import Batch, is_list_type
from bayesctr_featurestore.batches.dataframes import parse_floats
from bayesctr_featurestore.batches.timestamps import parse_timestamp_column
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY, NOT_AVAILABLE_TOKENS
from bayesctr_featurestore.spec.schema import Field
from bayesctr_featurestore.spec_inference.column_names import (
    LABEL_COLUMN_NAMES,
    is_id_name,
    is_index_name,
    is_post_bid_name,
    is_time_name,
    normalize_column_name,
)
from bayesctr_featurestore.spec_inference.leakage import detect_leakage

TRUE_CTR_COLUMN = "true_ctr"
"""The column in which a simulated click log has each row's true click probability."""

_MAX_LOW_CARDINALITY = 32
"""The maximum distinct count of a low-cardinality column, which is never a `number` or a row id."""
_MIN_DISTINCT_HOURS = 12
"""The number of distinct hours of the day that a time column needs to provide an hour field."""
_MIN_DISTINCT_WEEKDAYS = 5
"""The number of distinct weekdays that a time column needs to provide a weekday field."""
_MIN_DATE_FRACTION = 0.9
"""The fraction of `_DATE_PATTERN` matches above which a column of unparsable times is excluded."""
_MIN_NUMBER_FRACTION = 0.99
"""The fraction of values that must be numbers for a column of decimals to count as numeric."""
_MAX_DISTINCT_FRACTION = 0.99
"""The ratio of distinct values to rows above which a high-cardinality column is a row id."""
_MIN_SEPARATOR_FRACTION = 0.1
"""The fraction of non-missing cells with a separator above which a column may be multi-valued."""

# `_is_quantity` uses the following constants to distinguish quantities from ids in a column of
# integers. A pair is two distinct values of the column that are adjacent in sorted order.
_MIN_ROWS_PER_PAIR = 20
"""The minimum sum of a pair's two row counts for the pair to be tested."""
_MAX_COUNT_Z_SCORE = 3
"""The z-score above which the difference between a pair's two row counts is significant."""
_MAX_COUNT_RATIO = 1.5
"""The ratio of a pair's row counts above which a significant difference makes the pair uneven."""
_MAX_UNEVEN_PAIR_FRACTION = 0.25
"""The fraction of uneven pairs, among the tested pairs, above which the integers are ids."""
_MAX_PAIR_CHI_SQUARED = 9
"""The cap on the chi-squared statistic of a pair's click rates, to limit the effect of outliers."""
_MAX_MEAN_CHI_SQUARED = 1.2
"""The bound on the pairs' mean chi-squared statistic. Integers significantly above it are ids.

Equal click rates give a mean of 1. The margin above 1 allows for a gradual trend in the click rate.
"""
_MIN_CLICK_VARIANCE = 1e-9
"""Prevents a division by zero if all rows have the same label."""

_DATE_PATTERN = (
    r"(?i)^(\d\d?[-/.]\d\d?[-/.](19|20)\d\d|(19|20)\d\d[-/]\d\d?[-/]\d\d?|\d\d?/\d\d?/\d\d"
    r"|(\d\d?[ -])?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*( \d\d?,)?[ -]\d{4})"
    r"([ T,]|$)"
)
_ISO_DATE_PATTERN = r"^\d{4}-\d\d-\d\d([ T]\d\d|$)"
_CURRENCY_OR_PERCENT_PATTERN = r"^(-?\p{Sc} ?-?[\d.,]+|-?[\d.,]+\s?[\p{Sc}%])$"
_DECIMAL_COMMA_PATTERN = r"^-?[\d.]+(,\d+)?$"
_NUMERIC_ID_PATTERN = r"^0\d|^\d{15,}$"
"""Matches a number with a leading zero or at least 15 digits, which indicates an id."""


class ColumnInference(NamedTuple):
    """The result of inference for one column.

    Attributes:
        fields: The fields that the column provides. Empty if it is excluded.
        exclusion_reason: Why the column is excluded, for the user. Empty if it has fields.
    """

    fields: list[Field]
    exclusion_reason: str = ""


def is_binary_column(sample: Batch, name: str) -> bool:
    """Return whether every value of a column is a valid label: 0, 1, -1, true or false.

    Args:
        sample: Rows from `sample_rows`.
        name: The exact name of one of the sample's columns.
    """
    if not _has_string_type(sample, name):
        return False
    return bool(np.logical_or.reduce(sample.get_label_masks(name)).all())


def infer_fields(sample: Batch, name: str, clicks: BoolArray | None) -> ColumnInference:
    """Infer the fields of a column from its name and its values.

    Args:
        sample: Rows from `sample_rows`.
        name: The exact name of one of the sample's columns.
        clicks: The label of each sampled row. None skips the tests that need labels, as for an
            entity table or aggregated rows.

    Raises:
        InputError: If the column's commas could be either decimal marks or separators.
    """
    if name == TRUE_CTR_COLUMN:
        return _exclude_column("the simulator's true click probability")
    if is_index_name(name):
        return _exclude_column("an index column")
    if normalize_column_name(name) in LABEL_COLUMN_NAMES and is_binary_column(sample, name):
        return _exclude_column("a second label column, which is not known at bid time")
    if is_post_bid_name(name):
        return _exclude_column("the name indicates a value that is not known at bid time")
    if _has_string_type(sample, name):
        return _infer_scalar_fields(sample, name, clicks)
    return _infer_list_fields(sample, name, clicks)


def _exclude_column(reason: str) -> ColumnInference:
    """Return the result for a column that provides no fields."""
    return ColumnInference(fields=[], exclusion_reason=reason)


def _has_string_type(sample: Batch, name: str) -> bool:
    """Return whether a column holds strings. `sample_rows` casts numbers and times to strings."""
    return bool(sample.table.schema.field(name).type == pa.large_string())


def _infer_list_fields(sample: Batch, name: str, clicks: BoolArray | None) -> ColumnInference:
    """Infer a multi-valued `category` field for a column that holds lists of scalars.

    The column is excluded if it has any other type, or if it leaks the label.
    """
    column = sample.get_column(name)
    if not is_list_type(column.type) or pa.types.is_nested(column.type.value_type):
        return _exclude_column(f"unsupported type {column.type}")
    list_hashes = pl.Series(column).list.join(",").fill_null("").hash().to_numpy()
    nan_numbers = np.full(len(list_hashes), np.nan)  # A list has no numeric value.
    if clicks is not None and (reason := detect_leakage(list_hashes, nan_numbers, clicks)):
        return _exclude_column(reason)
    return ColumnInference([Field(name, "category")])


def _infer_scalar_fields(sample: Batch, name: str, clicks: BoolArray | None) -> ColumnInference:
    """Infer the fields of a column of strings. The first of these cases that matches applies:

    1. A constant, or a column that leaks the label, is excluded.
    2. Times provide an hour field, a weekday field or both, or are excluded.
    3. Numbers with a currency or percent sign are excluded.
    4. Values with a separator, such as "a|b", are a multi-valued `category`.
    5. Decimals are a `number`.
    6. A row id, whose values are nearly all distinct, is excluded.
    7. Integers that are a quantity are a `number`.
    8. Any other column is a `category`.

    Cases 3 and 5 to 7 require more than `_MAX_LOW_CARDINALITY` distinct values. Cases 5 and 7 do
    not apply if the column's name or number format indicates an id.
    """
    keys = sample.compute_keys(name)
    texts = pl.Series(sample.get_column(name)).str.strip_chars()
    if (keys == keys[0]).all():
        return _exclude_column("constant in the sampled rows")
    numbers = parse_floats(texts)
    # `NOT_AVAILABLE_TOKENS` are strings such as "NA", which count as missing values here.
    is_not_available = texts.is_in(NOT_AVAILABLE_TOKENS).fill_null(True).to_numpy()
    is_present = (keys != MISSING_KEY) & ~is_not_available
    if clicks is not None and (
        reason := detect_leakage(np.where(is_present, keys, MISSING_KEY), numbers, clicks)
    ):
        return _exclude_column(reason)

    # The remaining tests ignore missing values.
    texts = texts.filter(is_present)
    numbers = numbers[is_present]
    distinct_count = len(np.unique(keys[is_present]))
    is_high_cardinality = distinct_count > _MAX_LOW_CARDINALITY
    # If the first value is a number, try to parse times only if the column's name indicates a time.
    may_be_time = len(texts) > 0 and (is_time_name(name) or not np.isfinite(numbers[0]))
    if may_be_time and (inference := _infer_time_fields(sample, name, is_present, texts)):
        return inference
    if is_high_cardinality and texts.str.contains(_CURRENCY_OR_PERCENT_PATTERN).all():
        example = quote_value(texts[0])
        return _exclude_column(f"numbers with a unit, such as {example}: remove the unit")
    if is_high_cardinality:
        _reject_ambiguous_commas(sample.source, name, texts)
    if separator := _detect_separator(texts, distinct_count):
        return ColumnInference([Field(name, "category", separator)])

    is_id = is_id_name(name) or texts.str.contains(_NUMERIC_ID_PATTERN).any()
    may_be_number = is_high_cardinality and not is_id
    finite_numbers = numbers[np.isfinite(numbers)]
    # A decimal column with rare non-numeric values is still a number field, so that the encoder
    # raises an error that locates them. The `- 1` allows one such value in a small sample.
    is_nearly_numeric = len(finite_numbers) >= _MIN_NUMBER_FRACTION * len(numbers) - 1
    if may_be_number and is_nearly_numeric and (finite_numbers % 1).any():  # Not all integers.
        return ColumnInference([Field(name, "number")])
    if is_high_cardinality and distinct_count > _MAX_DISTINCT_FRACTION * len(keys):
        return _exclude_column("nearly all sampled values are distinct, like a row id")
    if may_be_number and len(finite_numbers) == len(numbers):
        # Without labels, use all non-clicks, so that only the frequencies of the values matter.
        present_clicks = np.zeros(len(numbers), bool) if clicks is None else clicks[is_present]
        if _is_quantity(numbers, present_clicks):
            return ColumnInference([Field(name, "number")])
    return ColumnInference([Field(name, "category")])


def _infer_time_fields(
    sample: Batch, name: str, is_present: BoolArray, present_texts: pl.Series
) -> ColumnInference | None:
    """Infer the fields of a column of times, or return None if it does not hold times."""
    single_column = replace(sample, table=sample.table.select([name]))
    timestamps = parse_timestamp_column(single_column.take_rows(np.flatnonzero(is_present)), name)
    if timestamps is not None:
        if fields := _create_time_fields(name, timestamps):
            return ColumnInference(fields)
        return _exclude_column("times with too few distinct hours and weekdays")
    if present_texts.str.contains(_DATE_PATTERN).sum() > _MIN_DATE_FRACTION * len(present_texts):
        non_iso_texts = present_texts.filter(~present_texts.str.contains(_ISO_DATE_PATTERN))
        example = f", such as {quote_value(non_iso_texts[0])}" if len(non_iso_texts) else ""
        return _exclude_column(f"times that cannot be parsed{example}: save them as ISO 8601")
    return None


def _create_time_fields(name: str, timestamps: Int64Array) -> list[Field]:
    """Create an hour field, a weekday field, both or neither for the time column `name`.

    The hour field needs `_MIN_DISTINCT_HOURS` distinct hours in `timestamps`, and the weekday field
    needs `_MIN_DISTINCT_WEEKDAYS` distinct weekdays. With fewer, many requests would have a value
    that does not occur in the training data.
    """
    fields = []
    if len(np.unique(timestamps // MICROSECONDS_PER_HOUR % 24)) >= _MIN_DISTINCT_HOURS:
        fields.append(Field(f"{name}_hour", "hour", of=(name,)))
    if len(np.unique(timestamps // MICROSECONDS_PER_DAY % 7)) >= _MIN_DISTINCT_WEEKDAYS:
        fields.append(Field(f"{name}_weekday", "weekday", of=(name,)))
    return fields


def _reject_ambiguous_commas(source: str, name: str, texts: pl.Series) -> None:
    """Raise an error for a column of values such as 1,5, which could be decimals or pairs."""
    has_comma = texts.str.contains(",")
    if texts.str.contains(_DECIMAL_COMMA_PATTERN).all() and has_comma.any():
        example = quote_value(texts.filter(has_comma)[0])
        raise InputError(
            f"{source}: {name} has values such as {example}, in which the comma could be a decimal "
            "mark or a separator. Save numbers with decimal points, or define the field in --spec."
        )


def _detect_separator(texts: pl.Series, distinct_count: int) -> str:
    """Return the separator of a multi-valued column, or "" if the column is single-valued.

    The separator must occur in more than `_MIN_SEPARATOR_FRACTION` of `texts`. Splitting at it must
    also give fewer than `distinct_count / 2` distinct values, where `distinct_count` is the number
    of distinct values before splitting.
    """
    for separator in ",|;":
        if texts.str.contains(separator, literal=True).sum() > _MIN_SEPARATOR_FRACTION * len(texts):
            values = texts.unique().str.split(separator).explode()
            if values.n_unique() < distinct_count / 2:
                return separator
    return ""


def _is_quantity(numbers: Float64Array, clicks: BoolArray) -> bool:
    """Return whether integers are a quantity, such as an age, rather than ids.

    In sorted order, adjacent values of a quantity have similar frequencies and click rates, whereas
    adjacent ids are unrelated. Both the frequencies and the click rates are compared, in the pairs
    of adjacent values that have at least `_MIN_ROWS_PER_PAIR` rows. With no such pair, the result
    is True.
    """
    _, value_indices, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    click_rates = np.bincount(value_indices, clicks) / counts
    # The row counts of the lower and of the upper value in each pair of adjacent values.
    lower_counts, upper_counts = counts[:-1], counts[1:]
    is_testable = lower_counts + upper_counts >= _MIN_ROWS_PER_PAIR
    if not is_testable.any():
        return True

    count_z_scores = np.abs(lower_counts - upper_counts) / np.sqrt(lower_counts + upper_counts)
    larger_counts = np.maximum(lower_counts, upper_counts)
    smaller_counts = np.minimum(lower_counts, upper_counts)
    is_significant = count_z_scores > _MAX_COUNT_Z_SCORE
    is_uneven = is_significant & (larger_counts > _MAX_COUNT_RATIO * smaller_counts)
    frequencies_differ = is_uneven[is_testable].mean() > _MAX_UNEVEN_PAIR_FRACTION

    rate_variances = max(clicks.var(), _MIN_CLICK_VARIANCE) * (1 / lower_counts + 1 / upper_counts)
    chi_squared = np.minimum(np.diff(click_rates) ** 2 / rate_variances, _MAX_PAIR_CHI_SQUARED)
    chi_squared = chi_squared[is_testable]
    # Each statistic adds a variance of about 3: 2 by itself, and 1 from its covariance with the
    # two overlapping pairs. Allow three standard errors for sampling noise.
    standard_error = np.sqrt(3 / len(chi_squared))
    click_rates_differ = chi_squared.mean() > _MAX_MEAN_CHI_SQUARED + 3 * standard_error
    return not (frequencies_differ or click_rates_differ)
