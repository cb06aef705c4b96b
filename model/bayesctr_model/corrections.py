"""Store and serialize corrections: the deltas that online learning adds to each posterior draw.

The corrections are the state of FTRL-Proximal (see `bayesctr_trainer.online.ftrl`). The learner
exports the rows of its arrays that change, and the replicas import them. In this module, a row is
not an impression. It holds the state of one model parameter, and its index is:

    0                       for the bias
    1 + j                   for the weight of the level with id j
    from 1 + level_count    for the online slots. Each has rank + 1 rows: its weight and its factors

An online slot holds a value that is not in the vocabulary, such as a new ad. The slots form a
set-associative cache: a value may occupy any slot in the set that its hash selects.
"""

from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from bayesctr_common.array_types import Float32Array, Int64Array, UInt64Array
from bayesctr_common.array_validation import validate_range
from bayesctr_common.errors import InputError
from bayesctr_common.kernels.jit import inline_kernel
from bayesctr_common.kernels.simd import SimdVector, allocate_aligned_zeros, load_vector
from bayesctr_common.kernels.simd_math import maximum, minimum
from bayesctr_model.posterior import Posterior

BIAS_ROW = 0

# The columns of `Corrections.row_state`.
LEARNING_RATE = 0  # 0 for a row that has never been updated.
SQUARED_GRADIENT_SUM = 1  # FTRL's n, the sum of the squared gradients.
L2_PENALTY = 2  # FTRL's lambda_2, the strength of L2 regularization.
# The running maximum of the root mean square of d logit / d parameter, and at least 1 after the
# row's first update. It scales the learning rate.
MAX_DERIVATIVE = 3
_STATE_COLUMN_COUNT = 4

SLOTS_PER_SET = 4
SLOT_COUNT_MULTIPLE = 2 * SLOTS_PER_SET
"""The slots are divided into two equal partitions, for low- and for high-cardinality fields. Each
partition has a whole number of sets."""
NO_SLOT = -1

_HIGH_CARDINALITY_THRESHOLD = 0.9
"""The `explained_variance_fraction` above which a fallback level is high-cardinality."""
_TARGET_CHUNK_BYTES = 1 << 20
# The bounds that `import_corrections` enforces.
_MAX_STATE_VALUE = 1e30
_MAX_CORRECTION = 1e12


