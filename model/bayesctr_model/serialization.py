"""Read and write model files. The format is safetensors, so loading a file executes no code.

Arrays are named `component.array`. The array `manifest` holds JSON with the format version, the
spec, the training summary and the CRC-32 of every component array. The array `manifest_crc32`
holds the CRC-32 of the manifest.
"""

import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
import safetensors.numpy

from bayesctr_common.array_types import UInt8Array
from bayesctr_common.array_validation import validate_range
from bayesctr_common.errors import InputError, quote_value
from bayesctr_common.files import write_atomically
from bayesctr_common.kernels.simd import copy_aligned
from bayesctr_featurestore.encoding.derived_features import PRESENT_KEY
from bayesctr_featurestore.encoding.encoder import MAX_SPARSE_VALUE
from bayesctr_featurestore.encoding.lookup_table import LookupRecords, compute_record_ids
from bayesctr_featurestore.encoding.value_keys import ZERO_KEY
from bayesctr_featurestore.encoding.vocabulary import Vocabulary
from bayesctr_featurestore.spec.execution_plan import REAL
from bayesctr_featurestore.spec.schema import Spec
from bayesctr_model.feature_importance import FeatureImportance
from bayesctr_model.model import Model
from bayesctr_model.posterior import Posterior
from bayesctr_model.scoring.ensemble import Embeddings, Ensemble, StackingWeights
from bayesctr_model.scoring.target_statistics import TargetStatistics
from bayesctr_model.scoring.trees import Forest
from bayesctr_model.training_summary import TrainingSummary

FORMAT_VERSION = 1

_ARRAY_NAMES = {
    "vocabulary": ("slot_keys", "slot_levels", "bin_edges", "bin_offsets"),
    "sfm": ("bias", "parameters", "steps", "fallback_variances", "absorbed"),
    "statistics": ("ids", "lengths", "keys", "values"),
    "tables": ("ids", "lengths", "keys", "values"),
    "importance": ("effects", "levels"),
    "mixing": ("weights", "is_novel"),
    "embeddings": ("rows", "weights", "fields", "vectors", "slots"),
    "tallies": ("table", "crosses", "field_columns", "is_number"),
    "oblivious": ("features", "thresholds", "leaves"),
    "branching": ("features", "thresholds", "leaves"),
}
"""The stored array names of each component, in the attribute order of the component's NamedTuple.
The names are part of the file format, and may differ from the attribute names. For example,
"tallies" is `Ensemble.target_statistics`, and "statistics" is `Model.statistics`. `_build_model`
maps each component to its class."""

_MAX_NUMBER_KEY_DISTANCE = 0x7E400000
"""The difference between `ZERO_KEY` and the key of about 1e300. The key of every number that the
encoder produces is within `_MAX_NUMBER_KEY_DISTANCE` of `ZERO_KEY`."""

