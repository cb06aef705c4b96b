"""Create small random training sets for testing the Gibbs sampler, without reading a dataset."""

import numpy as np

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_featurestore.fitting.column_builder import Column
from bayesctr_trainer.data.blocks import build_blocks
from bayesctr_trainer.data.training_set import TrainingSet


def create_mixed_training_set(rng, row_count, field_sizes, tag_count):
    """Create rows with single-valued fields, a multi-valued field, random labels and score offsets.

    Args:
        rng: Source of all random values.
        row_count: Number of rows, at least `tag_count` and each of `field_sizes`.
        field_sizes: Number of levels of each single-valued categorical field.
        tag_count: Number of levels (tags) of an additional multi-valued field. A row has any number
            of tags, including none, each with a random feature value from -1 to 1.

    Returns:
        A single-process `TrainingSet`, which has a dense block (one level in every row) for each
        single-valued field, and sparse blocks for the tags.
    """
    all_level_ids = np.arange(sum(field_sizes) + tag_count)
    *level_ids_by_field, tag_level_ids = np.split(all_level_ids, np.cumsum(field_sizes, dtype=int))
    # Each single-valued field uses its levels equally often, in random rows.
    columns = [
        Column(level_ids, rng.permutation(np.arange(row_count, dtype=np.int32) % len(level_ids)))
        for level_ids in level_ids_by_field
    ]

    has_tag = rng.random((row_count, tag_count)) < 0.4
    has_tag[-1, :2] = True  # At least two tags share a row, so they need separate blocks.
    has_tag[np.arange(tag_count), np.arange(tag_count)] = True  # Every tag has a row.
    row_indices, tag_indices = np.nonzero(has_tag)
    values = rng.uniform(-1, 1, len(row_indices)).astype(np.float32)
    columns.append(
        Column(tag_level_ids, level_indices=tag_indices, rows=row_indices.copy(), values=values)
    )

    communicator = Communicator()
    training_set = TrainingSet.from_blocks(
        communicator,
        blocks=[block for column in columns for block in build_blocks(communicator, column)],
        clicks=rng.random(row_count) < 0.3,
        row_keys=np.arange(row_count, dtype=np.uint64),
    )
    return training_set._replace(offsets=rng.normal(0, 0.5, row_count).astype(np.float32))


def get_all_parameters(chain):
    """Return the current weight and factors of every level, in the order of the chain's blocks.

    Args:
        chain: A single-process `Chain`.

    Returns:
        An array of float64, shape (levels, 1 + rank).
    """
    parameters_by_block = [chain.get_parameters(state) for state in chain.block_states]
    return np.concatenate(parameters_by_block).astype(np.float64)
