"""Divide the values of a numeric field into bins with about equal impression counts.

The functions work on keys: 64-bit encodings of the numbers, which preserve their order.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bayesctr_common.array_types import Float32Array, Float64Array, UInt64Array
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY, decode_numbers

_SKETCH_QUANTILE_COUNT = 200
"""The number of quantiles in a sketch, which summarizes the distribution of one batch."""
_MIN_ROUNDED_EDGE = 1e4
"""A bin edge of at least this magnitude is formatted as an integer with thousands separators."""


def compute_weighted_quantiles[Scalar: np.number](
    values: NDArray[Scalar], weights: Float32Array | Float64Array, fractions: Float64Array
) -> NDArray[Scalar]:
    """Return the smallest values at which the cumulative weight reaches each fraction of the total.

    Args:
        values: The observations, shape (row_count,). If there are none, the result is empty.
        weights: The weight of each observation, shape (row_count,).
        fractions: The cumulative fractions at which to take quantiles, each from 0 to 1.
    """
    if not len(values):
        return values
    quantiles = np.quantile(values, fractions, weights=weights, method="inverted_cdf")
    return np.asarray(quantiles, values.dtype)


def build_quantile_sketch(keys: UInt64Array, weights: Float32Array) -> pl.DataFrame:
    """Summarize the distribution of one batch by evenly spaced quantiles.

    Args:
        keys: The encoded numbers of the batch. Missing values are ignored.
        weights: The number of impressions for each key.

    Returns:
        The columns `key` (a quantile) and `impressions` (how many impressions it represents).
    """
    is_present = keys != MISSING_KEY
    present_weights = weights[is_present]
    fractions = (np.arange(_SKETCH_QUANTILE_COUNT) + 0.5) / _SKETCH_QUANTILE_COUNT
    quantile_keys = compute_weighted_quantiles(keys[is_present], present_weights, fractions)
    impression_counts = np.full(
        len(quantile_keys), present_weights.sum(dtype=float) / _SKETCH_QUANTILE_COUNT
    )
    return pl.DataFrame({"key": quantile_keys, "impressions": impression_counts})


def compute_bin_edges(sketches: Sequence[pl.DataFrame], max_bin_count: int) -> UInt64Array:
    """Return the inclusive upper edge of each bin except the last, as keys in ascending order.

    Args:
        sketches: The result of `build_quantile_sketch` for each batch.
        max_bin_count: The maximum number of bins. Repeated values can result in fewer bins.
    """
    sketch = pl.concat(sketches)
    fractions = np.arange(1, max_bin_count) / max_bin_count
    keys = sketch["key"].to_numpy()
    return np.unique(compute_weighted_quantiles(keys, sketch["impressions"].to_numpy(), fractions))


def find_bin_indices(keys: UInt64Array, edges: UInt64Array) -> np.ndarray:
    """Return each key's bin, as an index into the result of `format_bin_names`.

    Args:
        keys: Encoded numbers. `MISSING_KEY` gets the index that follows the last bin.
        edges: The result of `compute_bin_edges`.
    """
    return np.where(keys == MISSING_KEY, len(edges) + 1, np.searchsorted(edges, keys))


def format_bin_names(edges: UInt64Array) -> list[str | None]:
    """Return a name such as "≤ 2.5" for each bin, followed by None for the missing value.

    The last bin has a name such as "> 2.5", or "any" if it is the only bin.

    Args:
        edges: The result of `compute_bin_edges`.
    """
    edge_texts = [
        f"{number:,.0f}" if abs(number) >= _MIN_ROUNDED_EDGE else f"{number:.5g}"
        for number in decode_numbers(edges)
    ]
    last_name = f"> {edge_texts[-1]}" if edge_texts else "any"
    return [*(f"≤ {text}" for text in edge_texts), last_name, None]
