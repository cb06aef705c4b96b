"""Score a field-aware factorization machine (FFM).

In this module, a field index is that of the FFM, and a level index selects a parameter table row.
Level j belongs to the field f(j). It has a weight w_j, and one factor vector v[j, g] for each
field g. With the feature values x, the score of a row (an impression or a candidate) is:

    s = sum_j w_j x_j + sum_{j<l} <v[j, f(l)], v[l, f(j)]> x_j x_l

Let S[f, g] be the sum of x_l v[l, f] over the row's levels l != j in field g. The gradient of s
with respect to v[j, g] is then x_j S[f(j), g]. S[f] has the same memory layout as a level's
factors, so once S is computed, scoring or updating a level reads only contiguous memory.

Each factor vector is split into factor groups of `FACTOR_GROUP_SIZE` factors. A row of the
parameter table holds a level's factors with shape (factor group count, field count,
`FACTOR_GROUP_SIZE`), then its weight w, then padding to a whole SIMD vector. One SIMD vector thus
holds one factor group for two adjacent fields, and the field count is padded to an even number.
The factor width is the number of factors that one level has for all fields together.
"""

from collections.abc import Sized
from typing import NamedTuple

import numpy as np

from bayesctr_common.array_types import Float32Array, Int32Array
from bayesctr_common.kernels.jit import inline_kernel, kernel, noinline_kernel
from bayesctr_common.kernels.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_halves,
    load_vector,
    store_halves,
    store_vector,
    sum_lanes,
)

FACTOR_GROUP_SIZE = 4
"""The number of factors in a factor group, which is half of a SIMD vector."""


class FfmWorkspace(NamedTuple):
    """Scratch memory for one row at a time.

    Only the lengths of `field_axis` and `factor_group_axis` are used. If they are tuples, Numba
    treats the lengths as compile-time constants and unrolls the loops.

    Attributes:
        field_sums: S, flattened from shape (field count + 1, factor width). The last row is
            scratch space for `prepare_level_gradient`.
        level_counts: The number of the row's levels in each field. It is -1 for a field that only
            the previous row had.
        field_axis: A sequence whose length is the padded field count.
        factor_group_axis: A sequence whose length is the factor group count.
    """

    field_sums: Float32Array
    level_counts: Int32Array
    field_axis: Sized
    factor_group_axis: Sized


def pad_field_count(field_count: int) -> int:
    """Round the number of FFM fields up to an even number.

    Args:
        field_count: The number of FFM fields in use.
    """
    return field_count + field_count % 2


