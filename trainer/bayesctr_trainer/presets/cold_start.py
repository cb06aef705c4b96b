"""Identify cold-start rows, for which an ensemble uses a separate set of stacking weights.

A *cold-start* row has an unseen value in a field whose *unseen rate*, the expected fraction of rows
with an unseen value, is low. The site typically has a low unseen rate, and the user id does not. In
serving, a row that lacks a field is a cold-start row too.
"""

import numpy as np

from bayesctr_common.array_types import BoolArray
from bayesctr_featurestore.fitting.column_builder import count_levels
from bayesctr_trainer.data.level_metadata import LevelMetadata
from bayesctr_trainer.data.training_set import TrainingSet

MAX_UNSEEN_RATE = 0.01
"""A field's unseen rate is low if it is below this fraction."""


def find_fields_with_low_unseen_rate(
    level_metadata: LevelMetadata, is_pruned: BoolArray
) -> BoolArray:
    """Find the fields whose unseen rate is below `MAX_UNSEEN_RATE`.

    By the Good-Turing estimate, the fraction of future rows with an unseen value equals the
    fraction of training rows whose value was seen once. Rows of a pruned level or of the pooled
    level (which rare values share) are counted too, because the model scores them as unseen.

    Args:
        level_metadata: The field and the impression count of every level.
        is_pruned: True for each level id that the model omits.

    Returns:
        True for each field with a low unseen rate.
    """
    impression_counts = level_metadata.impression_counts
    counts_as_unseen = is_pruned | (impression_counts == 1)
    counts_as_unseen[level_metadata.get_pooled_level_ids()] = True
    unseen_rates = [
        impression_counts[field_slice]
        @ counts_as_unseen[field_slice]
        / impression_counts[field_slice].sum()
        for field_slice in level_metadata.get_field_slices()
    ]
    return np.array(unseen_rates) < MAX_UNSEEN_RATE


def find_cold_start_rows(level_metadata: LevelMetadata, training_set: TrainingSet) -> BoolArray:
    """Find the rows that have an unseen value in a field with a low unseen rate.

    A value counts as unseen if its level occurs only in validation rows, or is the pooled level,
    which the field's rare values share.

    Args:
        level_metadata: The field and the impression count of every level.
        training_set: The rows, in which validation rows have a row weight of 0.

    Returns:
        True for each cold-start row.
    """
    has_low_unseen_rate = find_fields_with_low_unseen_rate(
        level_metadata, is_pruned=np.zeros(level_metadata.level_count, bool)
    )
    pooled_level_ids = level_metadata.get_pooled_level_ids()
    is_cold_start = np.zeros(len(training_set.clicks), bool)
    for block in training_set.blocks:
        # All levels of a block belong to one field.
        # The pooled level has the last id of its field, so the pooled ids delimit the fields.
        field_index = np.searchsorted(pooled_level_ids, block.level_ids[0])
        if has_low_unseen_rate[field_index]:
            training_level_indices = block.select_rows(
                training_set.impression_counts > 0
            ).level_indices
            row_counts = count_levels(training_level_indices, len(block.level_ids))
            is_unseen = (row_counts == 0) | np.isin(block.level_ids, pooled_level_ids)
            is_cold_start[block.row_selector] |= is_unseen[block.level_indices]
    return is_cold_start
