"""Test how a dataset's files are divided among the processes of distributed training."""

import numpy as np
import polars as pl
import pytest

from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.formats import text_chunks


def read_row_numbers(dataset):
    """Return the values of the column `row_number`, in reading order."""
    return [
        int(row_number)
        for batch in dataset.read_batches()
        for row_number in batch.get_column("row_number").to_pylist()
    ]


@pytest.mark.parametrize("partition_count", [1, 2, 7])
def test_partitions_contain_each_row_exactly_once(partition_count, tmp_path, monkeypatch):
    monkeypatch.setattr(text_chunks, "CHUNK_CHARACTERS", 200)
    rows = pl.DataFrame({"click": 0, "row_number": range(900)})
    rows[:300].write_csv(tmp_path / "a.csv")
    rows[300:600].write_parquet(tmp_path / "b.parquet", row_group_size=70)
    # Every partition that reads a part of this file must detect the header below the title.
    (tmp_path / "c.csv").write_text("A title\n\n" + rows[600:].write_csv())

    row_numbers_by_partition = [
        read_row_numbers(Dataset(tmp_path).get_partition(partition_index, partition_count))
        for partition_index in range(partition_count)
    ]

    assert all(row_numbers_by_partition), "a partition is empty"
    assert sorted(np.concatenate(row_numbers_by_partition)) == list(range(900))
