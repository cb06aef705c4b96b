"""Take a bounded, uniform random sample of a dataset's rows for spec inference.

Rows are sampled from the whole dataset, because the first rows of a sorted dataset are not
representative.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from bayesctr_common.errors import InputError
from bayesctr_featurestore.batches.batch import Batch, create_constant_loader, is_list_type
from bayesctr_featurestore.batches.dataframes import concat_frames, polars_to_arrow
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec.schema import Field, Spec

MAX_SAMPLE_ROWS = 200_000


class RowSample(NamedTuple):
    """A random sample of a dataset's rows.

    Attributes:
        batch: The rows, with each column cast to strings or lists of strings if Arrow supports the
            cast. None if the dataset is empty.
        fraction: The probability with which each row was sampled.
    """

    batch: Batch | None
    fraction: float


def sample_rows(dataset: Dataset, partition_count: int = 1) -> RowSample:
    """Sample up to `MAX_SAMPLE_ROWS` rows in one pass, with a fixed seed.

    The sampling fraction starts at 1. Whenever the sample exceeds its row limit, the fraction is
    halved, and each row that is already in the sample is dropped with probability 1/2.

    A libFM or libffm file needs no inference, because the format determines the fields. Its sample
    is a batch of one row, whose `implied_spec` lists those fields.

    Args:
        dataset: The dataset to sample, or one partition of it.
        partition_count: Number of partitions that are sampled separately. Each of their samples is
            also limited to `2 * MAX_SAMPLE_ROWS / partition_count` rows, so that together they have
            at most `2 * MAX_SAMPLE_ROWS`.

    Raises:
        InputError: If a column has incompatible types in different batches.
    """
    rng = np.random.default_rng(0)
    dataset_name = dataset.name
    max_row_count = min(MAX_SAMPLE_ROWS, 2 * MAX_SAMPLE_ROWS / partition_count)
    fraction = 1.0
    tables: list[pa.Table] = []
    implied_fields: dict[Field, None] = {}  # An ordered set.
    for batch in dataset.read_batches():
        if batch.implied_spec:
            implied_fields |= dict.fromkeys(batch.implied_spec.fields)
            implied_spec_sample = Batch(
                table=batch.table.slice(0, 1),
                source=dataset_name,
                format_location=lambda _: dataset_name,
                implied_spec=Spec(batch.implied_spec.label, tuple(implied_fields)),
                allows_missing_columns=batch.allows_missing_columns,
            )
            if batch.allows_missing_columns:
                continue  # In libffm, any later row may introduce a field.
            break  # In libFM, all rows have the same single field.
        # Unless columns may be missing, every batch must have the columns of the first batch.
        if tables and not batch.allows_missing_columns:
            column_names = tables[0].column_names
        else:
            column_names = batch.table.column_names
        table = pa.table([batch.get_column(name) for name in column_names], column_names)
        table = _subsample_table(rng, table, fraction)
        tables.append(pa.table([_cast_to_text(column) for column in table.columns], column_names))
        while sum(map(len, tables)) > max_row_count:
            tables = [_subsample_table(rng, table, fraction=0.5) for table in tables]
            fraction /= 2

    if implied_fields:
        return RowSample(implied_spec_sample, fraction)
    if not tables:
        return RowSample(None, fraction)
    try:
        frame = concat_frames([pl.DataFrame(table) for table in tables])
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"The batches of {dataset_name} have incompatible column types: {error}."
        ) from error
    sample = Batch(
        table=polars_to_arrow(frame),
        source=dataset_name,
        format_location=lambda _: dataset_name,
        allows_missing_columns=batch.allows_missing_columns,
    )
    return RowSample(sample, fraction)


def merge_samples(dataset: Dataset, samples: Sequence[RowSample]) -> Dataset:
    """Combine the samples of all partitions, so that each row has the same inclusion probability.

    Args:
        dataset: The full dataset, which supplies the name and the options of the result.
        samples: One sample for each partition. Each is reduced to the smallest sampling fraction.

    Returns:
        A dataset of the sampled rows.
    """
    rng = np.random.default_rng(0)
    min_fraction = min(sample.fraction for sample in samples)
    batches = [
        replace(batch, table=_subsample_table(rng, batch.table, min_fraction / fraction))
        for batch, fraction in samples
        if batch
    ]
    loaders = [create_constant_loader(batch) for batch in batches]
    # The samples are already filtered by `options.since`. If all are empty, the result retains
    # `options.since`, so that the error message for an empty dataset can mention that filter.
    return dataset.with_batch_loaders(lambda _: loaders, is_time_filtered=bool(batches))


def _subsample_table(rng: np.random.Generator, table: pa.Table, fraction: float) -> pa.Table:
    """Retain each row independently with probability `fraction`."""
    return table.filter(rng.random(len(table)) < fraction)


def _cast_to_text(column: pa.Array) -> pa.Array:
    """Cast `column` to strings or lists of strings, or return it unchanged if Arrow cannot."""
    text_type = pa.large_string()
    try:
        return column.cast(pa.large_list(text_type) if is_list_type(column.type) else text_type)
    except pa.ArrowException:
        return column
