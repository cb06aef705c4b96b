"""Test how a dataset is scanned, labeled, partitioned and copied."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from bayesctr_featurestore.batches.dataframes import parse_floats
from bayesctr_featurestore.batches.labels import ReadOptions
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.formats import text_chunks
from bayesctr_featurestore.spec.schema import Field, Spec

SPEC = Spec("click", (Field("ad", "category"),))


def test_read_batches_bounds_batch_size(click_log, tmp_path, monkeypatch):
    monkeypatch.setattr(text_chunks, "CHUNK_CHARACTERS", 10_000)
    click_log.write_csv(tmp_path / "log.csv")
    row_counts = [len(batch) for batch in Dataset(tmp_path / "log.csv").read_batches()]
    assert sum(row_counts) == len(click_log)
    assert max(row_counts) < 200  # Each row has more than 50 characters.


def test_each_scan_counts_its_own_skipped_rows(tmp_path):
    # Both scans skip the row with an extra cell. Only the labeled scan skips the label 7.
    (tmp_path / "log.csv").write_text("click,ad\n1,a\n7,b\n0,c,extra\n0,d\n")
    dataset = Dataset(tmp_path / "log.csv", ReadOptions(skip_bad_rows=True))

    labeled_scan = dataset.map_labeled_batches(SPEC, lambda labeled: len(labeled.batch))
    unlabeled_scan = dataset.map_batches(SPEC, len)

    assert (list(labeled_scan), list(unlabeled_scan)) == ([2], [3])
    assert (labeled_scan.skipped_row_count, unlabeled_scan.skipped_row_count) == (2, 1)


def test_empty_error_distinguishes_skipped_rows_from_no_rows():
    dataset = Dataset([], name="log.csv")
    assert "log.csv has no rows" in str(dataset.create_empty_error())
    assert "log.csv has only bad rows" in str(dataset.create_empty_error(skipped_row_count=1))


def test_with_thread_count_and_with_archive_end_offset_leave_original_unchanged():
    dataset = Dataset([]).with_thread_count(3)

    modified_dataset = dataset.with_thread_count(5).with_archive_end_offset(100)

    assert (modified_dataset.thread_count, modified_dataset.archive_end_offset) == (5, 100)
    assert (dataset.thread_count, dataset.archive_end_offset) == (3, None)
    assert dataset.with_thread_count(None).thread_count == 3
    with pytest.raises(AttributeError):
        dataset.thread_count = 1


@pytest.mark.parametrize("partition_count", [1, 2, 5])
def test_partitions_contain_each_row_once(partition_count, tmp_path, monkeypatch):
    monkeypatch.setattr(text_chunks, "CHUNK_CHARACTERS", 50)
    frame = pl.DataFrame({"click": np.arange(200) % 2, "ad": np.arange(200)})
    frame[:100].write_csv(tmp_path / "first.csv")
    frame[100:].write_parquet(tmp_path / "second.parquet", row_group_size=15)

    dataset = Dataset(tmp_path)
    ads = [
        int(ad)
        for partition_index in range(partition_count)
        for batch in dataset.get_partition(partition_index, partition_count).read_batches(SPEC)
        for ad in batch.get_column("ad").to_pylist()
    ]

    assert sorted(ads) == list(range(200))


def test_labeling_splits_aggregated_rows_into_clicks_and_non_clicks():
    frame = pl.DataFrame(
        {"ad": list("abcd"), "click": [1, 0, 0, 2], "views": [4, 0, 5, 2], "repeats": [2, 1, 1, 3]}
    )
    options = ReadOptions(weight_column="repeats", impressions_column="views")

    (labeled,) = Dataset(frame, options).map_labeled_batches(SPEC, lambda labeled: labeled)

    # Ad "a" has 1 click and 3 non-clicks, each repeated twice. Ad "b" has no impressions.
    assert labeled.batch.get_column("ad").to_pylist() == ["a", "a", "c", "d"]
    assert labeled.clicks.tolist() == [True, False, False, True]
    assert labeled.weights.tolist() == [2, 6, 5, 6]
    assert labeled.is_continuation.tolist() == [False, True, False, False]
    assert labeled.repeat_counts.tolist() == [2, 2, 1, 3]


def test_parse_floats_returns_nan_for_non_numbers():
    numbers = parse_floats(pl.Series([" 1.5 ", "2e3", "", None, "free"]))
    assert_array_equal(numbers, [1.5, 2000, np.nan, np.nan, np.nan])
