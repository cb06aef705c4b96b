"""Test how the levels of a multi-valued field are grouped into blocks.

A block is a set of levels of which no two occur in the same row.
"""

import numpy as np

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_featurestore.fitting.column_builder import Column
from bayesctr_trainer.data.blocks import build_blocks
from tests.support.data.training_sets import create_mixed_training_set


def test_build_blocks_separates_levels_that_share_a_row():
    blocks = create_mixed_training_set(
        np.random.default_rng(0), row_count=200, field_sizes=[], tag_count=12
    ).blocks
    # Each level is in exactly one block, and no block has two levels in the same row.
    assert sorted(np.concatenate([block.level_ids for block in blocks])) == list(range(12))
    assert all(len(set(block.row_indices)) == len(block.row_indices) for block in blocks)


def test_build_blocks_creates_one_block_per_position_when_positions_are_fixed():
    # Each of 300 rows lists three levels: one of 0-39, then one of 40-79, then one of 80-119.
    rng = np.random.default_rng(0)
    level_indices = (rng.integers(40, size=(300, 3)) + np.array([0, 40, 80])).ravel()
    row_indices = np.arange(300).repeat(3)
    level_ids = np.arange(120)
    column = Column(level_ids, level_indices, row_indices, values=np.ones(900, np.float32))
    level_ids_by_block = [sorted(block.level_ids) for block in build_blocks(Communicator(), column)]
    assert level_ids_by_block == level_ids.reshape(3, 40).tolist()
