"""Define the encoded training rows that one process holds."""

from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int64Array, UInt64Array
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_trainer.data.blocks import Block

_LOG_ODDS_PSEUDOCOUNT = 0.5
"""Added to the click and non-click counts, so that the log-odds are always finite."""


class TrainingSet(NamedTuple):
    """The training rows of one process. Every array has one item for each row.

    Attributes:
        communicator: Connection to the processes that hold the other rows.
        blocks: The features, grouped into sets of levels that never occur in the same row.
        clicks: The labels.
        offsets: Constant added to each row's score, which corrects for negative sampling.
        row_keys: A distinct hash for each row, which seeds the row's random numbers.
        weights: The row weights: the number of impressions that each row represents, or None for
            one each. A row that is reserved for validation has a row weight of 0.
        sort_keys: Keys that sort the rows by time, or None if the preset does not need them.
    """

    communicator: Communicator
    blocks: list[Block]
    clicks: BoolArray
    offsets: Float32Array
    row_keys: UInt64Array
    weights: Float32Array | None = None
    sort_keys: UInt64Array | None = None

    @classmethod
    def from_blocks(
        cls,
        communicator: Communicator,
        blocks: list[Block],
        clicks: BoolArray,
        row_keys: UInt64Array,
        weights: Float32Array | None = None,
        negative_rate: float = 1,
    ) -> TrainingSet:
        """Create a training set in which every row has the offset -log(`negative_rate`).

        Args:
            communicator: Connection to the processes that hold the other rows.
            blocks: The features, grouped into sets of levels that never occur in the same row.
            clicks: The label of each row.
            row_keys: A distinct hash for each row, which seeds the row's random numbers.
            weights: Number of impressions that each row represents, or None for one each.
            negative_rate: Fraction of all non-clicks that was retained when the click log was
                written, or 1 if it was not downsampled.

        Returns:
            The training set, without sort keys.
        """
        return cls(
            communicator=communicator,
            blocks=blocks,
            clicks=clicks,
            offsets=np.broadcast_to(np.float32(-np.log(negative_rate)), len(clicks)),
            row_keys=row_keys,
            weights=weights,
        )

    @property
    def impression_counts(self) -> Float32Array:
        """The row `weights`, or a read-only array of ones if `weights` is None."""
        if self.weights is None:
            return np.broadcast_to(np.float32(1), len(self.clicks))
        return self.weights

    def compute_totals(self) -> tuple[float, float]:
        """Return the impression count and the click count, summed over all processes."""
        impression_count, click_count = self.communicator.all_reduce_sum(
            self.impression_counts.sum(dtype=np.float64),
            self.impression_counts.sum(dtype=np.float64, where=self.clicks),
        )
        return float(impression_count), float(click_count)

    def compute_row_order(self) -> Int64Array:
        """Return the indices of the rows with a positive row weight, sorted by `sort_keys`."""
        assert self.sort_keys is not None
        # NumPy uses radix sort for 16-bit integers, so split each 64-bit key into four digits.
        # `np.lexsort` sorts primarily by the last digit: the most significant, if little-endian.
        digits = self.sort_keys.view(np.uint16).reshape(-1, 4).T
        order: Int64Array = np.lexsort(digits)
        return order if self.weights is None else order[self.weights[order] > 0]

    def compute_log_odds(self) -> float:
        """Return the log-odds of a click over all processes, corrected for negative sampling."""
        # exp(offset) is 1 / negative rate, so for a non-click row the product estimates the
        # impression count before negative sampling.
        counts_before_sampling = np.exp(self.offsets) * self.impression_counts
        local_non_click_count = counts_before_sampling.sum(dtype=np.float64, where=~self.clicks)
        _, click_count = self.compute_totals()
        (non_click_count,) = self.communicator.all_reduce_sum(local_non_click_count)
        odds = (click_count + _LOG_ODDS_PSEUDOCOUNT) / (non_click_count + _LOG_ODDS_PSEUDOCOUNT)
        return float(np.log(odds))

    def select_rows(
        self, row_mask: BoolArray, negative_rate: Float32Array | float = 1.0
    ) -> TrainingSet:
        """Return a subset of the rows, with `offsets` that correct for the selection.

        By Bayes' rule, sampling non-clicks at the rate r adds -log(r) to the logit of every
        selected row, whether it is a click or not.

        Args:
            row_mask: True for each row to select.
            negative_rate: Probability of selecting a non-click divided by that of selecting a
                click. It is a scalar, or an array of the same length as `row_mask`.

        Returns:
            The selected rows. Their blocks have the same levels as before.
        """
        return TrainingSet(
            communicator=self.communicator,
            offsets=(self.offsets - np.log(negative_rate, dtype=np.float32))[row_mask],
            blocks=[block.select_rows(row_mask) for block in self.blocks],
            clicks=self.clicks[row_mask],
            row_keys=self.row_keys[row_mask],
            weights=None if self.weights is None else self.weights[row_mask],
            sort_keys=None if self.sort_keys is None else self.sort_keys[row_mask],
        )
