"""Test that loading rejects corrupt data with valid checksums. tests/fuzz has more cases."""

import msgspec
import numpy as np
import pytest

from bayesctr_common.errors import InputError
from bayesctr_model.corrections import Corrections, export_corrections, import_corrections
from bayesctr_model.serialization import deserialize_model
from tests.support.data.model_fixtures import (
    load_fixture_model,
    read_arrays_and_manifest,
    serialize_with_checksums,
)

FIXTURE_NAME = "varied"  # The stored model that has every field kind.


@pytest.mark.parametrize(
    ("array_name", "corrupt_array", "expected_cause"),
    [
        ("sfm.steps", lambda array: array + 1e19, "posterior.quantization_steps contains"),
        ("sfm.bias", lambda array: np.array(array[0]), "Expected `array` of length >= 1"),
        ("statistics.keys", lambda array: np.full_like(array, 7), "statistics.keys contains 7"),
        ("statistics.values", lambda array: array + 3e38, "statistics.values contains"),
        ("tables.values", lambda array: array + 3e38, "tables.values contains"),
        ("importance.effects", lambda array: array + np.nan, "importance.effects contains NaN"),
        ("importance.levels", lambda array: array > 0, "importance.level_counts has dtype bool"),
    ],
)
def test_deserialize_model_rejects_invalid_array(array_name, corrupt_array, expected_cause):
    """`corrupt_array` is a function that maps the stored array to an invalid one."""
    arrays, manifest = read_arrays_and_manifest(FIXTURE_NAME)
    # The unmodified arrays load without an error.
    deserialize_model(serialize_with_checksums(arrays, manifest), source="The model")

    arrays[array_name] = corrupt_array(arrays[array_name])

    with pytest.raises(InputError, match=f"The model is corrupt.*{expected_cause}"):
        deserialize_model(serialize_with_checksums(arrays, manifest), source="The model")


@pytest.mark.parametrize(
    ("row_index", "state_value", "slot_count"),
    [
        pytest.param(-1, 1, 8, id="negative row index"),
        pytest.param(0, -1, 8, id="negative state"),
        pytest.param(0, 3e38, 8, id="state too large"),
        pytest.param(0, 1, 2**31, id="slot count too large"),
    ],
)
def test_import_corrections_rejects_out_of_range_values(row_index, state_value, slot_count):
    posterior = load_fixture_model(FIXTURE_NAME).posterior
    corrections = Corrections.create_empty(posterior)
    corrections.row_state[row_index] = state_value
    [chunk] = export_corrections(posterior, corrections, np.array([row_index]))
    # Replace the chunk's first element, which is its online slot count. A count of 8 is valid.
    _, l1_penalty, packed_rows = msgspec.msgpack.decode(chunk)
    corrupt_chunk = msgspec.msgpack.encode([slot_count, l1_penalty, packed_rows])

    with pytest.raises(InputError, match="learning reset"):
        import_corrections(posterior, corrections=None, data=corrupt_chunk)
