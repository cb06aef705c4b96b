"""Export a click log with bayesctr's levels, so that a baseline trains on identical features."""

from typing import NamedTuple

import numpy as np
import polars as pl
from numba import njit
from scipy import sparse

from bayesctr_featurestore.encoding.encoder import Encoder
from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD, find_level
from bayesctr_featurestore.spec.execution_plan import FeaturePlan


class DesignMatrix(NamedTuple):
    """A click log as a sparse matrix with one column per level.

    Attributes:
        matrix: Feature values, shape (row_count, level_count).
        clicks: Boolean label of each row.
        field_indices: Index of the field to which each column belongs.
    """

    matrix: sparse.csr_matrix
    clicks: np.ndarray
    field_indices: np.ndarray

    def save(self, path):
        """Write the arrays to `path`, an `.npz` file for `benchmarks.baselines.myfm_tasks`."""
        np.savez(
            path,
            data=self.matrix.data,
            indices=self.matrix.indices,
            indptr=self.matrix.indptr,
            shape=self.matrix.shape,
            clicks=self.clicks,
            field_indices=self.field_indices,
        )

    def write_libffm(self, path):
        """Write the rows to `path` in libffm format. Each row must have one level of each field."""
        level_tokens = np.array(
            [
                f"{field_index}:{level_id}:1"
                for level_id, field_index in enumerate(self.field_indices)
            ]
        )
        table = pl.DataFrame(level_tokens[self.matrix.indices.reshape(len(self.clicks), -1)])
        table.insert_column(0, pl.Series(self.clicks.astype(int)))
        table.write_csv(path, separator=" ", include_header=False)


def build_design_matrix(dataset, spec, level_metadata):
    """Encode a click log as a `DesignMatrix`.

    Args:
        dataset: Click log to encode. It may differ from the training set.
        spec: Spec of the fields to encode. It must not have derived fields, such as crosses.
        level_metadata: Levels of the training set. A value without a level is encoded as its
            field's fallback level.
    """
    field_count = len(spec.fields)
    encoder = Encoder(FeaturePlan(spec).inputs)
    is_pruned = np.zeros(len(level_metadata.impression_counts), bool)
    vocabulary = level_metadata.build_vocabulary(is_pruned)
    # The lowest level ids are the fallback levels, for unseen values and for absent fields. Each of
    # the two kinds has one id per field, in field order. Trained levels follow, grouped by field.
    level_counts = [field_levels.level_count for field_levels in level_metadata.fields]
    field_indices = np.concatenate(
        [
            np.tile(np.arange(field_count), FALLBACK_LEVELS_PER_FIELD),
            np.repeat(np.arange(field_count), level_counts),
        ]
    )

    batch_matrices = []
    batch_clicks = []
    for labeled_batch in dataset.map_labeled_batches(spec, lambda labeled_batch: labeled_batch):
        batch = labeled_batch.batch
        field_features = [batch.encode_input(encoder, index) for index in range(field_count)]
        row_indices = np.concatenate([features.rows for features in field_features])
        values = np.concatenate([features.values for features in field_features])
        level_ids = np.concatenate(
            [_find_level_ids(vocabulary, features) for features in field_features]
        )
        batch_matrices.append(
            sparse.csr_matrix(
                (values, (row_indices, level_ids)),
                shape=(len(batch), len(field_indices)),
                dtype=np.float64,
            )
        )
        batch_clicks.append(labeled_batch.clicks)
    return DesignMatrix(
        matrix=sparse.vstack(batch_matrices, format="csr"),
        clicks=np.concatenate(batch_clicks),
        field_indices=field_indices,
    )


@njit
def _find_level_ids(vocabulary, features):
    """Return the level id of each entry of `features`, a `SparseFeatures`."""
    return np.array(
        [
            find_level(vocabulary, features.fields[index], features.keys[index])
            for index in range(len(features.keys))
        ]
    )
