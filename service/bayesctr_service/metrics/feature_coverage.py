"""Count, for each field, a request's candidates with a trained, online, unseen or missing value."""

import numpy as np

from bayesctr_common.array_types import Float64Array, Int32Array
from bayesctr_common.kernels.hash_table import hash_field_key
from bayesctr_common.kernels.jit import kernel
from bayesctr_featurestore.encoding.encoder import SparseFeatures
from bayesctr_featurestore.encoding.json_flattener import CONTEXT_ROW
from bayesctr_featurestore.encoding.value_keys import MISSING_KEY
from bayesctr_featurestore.encoding.vocabulary import (
    FALLBACK_LEVELS_PER_FIELD,
    Vocabulary,
    find_level,
)
from bayesctr_model.corrections import NO_SLOT, Corrections, find_online_slot
from bayesctr_model.model import Model
from bayesctr_model.posterior import Posterior
from bayesctr_service.http.schemas import MAX_CANDIDATES

VALUE_KINDS = ("trained", "online", "unseen", "missing")
"""Kinds of field value.

A "trained" value has parameters from training, and an "online" value has them from online learning.
An "unseen" value has no parameters of its own, and a "missing" value is absent or empty.
"""
_TRAINED, _ONLINE, _UNSEEN, _MISSING = range(len(VALUE_KINDS))


def count_value_kinds(model: Model, json_rows: bytes) -> Float64Array:
    """Count the candidates of a request by field and by the kind of their value.

    A candidate inherits the context's value unless it has its own. If a candidate has n values in
    a field, each value counts as 1 / n.

    Args:
        model: Model that has already scored `json_rows` without an error.
        json_rows: JSON objects of the context and the candidates, separated by commas.

    Returns:
        Counts with shape (field_count, len(VALUE_KINDS)). Each row sums to the candidate count.
    """
    features, candidate_count = model.encode_request(json_rows, MAX_CANDIDATES)
    field_count = len(model.spec.fields)
    value_counts = np.zeros((field_count, 1 + candidate_count), np.int32)
    kind_counts = np.zeros((field_count, len(VALUE_KINDS)))
    corrections = model.scorer.corrections
    _count_kinds(
        model.vocabulary, model.posterior, corrections, features, value_counts, kind_counts
    )
    return kind_counts


@kernel
def _count_kinds(
    vocabulary: Vocabulary,
    posterior: Posterior,
    corrections: Corrections,
    features: SparseFeatures,
    value_counts: Int32Array,
    kind_counts: Float64Array,
) -> None:
    """Fill `kind_counts`, using `value_counts` as scratch space. Both must start as zeros.

    `features` has an entry for each value of each field in each row. A row is a candidate, or the
    context, whose row index is -1. `value_counts[field_index, 1 + row_index]` becomes the number of
    values that the row has in the field, so column 0 belongs to the context.
    """
    field_count = len(kind_counts)
    for entry_index, field_index in enumerate(features.fields):
        value_counts[field_index, 1 + features.rows[entry_index]] += 1

    # Count the candidates that inherit each field from the context. If the context lacks the field
    # too, their value is missing.
    inheriting_counts = np.zeros(field_count)
    for field_index in range(field_count):
        for column_index in range(1, value_counts.shape[1]):
            inheriting_counts[field_index] += value_counts[field_index, column_index] == 0
        if value_counts[field_index, 0] == 0:
            kind_counts[field_index, _MISSING] = inheriting_counts[field_index]

    # Ids below `first_trained_level_id` are fallback levels, to which all untrained values map.
    # Online learning stores the parameters of an untrained value in an online slot.
    first_trained_level_id = FALLBACK_LEVELS_PER_FIELD * field_count
    for entry_index, field_index in enumerate(features.fields):
        key = features.keys[entry_index]
        row_index = features.rows[entry_index]
        level_id = find_level(vocabulary, field_index, key)
        if key == MISSING_KEY:
            kind_index = _MISSING
        elif level_id >= first_trained_level_id:
            kind_index = _TRAINED
        elif (
            find_online_slot(posterior, corrections, level_id, hash_field_key(field_index, key))
            != NO_SLOT
        ):
            kind_index = _ONLINE
        else:
            kind_index = _UNSEEN
        # A value of the context counts once for each candidate that inherits it.
        candidate_count = inheriting_counts[field_index] if row_index == CONTEXT_ROW else 1.0
        value_count = value_counts[field_index, 1 + row_index]
        kind_counts[field_index, kind_index] += candidate_count / value_count
