"""Detect label leakage: a column that is recorded after the bid and reveals the label.

The two classes are the clicks and the non-clicks.
"""

import numpy as np

from bayesctr_common.array_types import BoolArray, Float64Array, UInt64Array
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY

_SIGNIFICANCE_LEVEL = 1e-6
"""Significance level of the test that only clicks have a value."""
_MAX_VIOLATION_FRACTION = 0.01
"""Tolerance of the leakage tests.

Depending on the test, it is a fraction of the rows with a value, the minority class or the clicks.
"""
_CLICK_RATE_CAP = 0.1
"""The allowed false positive rate is `_MAX_VIOLATION_FRACTION * min(click_rate, this cap)`."""
_MIN_ROW_COUNT = 100
"""The number of rows needed to conclude that the value, or a threshold, determines the label."""
_MIN_ROWS_PER_CLASS = 5
"""With fewer clicks or fewer non-clicks than this, no leakage is reported."""
_MIN_ROWS_PER_VALUE = 3
"""A value in fewer rows is likely to occur in only one class by chance, so it is not evidence."""


def detect_leakage(keys: UInt64Array, numbers: Float64Array, is_click: BoolArray) -> str | None:
    """Test whether a column predicts the label almost perfectly.

    Args:
        keys: The key of each row's value, or `MISSING_KEY`, shape (row_count,).
        numbers: Each row's value as a number, or NaN, shape (row_count,).
        is_click: The label of each row, shape (row_count,).

    Returns:
        A description of the leak for the user, or None if there is no evidence of one.
    """
    if not _has_min_rows_per_class(is_click):
        return None
    click_rate = is_click.mean()
    click_count = int(is_click.sum())
    _, value_indices, rows_per_value = np.unique(keys, return_inverse=True, return_counts=True)
    clicks_per_value = np.bincount(value_indices, is_click)
    non_clicks_per_value = rows_per_value - clicks_per_value

    # Test whether only clicks have a value other than a placeholder, such as 0 for "no revenue".
    # The placeholder is the most frequent value among non-clicks. The second iteration treats the
    # missing value as a placeholder too.
    is_not_placeholder = value_indices != np.argmax(non_clicks_per_value)
    for has_value in (is_not_placeholder, is_not_placeholder & (keys != MISSING_KEY)):
        click_count_with_value = is_click[has_value].sum()
        has_only_clicks = click_count_with_value >= (1 - _MAX_VIOLATION_FRACTION) * has_value.sum()
        # The probability that `click_count_with_value` random rows are all clicks.
        p_value = click_rate**click_count_with_value
        if has_only_clicks and p_value < _SIGNIFICANCE_LEVEL:
            return "has a value only for clicks, so it leaks the label"

    # Test whether the value determines the label. A violation is a row in the minority class of its
    # value, or a row whose value occurs in fewer than `_MIN_ROWS_PER_VALUE` rows.
    violation_count = (
        np.minimum(clicks_per_value, non_clicks_per_value).sum()
        + rows_per_value[rows_per_value < _MIN_ROWS_PER_VALUE].sum()
    )
    minority_class_count = min(click_count, len(is_click) - click_count)
    if (
        violation_count <= _MAX_VIOLATION_FRACTION * minority_class_count
        and len(keys) >= _MIN_ROW_COUNT
    ):
        return "each value occurs only in clicks or only in non-clicks, so it leaks the label"

    is_number = np.isfinite(numbers)
    if _is_separated_by_threshold(numbers[is_number], is_click[is_number], click_rate):
        return "a numeric threshold separates clicks from non-clicks, so the column leaks the label"
    return None


def _is_separated_by_threshold(
    numbers: Float64Array, is_click: BoolArray, click_rate: float
) -> bool:
    """Return whether one threshold on `numbers` separates nearly all clicks from the non-clicks."""
    if len(is_click) < _MIN_ROW_COUNT or not _has_min_rows_per_class(is_click):
        return False
    # Scaling by `click_rate` keeps the number of false positives small relative to the click count.
    false_positive_rate = _MAX_VIOLATION_FRACTION * min(click_rate, _CLICK_RATE_CAP)
    for signed_numbers in (numbers, -numbers):  # The clicks may be above or below the threshold.
        threshold = np.quantile(signed_numbers[~is_click], 1 - false_positive_rate)
        if (signed_numbers[is_click] > threshold).mean() >= 1 - _MAX_VIOLATION_FRACTION:
            return True
    return False


def _has_min_rows_per_class(is_click: BoolArray) -> bool:
    """Return whether the clicks and the non-clicks each number at least `_MIN_ROWS_PER_CLASS`."""
    return bool(min(is_click.sum(), (~is_click).sum()) >= _MIN_ROWS_PER_CLASS)
