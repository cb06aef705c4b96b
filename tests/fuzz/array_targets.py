"""Define the fuzz targets that load arrays: model files and online corrections.

After a mutation of a model's arrays or manifest, the checksums are recomputed, so that the loader
proceeds to validate the content. Each target takes `rng`, a `random.Random`. The fixture model
named "varied" has every field kind.
"""

import json
from contextlib import suppress
from functools import cache

import msgspec
import numpy as np

from bayesctr.workflows.inspection import summarize_importance
from bayesctr_featurestore.encoding.json_flattener import serialize_request
from bayesctr_model import serialization
from bayesctr_model.corrections import get_export_dtype, import_corrections
from tests.fixtures import MODEL_PATHS
from tests.fuzz.invariants import FIXTURE_ROWS, check_learning, check_prediction, create_events
from tests.fuzz.mutations import (
    generate_json_value,
    mutate_array,
    mutate_bytes,
    mutate_json_text,
    mutate_json_value,
)
from tests.support.data.model_fixtures import (
    load_fixture_model,
    read_arrays_and_manifest,
    serialize_with_checksums,
)

# A safetensors file starts with the length of its JSON header, as a little-endian 64-bit integer.
_LENGTH_PREFIX_BYTES = 8
# The index of the packed records in the MessagePack array of exported corrections.
_RECORDS_INDEX = 2


def fuzz_model_arrays(rng):
    """Mutate one or two arrays of a model file."""
    arrays, manifest = read_arrays_and_manifest(rng.choice(list(MODEL_PATHS)))
    # Include each empty array with a probability of only 0.1, because it has no values to mutate.
    array_names = [name for name in sorted(arrays) if arrays[name].size or rng.random() < 0.1]
    for name in rng.sample(array_names, rng.choice([1, 1, 1, 2])):
        arrays[name] = mutate_array(rng, arrays[name])
    _check_model_file(serialize_with_checksums(arrays, manifest))


def fuzz_model_manifest(rng):
    """Mutate the JSON manifest of a model file."""
    arrays, manifest = read_arrays_and_manifest(rng.choice(list(MODEL_PATHS)))
    # Shorten the list of per-sweep losses, which would otherwise receive nearly all mutations.
    manifest["training"]["trace"] = [0.5]
    _check_model_file(serialize_with_checksums(arrays, mutate_json_value(rng, manifest)))


def fuzz_model_header(rng):
    """Mutate the safetensors header of a model file or its length prefix, or truncate the file."""
    valid_file = MODEL_PATHS[rng.choice(list(MODEL_PATHS))].read_bytes()
    header_end_offset = _LENGTH_PREFIX_BYTES + int.from_bytes(
        valid_file[:_LENGTH_PREFIX_BYTES], "little"
    )
    header = mutate_json_text(rng, json.loads(valid_file[_LENGTH_PREFIX_BYTES:header_end_offset]))
    # Pad the header to a multiple of 8 bytes in nine cases in ten, and otherwise append one space.
    header += b" " * rng.choice([-len(header) % 8] * 9 + [1])
    mutated_header_file = (
        len(header).to_bytes(_LENGTH_PREFIX_BYTES, "little")
        + header
        + valid_file[header_end_offset:]
    )
    truncated_file = valid_file[: rng.randrange(len(valid_file))]
    wrong_length_file = rng.randbytes(_LENGTH_PREFIX_BYTES) + valid_file[_LENGTH_PREFIX_BYTES:]
    _check_model_file(rng.choice([*[mutated_header_file] * 8, truncated_file, wrong_length_file]))


def fuzz_corrections(rng):
    """Mutate online corrections in the format that Redis stores."""
    model = load_fixture_model("varied")
    valid_data, record_dtype = _export_valid_corrections()
    items = msgspec.msgpack.decode(valid_data)
    # Replace one item of the MessagePack array, or else one dtype field of the packed records.
    if rng.random() < 0.3:
        items[rng.randrange(len(items))] = generate_json_value(rng)
    else:
        records = np.frombuffer(items[_RECORDS_INDEX], record_dtype).copy()
        field_name = rng.choice(record_dtype.names)
        values = mutate_array(rng, records[field_name])
        if values.shape == records[field_name].shape:
            with np.errstate(all="ignore"):
                records[field_name] = values
        items[_RECORDS_INDEX] = records.tobytes()

    # Use the mutated `items` in three cases in four, and mutated raw bytes otherwise.
    mutated_data = mutate_bytes(rng, valid_data)
    with suppress(OverflowError):  # MessagePack cannot encode an integer of more than 64 bits.
        mutated_data = rng.choice([mutated_data, *[msgspec.msgpack.encode(items)] * 3])
    previous_corrections = rng.choice([None, import_corrections(model.posterior, None, valid_data)])
    corrections = import_corrections(model.posterior, previous_corrections, mutated_data)
    check_prediction(model.with_corrections(corrections), serialize_request({}, FIXTURE_ROWS))
    check_learning(model, create_events(FIXTURE_ROWS), corrections)


def _check_model_file(data):
    """Load a model from the bytes `data`, and then inspect it, predict and learn with it."""
    model = serialization.deserialize_model(data, "The model")
    json.dumps(summarize_importance(model, pair_count=3), allow_nan=False)
    json_rows = serialize_request({}, FIXTURE_ROWS)
    check_prediction(model, json_rows)
    updater = check_learning(model, create_events(FIXTURE_ROWS))
    check_prediction(updater.model, json_rows)


@cache
def _export_valid_corrections():
    """Return the first chunk of a valid corrections snapshot, and the dtype of its records."""
    updater = check_learning(load_fixture_model("varied"), create_events(FIXTURE_ROWS))
    snapshot_chunks, _ = updater.export_corrections()
    return snapshot_chunks[0], get_export_dtype(updater.model.scorer.corrections)


TARGETS = {
    "model_arrays": fuzz_model_arrays,
    "model_manifest": fuzz_model_manifest,
    "model_header": fuzz_model_header,
    "corrections": fuzz_corrections,
}
