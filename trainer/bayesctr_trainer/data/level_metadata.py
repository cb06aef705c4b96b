"""Gather the impression count, block and value scale of every level on the root process.

The *root* process builds the model. A *block* is a set of levels that never occur in the same row.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int32Array, Int64Array
from bayesctr_featurestore.encoding.vocabulary import Vocabulary
from bayesctr_featurestore.fitting.column_builder import FieldLevels
from bayesctr_trainer.data.blocks import Block


class LevelMetadata(NamedTuple):
    """Metadata of all levels, in arrays indexed by level id. Only the root process fills them.

    Level ids are consecutive within a field. A field's last id is that of its *pooled* level, which
    the values of a single-valued field share if they occur only once.

    Attributes:
        fields: The keys and bin edges of each field's levels.
        impression_counts: Impressions of each level in the full dataset.
        block_indices: Index of each level's block, or 0 for a level without rows.
        value_scales: Divisor that was applied to each level's feature values x.
        value_moments: Each level's sums of the scaled x and of its square, over all impressions,
            shape (levels, 2).
    """

    fields: Sequence[FieldLevels]
    impression_counts: Int64Array
    block_indices: Int32Array
    value_scales: Float32Array
    value_moments: Float32Array

    @classmethod
    def from_blocks(cls, fields: Sequence[FieldLevels], blocks: Sequence[Block]) -> LevelMetadata:
        """Gather the metadata on the root process. All processes must call this together.

        Args:
            fields: The levels of each field of the spec.
            blocks: This process's part of every block.

        Returns:
            The metadata. Its arrays are empty on every process except the root.
        """
        is_root = blocks[0].ownership.communicator.is_root
        # `FieldLevels.level_count` excludes the pooled level, so add 1.
        level_count = sum(field.level_count + 1 for field in fields) if is_root else 0
        impression_counts = np.zeros(level_count, np.int64)
        block_indices = np.zeros(level_count, np.int32)
        value_scales = np.ones(level_count, np.float32)
        value_moments = np.zeros((level_count, 2), np.float32)
        for block_index, block in enumerate(blocks):
            level_ids = gather_level_values(block, block.level_ids)
            impression_counts[level_ids] = gather_level_values(block, block.impression_counts)
            block_indices[level_ids] = block_index
            if block.value_scales is None or block.value_moments is None:
                value_moments[level_ids] = impression_counts[level_ids, None]  # Every x is 1.
            else:
                value_scales[level_ids] = gather_level_values(block, block.value_scales)
                value_moments[level_ids] = gather_level_values(block, block.value_moments)
        return cls(
            fields=fields,
            impression_counts=impression_counts,
            block_indices=block_indices,
            value_scales=value_scales,
            value_moments=value_moments,
        )

    @property
    def level_count(self) -> int:
        """The number of levels, pooled ones included. It is 0 except on the root process."""
        return len(self.impression_counts)

    def get_field_slices(self) -> list[slice]:
        """Return the range of level ids of each field, including its pooled level."""
        field_ends = np.cumsum([field.level_count + 1 for field in self.fields])
        return [slice(start, stop) for start, stop in pairwise([0, *field_ends.tolist()])]

    def get_pooled_level_ids(self) -> Int64Array:
        """Return the id of each field's pooled level."""
        return np.array([field_slice.stop - 1 for field_slice in self.get_field_slices()])

    def get_retained_level_ids(self, is_pruned: BoolArray) -> Int64Array:
        """List the levels that the model stores for individual values or bins.

        The model does not store the pooled levels, but derives its fallback levels from them.

        Args:
            is_pruned: True for each level id to omit.

        Returns:
            The ids of the levels that are neither pruned nor pooled, in ascending order.
        """
        unpruned_ids = np.flatnonzero(~is_pruned)
        return np.setdiff1d(unpruned_ids, self.get_pooled_level_ids(), assume_unique=True)

    def build_vocabulary(self, is_pruned: BoolArray) -> Vocabulary:
        """Build the table that maps the key of a field's value to its level in the model.

        Args:
            is_pruned: True for each level id to omit.

        Returns:
            The vocabulary of the levels that `get_retained_level_ids` lists.
        """
        keys_by_field = [
            field.keys[~is_pruned[field_slice][:-1]]  # The pooled level has no key.
            for field, field_slice in zip(self.fields, self.get_field_slices(), strict=True)
        ]
        return Vocabulary.from_keys(keys_by_field, [field.bin_edges for field in self.fields])


def gather_level_values(block: Block, level_values: np.ndarray) -> np.ndarray:
    """Gather per-level data on the root process. All processes must call this together.

    Each level's item is sent only by its owner: the process that samples its parameters.

    Args:
        block: This process's part of the block.
        level_values: An item for each of `block.level_ids`, along the first axis.

    Returns:
        On the root process, an item for every level of the block, in the same order in every
        call. On other processes, an empty array.
    """
    ownership = block.ownership
    return np.concatenate(ownership.communicator.gather(level_values[: ownership.owned_count]))
