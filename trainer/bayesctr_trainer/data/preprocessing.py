"""Convert a dataset into a training set: load the rows, and group each field's levels into blocks.

A *block* is a set of levels that never occur in the same row. In distributed training, the rows are
also repartitioned among the processes.
"""

from typing import NamedTuple

import numpy as np

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.encoding.lookup_table import LookupRecords
from bayesctr_featurestore.fitting.column_builder import Column
from bayesctr_featurestore.fitting.repartitioning import Repartitioner
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_trainer.data.blocks import Block, build_blocks
from bayesctr_trainer.data.level_metadata import LevelMetadata
from bayesctr_trainer.data.loader import load_partition
from bayesctr_trainer.data.memory_budget import MemoryBudget
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.options import ProgressCallback


class EncodedDataset(NamedTuple):
    """The result of `encode_dataset` on one process.

    Attributes:
        training_set: The rows of this process.
        level_metadata: The metadata of all levels. Its arrays are empty except on the root process.
        aggregate_records: The statistics of the training rows, such as a group's click rate, that
            the model looks up to compute its aggregate features.
        last_timestamp: Latest timestamp on any process, in microseconds since the Unix epoch, or
            None if the rows have no timestamps.
        skipped_row_count: Number of invalid rows that were skipped, on all processes.
        columns: The values of each field in each row. Unlike the blocks, they distinguish the rare
            values that share one level. The list is empty unless `keep_columns` was set.
    """

    training_set: TrainingSet
    level_metadata: LevelMetadata
    aggregate_records: LookupRecords
    last_timestamp: int | None
    skipped_row_count: int
    columns: list[Column]


def encode_dataset(
    dataset: Dataset,
    resolved_spec: ResolvedSpec,
    communicator: Communicator,
    memory_budget: MemoryBudget,
    progress: ProgressCallback,
    keep_sort_keys: bool = False,
    keep_columns: bool = False,
) -> EncodedDataset:
    """Read `dataset` once and encode it for training. All processes must call this together.

    Args:
        dataset: This process's partition of the click log.
        resolved_spec: The fields to encode, and the entity tables that they use.
        communicator: Connection to the processes that read the other partitions.
        memory_budget: The memory limit, which is checked after each batch.
        progress: Receives the number of rows that all processes have read.
        keep_sort_keys: Whether to set `TrainingSet.sort_keys`, which sort the rows by time.
        keep_columns: Whether to fill `EncodedDataset.columns`, which needs more memory.

    Returns:
        The encoded rows. In distributed training, rows may have moved to another process.

    Raises:
        InputError: If a row is invalid and `dataset` does not skip invalid rows, or if the dataset
            does not have both clicks and non-clicks.
        LimitError: If the rows do not fit in `memory_budget`.
    """
    # The tuple is unpacked, and columns are popped, so that each array is freed after its last use.
    (
        columns,
        fields,
        clicks,
        weights,
        row_keys,
        sort_keys,
        aggregate_records,
        last_timestamp,
        skipped_row_count,
    ) = load_partition(
        dataset, resolved_spec, communicator, memory_budget, progress, keep_sort_keys
    )

    if len(communicator.worker_ranks) > 1:
        # Partition the rows by the field with the most levels, so that few of that field's levels
        # occur on more than one process.
        largest_field_index = np.argmax([field.level_count for field in fields])
        repartitioner = Repartitioner(communicator, columns[largest_field_index], row_keys)
        clicks = repartitioner.repartition_rows(clicks)
        row_keys = repartitioner.repartition_rows(row_keys)
        if weights is not None:
            weights = repartitioner.repartition_rows(weights)
        if sort_keys is not None:
            sort_keys = repartitioner.repartition_rows(sort_keys)
        columns = [repartitioner.repartition_column(columns.pop(0)) for _ in fields]

    retained_columns = columns.copy() if keep_columns else []
    blocks: list[Block] = []
    while columns:
        blocks += build_blocks(communicator, columns.pop(0), weights)

    training_set = TrainingSet.from_blocks(
        communicator, blocks, clicks, row_keys, weights, dataset.options.negative_rate
    )
    return EncodedDataset(
        training_set=training_set._replace(sort_keys=sort_keys),
        level_metadata=LevelMetadata.from_blocks(fields, blocks),
        aggregate_records=aggregate_records,
        last_timestamp=last_timestamp,
        skipped_row_count=skipped_row_count,
        columns=retained_columns,
    )
