"""Assign rows to slices: the most frequent values of a field, or ranges of its numbers.

Slicing takes two passes over a dataset. The first calls `count_values` for each batch, and then
`select_slice_keys`. The second calls `assign_slices` for each batch. A row with several values
can belong to several slices, so its slices are stored as the bits of a mask. The pooled slice has
the rows that belong to no other slice.

A key is the 64-bit encoding of a value. A slicer is binned if its slices are ranges of numbers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bayesctr_common.array_types import BoolArray, Float32Array, UInt64Array
from bayesctr_featurestore.batches.batch import Batch
from bayesctr_trainer.evaluation import quantile_bins
from bayesctr_trainer.evaluation.slicers import Slicer

MAX_SLICE_COUNT = 12
"""The maximum number of slices besides the pooled one. Each needs one of a mask's 16 bits."""

_MAX_KEYS_PER_BATCH = 1000
"""The maximum number of keys that `count_values` returns for a slicer that is not binned.

The limit bounds the memory use, and makes the counts over the whole dataset approximate.
"""

type SliceMasks = NDArray[np.uint16]


class BatchSlices(NamedTuple):
    """The slices of the rows of one batch.

    Attributes:
        masks: The bit mask of each row, as in `Slicing`.
        names_by_bit: The name of each slice that occurs in the batch, by its bit index. For a
            binned slicer, it has the names of all slices.
    """

    masks: SliceMasks
    names_by_bit: dict[int, str | None]


class Slicing(NamedTuple):
    """The slices of all rows of a dataset, by one field or column.

    Attributes:
        name: The name of the field or column.
        values: The value or range of each slice, as text. None is the missing value.
        masks: For each row, a mask in which bit i means that the row has `values[i]`. The rows
            with no bit set form the pooled slice.
    """

    name: str
    values: list[str | None]
    masks: SliceMasks

    @classmethod
    def from_batches(cls, name: str, batch_slices: Sequence[BatchSlices]) -> Slicing:
        """Concatenate the slices of all batches.

        If a value has several spellings, such as `true` and `1`, the first occurrence names its
        slice.

        Args:
            name: The name of the field or column.
            batch_slices: The result of `assign_slices` for each batch, in row order.
        """
        names_by_bit: dict[int, str | None] = {}
        for _, batch_names_by_bit in batch_slices:
            names_by_bit = batch_names_by_bit | names_by_bit
        values = [names_by_bit[bit] for bit in sorted(names_by_bit)]
        return cls(name, values, np.concatenate([masks for masks, _ in batch_slices]))


def count_values(slicer: Slicer, batch: Batch, weights: Float32Array) -> pl.DataFrame:
    """Count the impressions by value in one batch.

    Args:
        slicer: Extracts the values.
        batch: The rows.
        weights: The number of impressions that each row represents.

    Returns:
        The columns `key` and `impressions`: the most frequent keys, or a quantile sketch if the
        slicer is binned.
    """
    row_indices, keys = slicer.compute_keys(batch)
    if slicer.is_binned:
        return quantile_bins.build_quantile_sketch(keys, weights[row_indices])
    counts = pl.DataFrame({"key": keys, "impressions": weights[row_indices].astype(np.float64)})
    return _select_top_keys(counts, _MAX_KEYS_PER_BATCH)


def select_slice_keys(
    slicer: Slicer, batch_counts: Sequence[pl.DataFrame], max_slice_count: int
) -> UInt64Array:
    """Return the most frequent keys of a dataset, or the bin edges if the slicer is binned.

    Args:
        slicer: The slicer that was passed to `count_values`.
        batch_counts: The result of `count_values` for each batch.
        max_slice_count: The maximum number of values or bins.
    """
    if slicer.is_binned:
        return quantile_bins.compute_bin_edges(batch_counts, max_slice_count)
    return _select_top_keys(pl.concat(batch_counts), max_slice_count)["key"].to_numpy()


def assign_slices(slicer: Slicer, slice_keys: UInt64Array, batch: Batch) -> BatchSlices:
    """Find the slices to which each row of a batch belongs.

    Args:
        slicer: Extracts the values.
        slice_keys: The result of `select_slice_keys`.
        batch: The rows.
    """
    row_indices, keys = slicer.compute_keys(batch)
    masks = np.zeros(len(batch), np.uint16)
    if slicer.is_binned:
        bin_indices = quantile_bins.find_bin_indices(keys, slice_keys)
        np.bitwise_or.at(masks, row_indices, (1 << bin_indices).astype(np.uint16))
        return BatchSlices(masks, dict(enumerate(quantile_bins.format_bin_names(slice_keys))))
    names_by_bit = {}
    for bit_index, key in enumerate(slice_keys):
        matching_row_indices = row_indices[keys == key]
        if len(matching_row_indices):
            masks[matching_row_indices] |= 1 << bit_index
            names_by_bit[bit_index] = slicer.format_slice_name(
                batch, int(matching_row_indices[0]), key
            )
    return BatchSlices(masks, names_by_bit)


def get_slice_memberships(masks: SliceMasks, value_count: int) -> list[BoolArray]:
    """Expand bit masks into one boolean array per slice, with the pooled slice last.

    Args:
        masks: Bit masks, as in `Slicing`.
        value_count: The number of slices besides the pooled one.
    """
    return [*((masks & (1 << bit)) > 0 for bit in range(value_count)), masks == 0]


def _select_top_keys(counts: pl.DataFrame, key_count: int) -> pl.DataFrame:
    """Sum the impressions by key, and return the `key_count` largest sums in descending order.

    Ties are broken by key, so that the result is deterministic.
    """
    sort_columns = ["impressions", "key"]
    totals = counts.group_by("key").sum()
    return totals.top_k(key_count, by=sort_columns).sort(sort_columns, descending=True)
