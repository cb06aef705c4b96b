"""Convert a batch to sparse features: encode its input columns, then compute the derived fields.

A derived field, such as a cross or an hour, is computed from other fields by a derivation step.
An entry of the sparse features is one value of one field in one row.
"""

from collections.abc import Collection, Iterable

import numpy as np

from bayesctr_common.errors import InputError, quote_value
from bayesctr_common.kernels.jit import as_runtime_value, kernel
from bayesctr_featurestore.batches.batch import Batch, find_column_name
from bayesctr_featurestore.encoding.derived_features import (
    FeatureDeriver,
    derive_features,
    raise_for_derivation_error,
)
from bayesctr_featurestore.encoding.encoder import Encoder, SparseFeatures
from bayesctr_featurestore.spec.execution_plan import FeaturePlan


def encode_batch(
    batch: Batch,
    plan: FeaturePlan,
    deriver: FeatureDeriver,
    excluded_inputs: Collection[int] = (),
) -> dict[int, SparseFeatures]:
    """Encode the input columns of a batch, and run the derivation steps on them.

    Args:
        batch: The rows to encode.
        plan: Defines the input columns and the derivation steps.
        deriver: The steps to run, with their lookup tables.
        excluded_inputs: Field indices of inputs not to encode. No step may depend on them.

    Returns:
        The sparse features by field index. Each field has at least one entry per row, in row order.

    Raises:
        InputError: If a column is absent, a value is invalid or a step fails.
    """
    encoder = Encoder(plan.inputs, deriver.is_lenient)
    features_by_field = {
        field_index: batch.encode_input(encoder, field_index)
        for field_index in plan.inputs
        if field_index not in excluded_inputs
    }
    if not len(deriver.steps):
        return features_by_field

    source_field_indices = {source for step in plan.steps for source in step.sources}
    source_features = concat_sparse_features(
        features
        for field_index, features in features_by_field.items()
        if field_index in source_field_indices
    )
    derived_features, error_code, error_row_index, error_field_index = _derive_batch_features(
        deriver, source_features, len(batch)
    )
    raise_for_derivation_error(
        plan, batch.format_location, error_code, error_row_index, error_field_index
    )

    # The entries of each derived field are contiguous, so split them where the field index changes.
    first_entry_indices = np.flatnonzero(np.diff(derived_features.fields, prepend=-1))
    for start, end in zip(first_entry_indices, [*first_entry_indices[1:], None], strict=False):
        field_index = int(derived_features.fields[start])
        features_by_field[field_index] = SparseFeatures._make(
            array[start:end] for array in derived_features
        )
    return features_by_field


def concat_sparse_features(chunks: Iterable[SparseFeatures]) -> SparseFeatures:
    """Concatenate sets of entries, without changing their row indices.

    Args:
        chunks: At least one set of entries.
    """
    return SparseFeatures._make(map(np.concatenate, zip(*chunks, strict=True)))


def check_columns(batch: Batch, plan: FeaturePlan, required_names: Collection[str] = ()) -> None:
    """Check that the columns of a batch match a plan's inputs.

    Args:
        batch: The rows to check.
        plan: Defines the input columns.
        required_names: Inputs that must be present even if the batch allows missing columns.

    Raises:
        InputError: If an input is the label column, or if the batch allows missing columns and
            lacks either every input or one of `required_names`.
    """
    input_names = [column.name for column in plan.inputs.values()]
    column_names = batch.table.column_names
    if label_column := find_column_name(plan.spec.label, column_names):
        for name in input_names:
            if find_column_name(name, column_names) == label_column:
                raise InputError(
                    f"The spec reads {quote_value(name)}, which is the label column of "
                    f"{batch.source}. Remove it from the spec's fields."
                )
    if not batch.allows_missing_columns:
        return  # `Batch.get_column` reports an absent column.

    missing_names = [name for name in input_names if not find_column_name(name, column_names)]
    # If at least one input is present, report only the absent inputs in `required_names`.
    if missing_names != input_names:
        missing_names = [name for name in missing_names if name in required_names]
    if missing_names:
        format_hint = ", which are libffm's numbered fields" if batch.implied_spec else ""
        missing_text = quote_value(", ".join(missing_names), max_length=200)
        available_text = quote_value(", ".join(column_names), max_length=200)
        raise InputError(
            f"{batch.source} has no {missing_text}, which the spec reads. "
            f"Its columns are {available_text}{format_hint}. "
            "Pass a click log with the spec's columns."
        )


@kernel
def _derive_batch_features(
    deriver: FeatureDeriver, source_features: SparseFeatures, row_count: int
) -> tuple[SparseFeatures, int, int, int]:
    """Call `derive_features` without the GIL.

    The `first_row` argument is 0 because a batch has no context. For a request it would be -1, the
    row index of the context.

    Returns:
        The derived features, an error code, and the row index and field index of any error.
    """
    return derive_features(deriver, source_features, as_runtime_value(0), row_count)
