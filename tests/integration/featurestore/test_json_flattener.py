"""Test the JSON flattener against a recursive implementation, on generated JSON."""

import json

from hypothesis import given
from hypothesis import strategies as st

from bayesctr_featurestore.encoding.json_flattener import CONTEXT_ROW
from bayesctr_featurestore.spec.schema import Field, Spec
from tests.support.encoded_values import compute_keys, encode_json

TEXTS = st.text(st.characters(exclude_categories=["Cs"]))  # UTF-8 cannot encode surrogates.
FLOATS = st.floats(allow_infinity=False)
JSON_KEYS = st.sampled_from(["a", "b", "a.b", "é\n😀"])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | TEXTS,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(JSON_KEYS, children),
    max_leaves=12,
)


def flatten_value(name, value):
    """Yield a (dotted name, scalar) pair for each scalar in `value`, which is named `name`.

    An empty list yields one pair with the scalar None.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten_value(f"{name}.{key}", item)
    elif isinstance(value, list):
        for item in value or [None]:
            yield from flatten_value(name, item)
    else:
        yield name, value


@given(st.lists(st.dictionaries(JSON_KEYS | TEXTS, JSON_VALUES)), st.booleans())
def test_flattener_maps_nested_objects_to_dotted_names_in_compact_or_indented_json(
    candidates, is_indented
):
    field_names = ["a", "a.b", "a.b.a", "a.b.é\n😀"]
    spec = Spec(
        label="click",
        fields=tuple(Field(name, "category") for name in field_names),
        # Declaring a nested column "NAME.x" lets the value of NAME be an object or a scalar.
        columns=tuple(f"{name}.x" for name in field_names),
    )
    json_style = {"indent": 1, "ensure_ascii": False} if is_indented else {"separators": ",:"}
    # The flattener reads the context and then the candidates, without the array's brackets.
    request_json = json.dumps([{"a": 1}, *candidates], **json_style)[1:-1].encode()

    features, unknown_names = encode_json(spec, request_json)

    # `expected_values` is indexed by (row index, field index), and starts with the context's "a".
    expected_values = {(CONTEXT_ROW, 0): [1]}
    for row_index, candidate in enumerate(candidates):
        for top_level_name, top_level_value in candidate.items():
            for name, value in flatten_value(top_level_name, top_level_value):
                if name in field_names:
                    field_index = field_names.index(name)
                    expected_values.setdefault((row_index, field_index), []).append(value)
    # An entry's `key` is the 64-bit encoding of its value, not a JSON key.
    expected_entries = [
        (row_index, field_index, key)
        for (row_index, field_index), values in expected_values.items()
        for key in compute_keys([values])
    ]
    entries = zip(features.rows, features.fields, features.keys, strict=True)
    assert sorted(entries) == sorted(expected_entries)
    top_level_names = {name for candidate in candidates for name in candidate}
    assert unknown_names == sorted(top_level_names - {*field_names, "click"})
