"""Provide models without training, and read and write the content of stored model files."""

import json
import zlib
from functools import cache

import numpy as np
import safetensors.numpy

from bayesctr_featurestore.encoding.vocabulary import FALLBACK_LEVELS_PER_FIELD, Vocabulary
from bayesctr_featurestore.spec.schema import read_spec
from bayesctr_model import serialization
from bayesctr_model.model import Model, create_placeholder_model
from bayesctr_model.posterior import Posterior, quantize_draws
from tests.fixtures import MODEL_PATHS


@cache
def load_fixture_model(name):
    """Return a cached model, which the caller must not modify.

    Args:
        name: Key of `MODEL_PATHS`, or "openrtb" for an untrained model with that built-in spec.
    """
    if name == "openrtb":
        return create_untrained_model(read_spec(name))
    return serialization.load_model(MODEL_PATHS[name])


def create_untrained_model(spec):
    """Return a rank-1 model for `spec` with only fallback levels and every parameter set to 0.1."""
    empty_keys = [np.empty(0, np.uint64)] * len(spec.fields)
    vocabulary = Vocabulary.from_keys(keys=empty_keys, bin_edges=empty_keys)
    level_count = FALLBACK_LEVELS_PER_FIELD * len(spec.fields)
    draw_count = 2
    rank = 1
    draws = np.full((draw_count, level_count, 1 + rank), 0.1, np.float32)
    parameters, quantization_steps = quantize_draws(draws)
    posterior = Posterior(
        bias=np.full(draw_count, 0.1, np.float32),
        parameters=parameters,
        quantization_steps=quantization_steps,
        fallback_variances=np.full((level_count, 1 + rank), 0.1, np.float32),
        explained_variance_fraction=np.full(level_count, 0.1, np.float32),
    )
    return Model(spec, vocabulary, posterior, create_placeholder_model().training)


def assert_valid_probabilities(probabilities):
    """Assert that every element of the array `probabilities` is in [0, 1], which excludes NaN."""
    assert ((probabilities >= 0) & (probabilities <= 1)).all(), probabilities


def read_arrays_and_manifest(name):
    """Return the arrays and the manifest of the file `MODEL_PATHS[name]`, without checksums.

    The manifest is the file's JSON metadata, such as the spec and the training summary.
    """
    arrays = safetensors.numpy.load_file(MODEL_PATHS[name])
    manifest = json.loads(arrays.pop("manifest").tobytes())
    del arrays["manifest_crc32"]
    del manifest["crc32"]
    return arrays, manifest


def serialize_with_checksums(arrays, manifest):
    """Return the bytes of a model file with correct checksums, even if its content is invalid.

    Args:
        arrays: Arrays of the model, keyed by stored name.
        manifest: Manifest of the model, without checksums.
    """
    checksums = {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}
    manifest_bytes = json.dumps(manifest | {"crc32": checksums}).encode()
    manifest_arrays = {
        "manifest": np.frombuffer(manifest_bytes, np.uint8),
        "manifest_crc32": np.array([zlib.crc32(manifest_bytes)], np.uint32),
    }
    return safetensors.numpy.save(arrays | manifest_arrays)