_HEADER_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header, as a little-endian uint64."""
_NUMPY_DTYPES = {
    "BOOL": "?",
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    "F32": "<f4",
    "F64": "<f8",
}
"""The NumPy dtype of each supported safetensors dtype, such as "<i4" for "I32"."""


class _ArrayHeader(msgspec.Struct):
    """The description of one array in the safetensors header."""

    dtype: str = msgspec.field(name="dtype")
    shape: Annotated[list[int], msgspec.Meta(min_length=1)] = msgspec.field(name="shape")
    data_offsets: tuple[int, int] = msgspec.field(name="data_offsets")


class _ManifestVersion(msgspec.Struct):
    """The part of the manifest that every format version has."""

    format_version: int = msgspec.field(name="format_version")


class _Manifest(_ManifestVersion):
    """The manifest of the current format version."""

    spec: Spec = msgspec.field(name="spec")
    training: TrainingSummary = msgspec.field(name="training")
    link_mean_rate: Annotated[float, msgspec.Meta(ge=0, lt=1)] = msgspec.field(name="tangent_rate")
    crc32: dict[str, int] = msgspec.field(name="crc32")


def serialize_model(model: Model) -> bytes:
    """Return the contents of a model file.

    Args:
        model: The model. Its online corrections and entity table updates are not stored.
    """
    components: dict[str, Iterable[np.ndarray]] = {
        "vocabulary": model.vocabulary,
        "sfm": model.posterior,
        "statistics": model.statistics,
        "tables": model.tables,
        "importance": model.importance,
        "mixing": model.ensemble.stacking,
        "embeddings": model.ensemble.embeddings,
        "tallies": model.ensemble.target_statistics,
        "oblivious": model.ensemble.oblivious_forest,
        "branching": model.ensemble.depthwise_forest,
    }
    arrays = {
        f"{component_name}.{array_name}": array
        for component_name, component in components.items()
        for array_name, array in zip(_ARRAY_NAMES[component_name], component, strict=True)
    }
    manifest = _Manifest(
        format_version=FORMAT_VERSION,
        spec=model.spec,
        training=model.training,
        link_mean_rate=model.scorer.link_mean_rate,
        crc32={name: zlib.crc32(array.data) for name, array in arrays.items()},
    )
    manifest_json = msgspec.json.encode(manifest)
    arrays["manifest"] = np.frombuffer(manifest_json, np.uint8)
    arrays["manifest_crc32"] = np.array([zlib.crc32(manifest_json)], np.uint32)
    return safetensors.numpy.save(arrays)


def deserialize_model(data: UInt8Array | bytes, source: str) -> Model:
    """Validate the contents of a model file and construct the model.

    Args:
        data: The contents. If it is a writable array, the model may share its memory.
        source: The name of the file or model version, for error messages.

    Returns:
        The model, with no online corrections.

    Raises:
        InputError: The data is corrupt, is not a model, or has an unsupported format version.
    """
    try:
        arrays = _parse_safetensors(np.require(np.frombuffer(data, np.uint8), requirements="W"))
        if arrays["manifest_crc32"].tolist() != [zlib.crc32(arrays["manifest"].data)]:
            raise InputError("the manifest fails its checksum")
        version = msgspec.json.decode(arrays["manifest"].data, type=_ManifestVersion).format_version
        if version == FORMAT_VERSION:
            return _build_model(arrays)
    except (KeyError, ValueError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"{source} is corrupt, or is not a bayesctr model: {cause}. "
            "Copy it again, or create one with `bayesctr train`."
        ) from error
    raise InputError(
        f"{source} has format version {version}, and this release reads {FORMAT_VERSION}. "
        "Upgrade bayesctr."
    )


def _parse_safetensors(data: UInt8Array) -> dict[str, np.ndarray]:
    """Return the arrays of a safetensors file as views of `data`.

    The `safetensors` reader copies each array while it holds the GIL, which would stall requests.
    """
    header_end = _HEADER_LENGTH_BYTES + int.from_bytes(
        data[:_HEADER_LENGTH_BYTES].tobytes(), "little"
    )
    header_json = data[_HEADER_LENGTH_BYTES:header_end].data
    body = data[header_end:]
    arrays = {}
    for name, header in msgspec.json.decode(header_json, type=dict[str, _ArrayHeader]).items():
        start, end = header.data_offsets
        arrays[name] = body[start:end].view(_NUMPY_DTYPES[header.dtype]).reshape(header.shape)
        if not arrays[name].flags.aligned:
            raise InputError(f"the array {quote_value(name)} is not aligned to its dtype")
    return arrays


def _build_model(arrays: dict[str, np.ndarray]) -> Model:
    """Verify the checksum of each component array, and construct the model."""
    manifest = msgspec.json.decode(arrays["manifest"].data, type=_Manifest)

    def load_array(name: str) -> np.ndarray:
        if zlib.crc32(arrays[name].data) != manifest.crc32[name]:
            raise InputError(f"{name} fails its checksum")
        return copy_aligned(arrays[name])

    def load_component[Component](name: str, component_type: Callable[..., Component]) -> Component:
        return component_type(*(load_array(f"{name}.{suffix}") for suffix in _ARRAY_NAMES[name]))

    model = Model(
        spec=manifest.spec,
        vocabulary=load_component("vocabulary", Vocabulary),
        posterior=load_component("sfm", Posterior),
        training=manifest.training,
        statistics=load_component("statistics", LookupRecords),
        tables=load_component("tables", LookupRecords),
        importance=load_component("importance", FeatureImportance),
        ensemble=Ensemble(
            stacking=load_component("mixing", StackingWeights),
            embeddings=load_component("embeddings", Embeddings),
            target_statistics=load_component("tallies", TargetStatistics),
            oblivious_forest=load_component("oblivious", Forest),
            depthwise_forest=load_component("branching", Forest),
        ),
        link_mean_rate=manifest.link_mean_rate,
    )
    _validate_lookup_values(model)
    return model


def _validate_lookup_values(model: Model) -> None:
    """Reject lookup records that would give a row an out-of-range or NaN feature value x.

    Online learning from such a row would corrupt the corrections of the bias, which all rows use.
    """
    statistics = model.statistics
    # The record of a `real` field holds the keys of the quantiles from which x is computed.
    quantile_record_ids = [
        compute_record_ids(step.field_index, np.array([PRESENT_KEY]))
        for step in model.plan.steps
        if step.kind == REAL
    ]
    is_quantile_record = np.isin(statistics.ids, quantile_record_ids)
    quantile_keys = statistics.keys[np.repeat(is_quantile_record, statistics.lengths)]
    validate_range(
        "statistics.keys",
        quantile_keys,
        ZERO_KEY - _MAX_NUMBER_KEY_DISTANCE,
        ZERO_KEY + _MAX_NUMBER_KEY_DISTANCE,
    )
    validate_range("statistics.values", statistics.values, -MAX_SPARSE_VALUE, MAX_SPARSE_VALUE)
    validate_range("tables.values", model.tables.values, -MAX_SPARSE_VALUE, MAX_SPARSE_VALUE)


def save_model(model: Model, path: Path) -> None:
    """Write a model file atomically.

    Args:
        model: The model to save.
        path: The file to create or replace.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialize_model(model))


def load_model(path: Path) -> Model:
    """Load a model from a file.

    Args:
        path: The model file.

    Raises:
        InputError: The file does not exist or is not a valid model.
    """
    return deserialize_model(read_model_file(path), str(path))


def read_model_file(path: Path) -> UInt8Array:
    """Return the contents of a model file as a writable array, without validating them.

    Args:
        path: The model file.

    Raises:
        InputError: The file does not exist.
    """
    if not path.is_file():
        raise InputError(
            f"There is no model at {path}. Create one with `bayesctr train LOG --out {path}`."
        )
    return np.fromfile(path, np.uint8)