@kernel
def create_ffm_workspace(field_count: int, factor_width: int) -> FfmWorkspace:
    """Allocate a zeroed workspace.

    Args:
        field_count: The padded number of FFM fields.
        factor_width: The number of factors that one level has for all fields together.
    """
    level_counts = np.zeros(field_count, np.int32)
    return FfmWorkspace(
        field_sums=np.zeros((field_count + 1) * factor_width, np.float32),
        level_counts=level_counts,
        field_axis=level_counts,
        factor_group_axis=np.empty(factor_width // (field_count * FACTOR_GROUP_SIZE), np.int32),
    )


@inline_kernel
def get_entry_value(values: Float32Array, entry_index: int) -> np.float32:
    """Return the feature value x of an entry.

    Args:
        values: The x of each entry, or an empty array if every x is 1.
        entry_index: The index of the entry.
    """
    return np.float32(values[entry_index] if len(values) else 1)


@inline_kernel
def get_factor_width(workspace: FfmWorkspace) -> int:
    """Return the number of factors of one level, which is also the column index of its weight.

    Args:
        workspace: A workspace for the model's dimensions.
    """
    return len(workspace.factor_group_axis) * len(workspace.field_axis) * FACTOR_GROUP_SIZE


@inline_kernel
def score_ffm_row(
    parameters: Float32Array,
    level_fields: Int32Array,
    level_indices: Int32Array,
    values: Float32Array,
    workspace: FfmWorkspace,
) -> tuple[float, float]:
    """Score one row, and leave its S in `workspace`.

    Args:
        parameters: The parameter table.
        level_fields: The FFM field index of each level in `parameters`.
        level_indices: For each entry of the scored row, its level's index in `parameters`.
        values: The x of each of the row's entries, or an empty array if every x is 1.
        workspace: Scratch memory, either newly created or unchanged since the previous call.

    Returns:
        The linear term and the pairwise interaction term of s.
    """
    _compute_field_sums(parameters, level_fields, level_indices, values, workspace)
    doubled_interaction = broadcast_scalar(0)  # Each pair is counted once from each of its levels.
    linear_term = np.float32(0)
    for entry_index in range(len(level_indices)):
        level_index = np.uint32(level_indices[entry_index])
        value = get_entry_value(values, entry_index)
        field_index = np.uint32(level_fields[level_index])
        sums_start = prepare_level_gradient(parameters, level_index, field_index, value, workspace)
        products = broadcast_scalar(0)
        for offset in range(0, get_factor_width(workspace), LANE_COUNT):
            factors = load_vector(parameters, (level_index, offset))
            products += factors * load_vector(workspace.field_sums, sums_start + offset)
        doubled_interaction = doubled_interaction + value * products
        linear_term = linear_term + value * parameters[level_index, get_factor_width(workspace)]
    return float(linear_term), float(sum_lanes(doubled_interaction)) / 2


@inline_kernel
def _compute_field_sums(
    parameters: Float32Array,
    level_fields: Int32Array,
    level_indices: Int32Array,
    values: Float32Array,
    workspace: FfmWorkspace,
) -> None:
    """Write one row's S and level counts to `workspace`.

    The first level of a field g overwrites S[:, g], so only the fields that the previous row had
    and this row lacks need clearing.
    """
    field_sums = workspace.field_sums
    level_counts = workspace.level_counts
    field_count = len(workspace.field_axis)
    group_count = len(workspace.factor_group_axis)
    factor_width = get_factor_width(workspace)
    zeros = broadcast_scalar(0)
    for field_index in range(field_count):  # -1 for the previous row's fields, and otherwise 0.
        level_counts[field_index] = -(level_counts[field_index] > 0)

    for entry_index in range(len(level_indices)):
        level_index = np.uint32(level_indices[entry_index])
        value = get_entry_value(values, entry_index)
        level_field_index = np.uint32(level_fields[level_index])
        if level_counts[level_field_index] > 0:  # Not the row's first level in this field.
            _accumulate_level(parameters, level_index, level_field_index, value, workspace)
            continue
        level_counts[level_field_index] = 1
        # Write S[:, g] for this level's field g. Each SIMD vector covers two adjacent rows of S.
        for group_index in range(group_count):
            group_start = group_index * field_count * FACTOR_GROUP_SIZE
            column_offset = (
                group_index * field_count + np.int64(level_field_index)
            ) * FACTOR_GROUP_SIZE
            for other_field_index in range(0, field_count, 2):
                factors = load_vector(
                    parameters, (level_index, group_start + other_field_index * FACTOR_GROUP_SIZE)
                )
                offset = other_field_index * factor_width + column_offset
                store_halves(field_sums, offset, offset + factor_width, value * factors)

    for field_index in range(field_count):
        if level_counts[field_index] >= 2:  # `prepare_level_gradient` handles these fields.
            continue
        for group_index in range(group_count):
            # A field's only level does not interact with itself, so S[f, f] is 0.
            offset = np.int64((group_index * field_count + field_index) * FACTOR_GROUP_SIZE)
            diagonal_offset = field_index * factor_width + offset
            store_halves(field_sums, diagonal_offset, diagonal_offset, zeros)
            # Clear S[:, f] if it still holds the previous row's sums.
            while level_counts[field_index] < 0 and offset < field_count * factor_width:
                store_halves(field_sums, offset, offset + factor_width, zeros)
                offset += 2 * factor_width


@noinline_kernel
def _accumulate_level(
    parameters: Float32Array,
    level_index: np.uint32,
    field_index: np.uint32,
    value: np.float32,
    workspace: FfmWorkspace,
) -> None:
    """Add a level of field f to S[:, f], which already holds an earlier level of that field."""
    field_count = len(workspace.field_axis)
    factor_width = get_factor_width(workspace)
    workspace.level_counts[field_index] += 1
    for group_index in range(len(workspace.factor_group_axis)):
        column_offset = (group_index * field_count + np.int64(field_index)) * FACTOR_GROUP_SIZE
        for other_field_index in range(0, field_count, 2):
            offset = other_field_index * factor_width + column_offset
            factor_offset = (group_index * field_count + other_field_index) * FACTOR_GROUP_SIZE
            scaled_factors = value * load_vector(parameters, (level_index, factor_offset))
            sums = scaled_factors + load_halves(workspace.field_sums, offset, offset + factor_width)
            store_halves(workspace.field_sums, offset, offset + factor_width, sums)


@inline_kernel
def prepare_level_gradient(
    parameters: Float32Array,
    level_index: np.uint32,
    field_index: np.uint32,
    value: np.float32,
    workspace: FfmWorkspace,
) -> int:
    """Locate S[f] for a level in field f. The gradient of s in the level's factors is x S[f].

    If the row has several levels in the field, S[f, f] includes all of them. In that case,
    S[f] is copied to the scratch row, and the level's own contribution is subtracted there.

    Args:
        parameters: The parameter table.
        level_index: The level's index in `parameters`.
        field_index: The index of the level's FFM field.
        value: The level's feature value x.
        workspace: The workspace that holds the row's S.

    Returns:
        The offset in `workspace.field_sums` at which the level's S[f] starts.
    """
    field_sums = workspace.field_sums
    field_count = len(workspace.field_axis)
    factor_width = get_factor_width(workspace)
    sums_start = int(np.int64(field_index) * factor_width)
    if workspace.level_counts[field_index] < 2:
        return sums_start

    scratch_start = field_count * factor_width
    for offset in range(0, factor_width, LANE_COUNT):
        store_vector(
            field_sums, scratch_start + offset, load_vector(field_sums, sums_start + offset)
        )
    for group_index in range(len(workspace.factor_group_axis)):
        column_offset = (group_index * field_count + np.int64(field_index)) * FACTOR_GROUP_SIZE
        other_level_sums = load_halves(
            field_sums, sums_start + column_offset, sums_start + column_offset
        )
        other_level_sums -= value * load_halves(
            parameters, (level_index, column_offset), (level_index, column_offset)
        )
        store_halves(
            field_sums,
            scratch_start + column_offset,
            scratch_start + column_offset,
            other_level_sums,
        )
    return scratch_start