class Corrections(NamedTuple):
    """The FTRL state. A correction is `-learning_rate * soft_threshold(z, l1_penalty)`.

    Attributes:
        z_sums: FTRL's gradient accumulator z, with shape (row count, draw count). The last axis is
            padded to whole SIMD vectors.
        row_state: The state that the draws of a row share, with shape (row count, 4). The columns
            are `LEARNING_RATE` to `MAX_DERIVATIVE`.
        slot_keys: The `hash_field_key` of the value in each online slot, or 0 if it is free.
        l1_penalty: The strength of L1 regularization, FTRL's lambda_1.
    """

    z_sums: Float32Array
    row_state: Float32Array
    slot_keys: UInt64Array
    l1_penalty: float

    @classmethod
    def create_empty(
        cls, posterior: Posterior, max_new_levels: int = 1, l1_penalty: float = 0
    ) -> Corrections:
        """Create all-zero corrections, whose pages use no physical memory until they are written.

        Args:
            posterior: The posterior to correct.
            max_new_levels: The number of online slots, which is rounded up to a multiple of
                `SLOT_COUNT_MULTIPLE`.
            l1_penalty: The strength of L1 regularization, FTRL's lambda_1.
        """
        level_count, coordinate_count, padded_draw_count = posterior.parameters.shape
        slot_count = -(-max_new_levels // SLOT_COUNT_MULTIPLE) * SLOT_COUNT_MULTIPLE
        row_count = 1 + level_count + slot_count * coordinate_count
        return cls(
            z_sums=allocate_aligned_zeros(row_count, padded_draw_count),
            row_state=np.zeros((row_count, _STATE_COLUMN_COUNT), np.float32),
            slot_keys=np.zeros(slot_count, np.uint64),
            l1_penalty=float(l1_penalty),
        )


@inline_kernel
def soft_threshold_negated(z_sums: SimdVector, l1_penalty: float) -> SimdVector:
    """Return -z shrunk toward zero. The result times the learning rate is the correction.

    Args:
        z_sums: FTRL's accumulator z in each lane.
        l1_penalty: The amount by which the absolute value shrinks.
    """
    return minimum(maximum(z_sums, -l1_penalty), l1_penalty) - z_sums


@inline_kernel
def compute_correction(
    corrections: Corrections, row_index: int, first_draw_index: int
) -> SimdVector:
    """Return the corrections to one parameter in consecutive draws, one per lane.

    Args:
        corrections: The FTRL state.
        row_index: The parameter's row index in `corrections`.
        first_draw_index: The index of the draw in the first SIMD lane.
    """
    z_sums = load_vector(corrections.z_sums, (row_index, first_draw_index))
    learning_rate = corrections.row_state[row_index, LEARNING_RATE]
    return soft_threshold_negated(z_sums, corrections.l1_penalty) * learning_rate


@inline_kernel
def is_high_cardinality(posterior: Posterior, fallback_level_id: int) -> bool:
    """Return whether a fallback level pooled many values that rarely recur, such as user ids.

    Args:
        posterior: The model's posterior.
        fallback_level_id: The id of the fallback level to classify.
    """
    return bool(
        posterior.explained_variance_fraction[fallback_level_id] > _HIGH_CARDINALITY_THRESHOLD
    )


@inline_kernel
def find_slot_set(
    posterior: Posterior, corrections: Corrections, fallback_level_id: int, value_hash: np.uint64
) -> int:
    """Return the index of the first of the `SLOTS_PER_SET` online slots that a value may occupy.

    High-cardinality fields use the second half of the slots, and all other fields use the first.
    New user ids therefore cannot evict new ads.

    Args:
        posterior: The model's posterior.
        corrections: The FTRL state.
        fallback_level_id: The id of the value's fallback level.
        value_hash: The `hash_field_key` of the value.
    """
    sets_per_partition = len(corrections.slot_keys) // SLOT_COUNT_MULTIPLE
    # Scale the upper 32 bits of the hash to the range of set indices, without a division.
    set_index = np.int64(value_hash >> np.uint64(32)) * sets_per_partition >> 32
    partition_index = is_high_cardinality(posterior, fallback_level_id)
    return SLOTS_PER_SET * int(sets_per_partition * partition_index + set_index)


@inline_kernel
def find_online_slot(
    posterior: Posterior, corrections: Corrections, fallback_level_id: int, value_hash: np.uint64
) -> int:
    """Return the index of the online slot that a value occupies, or `NO_SLOT`.

    Args:
        posterior: The model's posterior.
        corrections: The FTRL state.
        fallback_level_id: The id of the value's fallback level.
        value_hash: The `hash_field_key` of the value.
    """
    first_slot_index = find_slot_set(posterior, corrections, fallback_level_id, value_hash)
    for slot_index in range(first_slot_index, first_slot_index + SLOTS_PER_SET):
        if corrections.slot_keys[slot_index] == value_hash:
            return slot_index
    return NO_SLOT


@inline_kernel
def get_slot_first_row(posterior: Posterior, slot_index: int) -> int:
    """Return the row index of an online slot's weight. The rows of its factors follow.

    Args:
        posterior: The model's posterior.
        slot_index: The index of the online slot.
    """
    level_count = len(posterior.quantization_steps)
    return 1 + level_count + slot_index * int(posterior.parameters.shape[1])


class _Chunk(msgspec.Struct, array_like=True):
    """Exported rows. The attributes are serialized by position, so their order must not change.

    Attributes:
        slot_count: The number of online slots of the exported corrections.
        l1_penalty: The `l1_penalty` of the exported corrections.
        packed_rows: The rows, in the layout that `get_export_dtype` returns.
    """

    slot_count: Annotated[int, msgspec.Meta(ge=1, le=10**7)]
    l1_penalty: Annotated[float, msgspec.Meta(ge=0, le=1e6)]
    packed_rows: bytes


def get_export_dtype(corrections: Corrections) -> np.dtype[np.void]:
    """Return the binary layout of one exported row: its index, slot key, state and z.

    Args:
        corrections: The FTRL state, which determines the number of draws.
    """
    padded_draw_count = corrections.z_sums.shape[1]
    return np.dtype(
        [
            ("row", "<i4"),
            ("slot_key", "<u8"),
            ("row_state", "<f4", _STATE_COLUMN_COUNT),
            ("z_sums", "<f4", padded_draw_count),
        ]
    )


def _compute_slot_indices(posterior: Posterior, row_indices: Int64Array) -> Int64Array:
    """Return the online slot index of each row. It is negative for the bias and trained levels."""
    level_count = len(posterior.quantization_steps)
    return (row_indices - 1 - level_count) // (1 + posterior.rank)


def export_corrections(
    posterior: Posterior, corrections: Corrections, row_indices: Int64Array
) -> list[bytes]:
    """Serialize rows of the corrections, for a snapshot or an incremental update.

    Args:
        posterior: The model's posterior.
        corrections: The FTRL state.
        row_indices: The indices of the rows to export.

    Returns:
        One or more chunks of at most about 1 MiB, each of which `import_corrections` accepts.
    """
    dtype = get_export_dtype(corrections)
    chunk_count = 1 + len(row_indices) * dtype.itemsize // _TARGET_CHUNK_BYTES
    serialized_chunks = []
    for chunk_row_indices in np.array_split(row_indices, chunk_count):
        records = np.empty(len(chunk_row_indices), dtype)
        records["row"] = chunk_row_indices
        # Rows without a slot get the key of slot 0, which `import_corrections` ignores.
        records["slot_key"] = corrections.slot_keys[
            _compute_slot_indices(posterior, chunk_row_indices).clip(0)
        ]
        records["row_state"] = corrections.row_state[chunk_row_indices]
        records["z_sums"] = corrections.z_sums[chunk_row_indices]
        chunk = _Chunk(len(corrections.slot_keys), corrections.l1_penalty, records.tobytes())
        serialized_chunks.append(msgspec.msgpack.encode(chunk))
    return serialized_chunks


def import_corrections(
    posterior: Posterior, corrections: Corrections | None, data: bytes
) -> Corrections:
    """Overwrite rows of the corrections with one exported chunk.

    Args:
        posterior: The model's posterior.
        corrections: The FTRL state to update in place, or None to start from zeros.
        data: One chunk from `export_corrections`.

    Returns:
        The updated corrections.

    Raises:
        InputError: The chunk is corrupt or does not match `posterior`.
    """
    try:
        chunk = msgspec.msgpack.decode(data, type=_Chunk)
        if corrections is None:
            corrections = Corrections.create_empty(posterior, chunk.slot_count, chunk.l1_penalty)
        records = np.frombuffer(chunk.packed_rows, get_export_dtype(corrections))
        _validate_records(records)
        row_indices = records["row"].astype(np.int64)
        corrections.row_state[row_indices] = records["row_state"]
        corrections.z_sums[row_indices] = records["z_sums"]
    except (ValueError, IndexError) as error:
        raise InputError(
            f"The online corrections are corrupt: {error}. Run `bayesctr learning reset`."
        ) from error
    slot_indices = _compute_slot_indices(posterior, row_indices)
    has_online_slot = slot_indices >= 0
    corrections.slot_keys[slot_indices[has_online_slot]] = records["slot_key"][has_online_slot]
    return corrections


def _validate_records(records: np.ndarray) -> None:
    """Reject negative row indices, and values that could cause NaN in online learning.

    The upper bounds are far above the values that the learner produces.
    """
    max_abs_z = np.abs(records["z_sums"]).max(axis=1)
    validate_range("row", records["row"], 0, np.inf)
    validate_range("row_state", records["row_state"], 0, _MAX_STATE_VALUE)
    validate_range("abs(z_sums)", max_abs_z, 0, _MAX_STATE_VALUE)
    max_corrections = max_abs_z.astype(np.float64) * records["row_state"][:, LEARNING_RATE]
    validate_range("abs(z_sums) * learning_rate", max_corrections, 0, _MAX_CORRECTION)
