"""Predict click probabilities for a whole dataset, one batch at a time."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import polars as pl

from bayesctr_common.array_types import Float32Array
from bayesctr_featurestore.batches.batch import Batch
from bayesctr_featurestore.batches.encoding import (
    check_columns,
    concat_sparse_features,
    encode_batch,
)
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.encoding.encoder import SparseFeatures
from bayesctr_model.model import Model
from bayesctr_model.scoring.posterior_summary import PREDICTION_COLUMNS

PREDICTION_SCHEMA = pl.Schema(dict.fromkeys(PREDICTION_COLUMNS[:4], pl.Float32))
"""The schema of a frame of predictions: `ctr`, `std`, `low` and `high`, but not `sample`."""

_CHUNK_ROW_COUNT = 1008
"""The number of rows to score per call, so that their features and logits fit in the CPU cache.

A chunk's feature entries are stored field by field, so this is also the stride between the entries
of one row. It is not a power of two, which would map all of those entries to the same cache set.
"""


def iter_feature_chunks(
    model: Model, batch: Batch, is_lenient: bool = False
) -> Iterator[tuple[SparseFeatures, slice]]:
    """Encode a batch for a model, and yield its features in cache-sized chunks of rows.

    Args:
        model: The model whose fields to encode.
        batch: The rows to encode.
        is_lenient: Whether to skip invalid values, accept missing required values, and treat an
            oversized cross as missing, instead of raising an error.

    Yields:
        A chunk's sparse features, with row indices that start at 0, and a `slice` with the chunk's
        row indices in `batch`.
    """
    features_by_field = encode_batch(
        batch, model.plan, model.deriver._replace(is_lenient=is_lenient)
    )
    field_features = [features_by_field[index] for index in range(len(model.spec.fields))]
    row_bounds = np.array([*range(0, len(batch), _CHUNK_ROW_COUNT), len(batch)], np.int32)
    # For each field, the index of each chunk's first entry, followed by the number of entries.
    entry_bounds = [np.searchsorted(features.rows, row_bounds) for features in field_features]
    for chunk_index, (start_row_index, end_row_index) in enumerate(pairwise(row_bounds.tolist())):
        chunk = concat_sparse_features(
            SparseFeatures._make(
                array[bounds[chunk_index] : bounds[chunk_index + 1]] for array in features
            )
            for features, bounds in zip(field_features, entry_bounds, strict=True)
        )
        yield (
            chunk._replace(rows=chunk.rows - start_row_index),
            slice(start_row_index, end_row_index),
        )


def predict_batch(model: Model, batch: Batch) -> pl.DataFrame:
    """Return a frame with `PREDICTION_SCHEMA` and one row for each row of a batch.

    Args:
        model: The model to predict with.
        batch: At least one row.

    Raises:
        InputError: If a column that the model needs is absent, or a value is invalid.
    """
    if batch.allows_missing_columns:
        # The format, such as JSON Lines, reads an absent column as missing values. Still require
        # the fields that were rarely or never missing in training, except for dotted names such as
        # `site.domain`: the members of a nested object are optional, as in OpenRTB.
        required_names = [name for name in model.list_rarely_missing_fields() if "." not in name]
        check_columns(batch, model.plan, required_names)
    chunk_predictions = [
        model.predict_features(features, row_slice.stop - row_slice.start)
        for features, row_slice in iter_feature_chunks(model, batch)
    ]
    return to_prediction_frame(np.concatenate(chunk_predictions, axis=1))


def to_prediction_frame(predictions: Float32Array) -> pl.DataFrame:
    """Convert a model's output to a frame with `PREDICTION_SCHEMA`.

    Args:
        predictions: Shape (column_count, row_count), in the order of `PREDICTION_COLUMNS`. Any
            `sample` column is dropped. NaN, which a model with no posterior returns for `std`,
            `low` and `high`, becomes null.
    """
    columns = dict(zip(PREDICTION_SCHEMA, predictions, strict=False))
    return pl.DataFrame(columns, PREDICTION_SCHEMA, nan_to_null=True)


def predict_dataset(model: Model, dataset: Dataset) -> Iterator[pl.DataFrame]:
    """Yield a frame of predictions for each batch, in row order.

    Args:
        model: The model to predict with.
        dataset: The rows to predict. An empty dataset yields one empty frame, so that the output
            still has a header.
    """
    frames = dataset.map_batches(model.spec, lambda batch: predict_batch(model, batch))
    yield next(frames, PREDICTION_SCHEMA.to_frame())
    yield from frames
