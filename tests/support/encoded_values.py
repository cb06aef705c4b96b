"""Encode Python values the way that the service encodes a request."""

import numpy as np

from bayesctr_featurestore.encoding.encoder import Encoder
from bayesctr_featurestore.encoding.json_flattener import (
    JsonFlattener,
    decode_unknown_names,
    flatten_json,
    format_request_location,
    serialize_request,
)
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import Field, Spec

FIELD_NAME = "value"
_MAX_ROW_COUNT = 10**6


def encode_json(spec, request_json):
    """Return the `SparseFeatures` of a request, and the JSON keys that `spec` does not know.

    Args:
        spec: Spec whose input columns to encode.
        request_json: Comma-separated JSON objects as bytes: the context, and then each candidate.
    """
    inputs = FeaturePlan(spec).inputs
    name_table = JsonFlattener(inputs, [spec.label, *spec.columns]).name_table
    json_bytes = np.frombuffer(request_json, np.uint8)
    has_context_per_row = False
    texts, unknown_names, *_ = flatten_json(
        json_bytes, name_table, _MAX_ROW_COUNT, has_context_per_row
    )
    features = Encoder(inputs).encode(texts, format_request_location)
    return features, decode_unknown_names(unknown_names)


def encode_values(values, kind="category", separator=""):
    """Return the `SparseFeatures` of one field named `FIELD_NAME`.

    Args:
        values: The field's value in each row.
        kind: The field's kind.
        separator: The separator of the items of a multi-valued field, or "" for a single value.
    """
    spec = Spec("click", (Field(FIELD_NAME, kind, separator),))
    features, _ = encode_json(
        spec, serialize_request({}, [{FIELD_NAME: value} for value in values])
    )
    return features


def compute_keys(values, kind="category"):
    """Return the 64-bit keys that encode `values` in a field of kind `kind`."""
    return encode_values(values, kind).keys
