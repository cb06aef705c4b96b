"""Export the trained parameters of FTRL and of the field-aware factorization machine (FFM).

Training orders the levels as in `CsrDataset.level_ids`. This module converts the parameters to the
level order of the model. A field's *pooled level* represents its rare values in training.
`UNSEEN_LEVEL` is the level at index 0 of a `CsrDataset`, whose parameters are all 0.
"""

import numpy as np

from bayesctr_common.array_types import BoolArray, Float32Array, Int32Array, Int64Array
from bayesctr_model.scoring.ensemble import Embeddings
from bayesctr_model.scoring.ffm import pad_field_count
from bayesctr_trainer.data.csr_dataset import UNSEEN_LEVEL
from bayesctr_trainer.data.level_metadata import LevelMetadata
from bayesctr_trainer.gibbs.posterior_builder import MAX_POOLED_LEVEL_WEIGHT

MAX_FFM_FIELD_COUNT = 64
"""Limit on the number of FFM fields, because a level stores factors for each FFM field.

Field indices are taken modulo `MAX_FFM_FIELD_COUNT`, so several fields may share one FFM field.
"""


def assign_ffm_fields(level_metadata: LevelMetadata, level_ids: Int64Array) -> Int32Array:
    """Assign each level to a field of the FFM.

    The FFM's fields are those of the spec. If the spec has only one, as for a libFM file, each
    block of levels becomes an FFM field instead.

    Args:
        level_metadata: Fields and blocks of all levels.
        level_ids: `CsrDataset.level_ids`, in which `UNSEEN_LEVEL` has the id -1.

    Returns:
        A field index below `MAX_FFM_FIELD_COUNT` for each level. It is 0 for `UNSEEN_LEVEL`.
    """
    field_end_level_ids = [field_slice.stop for field_slice in level_metadata.get_field_slices()]
    field_indices: np.ndarray
    if len(field_end_level_ids) > 1:
        field_indices = np.searchsorted(field_end_level_ids, level_ids, "right")
    else:
        field_indices = level_metadata.block_indices[level_ids]
    return np.where(level_ids >= 0, field_indices % MAX_FFM_FIELD_COUNT, 0).astype(np.int32)


def export_embeddings(
    level_metadata: LevelMetadata,
    is_pruned: BoolArray,
    level_ids: Int64Array,
    ftrl_weights: Float32Array,
    ffm_parameters: Float32Array,
) -> Embeddings:
    """Build the FTRL and FFM tables of a model.

    A value that is not in the model's vocabulary gets the parameters of its field's pooled level,
    multiplied by `MAX_POOLED_LEVEL_WEIGHT`. A missing value contributes nothing to the score.

    Args:
        level_metadata: Metadata of all levels.
        is_pruned: True for each level id that the model omits.
        level_ids: `CsrDataset.level_ids` of the dataset on which the parameters were trained.
        ftrl_weights: FTRL's linear weight for each item of `level_ids`.
        ffm_parameters: Result of `FfmOptimizer.export_parameters`, with one row for each item of
            `level_ids`.

    Returns:
        The parameters of the model's levels. They apply to raw feature values, which are not
        divided by `level_metadata.value_scales`.
    """
    # A "training index" is an index into level_ids, ftrl_weights and ffm_parameters.
    training_index_by_id = np.full(len(is_pruned), UNSEEN_LEVEL)
    # Index 0 is UNSEEN_LEVEL, which has no level id.
    training_index_by_id[level_ids[1:]] = np.arange(1, len(level_ids))

    # The model's levels are, in order: each field's fallback level for unseen values, each field's
    # fallback level for a missing value, and the vocabulary.
    pooled_indices = training_index_by_id[level_metadata.get_pooled_level_ids()]
    missing_value_indices = np.full_like(pooled_indices, UNSEEN_LEVEL)
    vocabulary_indices = training_index_by_id[level_metadata.get_retained_level_ids(is_pruned)]
    # Export each training index once. row_indices maps each model level to its exported row.
    exported_indices, row_indices = np.unique(
        np.concatenate([pooled_indices, missing_value_indices, vocabulary_indices]),
        return_inverse=True,
    )

    # Training divided each feature value by its level's scale. Serving does not, so divide the
    # parameters by the scale instead.
    divisors = level_metadata.value_scales[level_ids[exported_indices]]
    divisors[np.isin(exported_indices, pooled_indices)] /= MAX_POOLED_LEVEL_WEIGHT
    ffm_fields = assign_ffm_fields(level_metadata, level_ids)
    return Embeddings(
        row_indices=row_indices.astype(np.int32),
        ftrl_weights=ftrl_weights[exported_indices] / divisors,
        ffm_fields=ffm_fields[exported_indices],
        ffm_parameters=ffm_parameters[exported_indices] / divisors[:, None],
        ffm_field_count=np.array([pad_field_count(int(ffm_fields.max()) + 1)], np.int32),
    )
