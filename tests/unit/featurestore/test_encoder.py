"""Test the conversion of JSON values and Arrow table values to keys and feature values."""

from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bayesctr_common.errors import InputError, LimitError
from bayesctr_featurestore.batches.batch import Batch
from bayesctr_featurestore.encoding.encoder import MAX_VALUES, Encoder
from bayesctr_featurestore.encoding.value_keys import (
    MISSING_KEY,
    NOT_AVAILABLE_TOKENS,
    NULL_TOKENS,
    decode_numbers,
)
from bayesctr_featurestore.spec.execution_plan import InputColumn
from tests.support.encoded_values import FIELD_NAME, compute_keys, encode_values

MAX_PARSED_NUMBER = 9.99e297  # `parse_number` limits absolute values to less than 1e298.
TEXTS = st.text(st.characters(exclude_categories=["Cs"]))  # UTF-8 cannot encode surrogates (Cs).
FLOATS = st.floats(allow_infinity=False)
DECIMAL_TEXTS = st.from_regex(r"-?(0|[1-9][0-9]{0,2})(\.[0-9]{1,3})?(e[-+][0-2])?", fullmatch=True)
TIME_RANGE = datetime(2000, 1, 1), datetime(2030, 1, 1)
# Each strategy generates the values of one column type.
COLUMN_VALUE_STRATEGIES = [
    TEXTS,
    FLOATS,
    st.datetimes(*TIME_RANGE),
    st.datetimes(*TIME_RANGE, timezones=st.just(UTC)),
    st.datetimes(*TIME_RANGE, timezones=st.just(timezone(timedelta(hours=-5.5)))),
    st.integers(-(2**63), 2**63 - 1),
    st.booleans(),
    st.lists(TEXTS),
]


@pytest.mark.parametrize(
    "equivalent_values",
    [
        [1, "1", 1.0, "1.0", " 1 ", "1.", True, "true", "10e-1", np.int8(1), np.array([1.0])],
        [0, "0", -0.0, "0.00", False],
        [None, "", "  ", "null", float("nan"), [], pd.NA, pd.NaT, np.float32("nan")],
        ["2024-05-10T09:30:00Z", "2024-05-10 09:30:00.000", datetime(2024, 5, 10, 9, 30)],
        ["2024-05-10", "2024-05-10 00:00:00+00:00"],
        [1e22, 10**22, "1.0E22", "10000000000000000000000.0"],
        [1e-5, "0.00001", ".00001"],
        ["é", ["é", "é"], ["é", None]],
    ],
)
def test_category_key_is_equal_for_all_formats_of_a_value(equivalent_values):
    keys = compute_keys(equivalent_values)
    assert len(keys) == len(equivalent_values)
    assert len(set(keys)) == 1


def test_category_key_never_rounds_or_merges_ids():
    ids = ["7", "007", "07", "+7", "-7", "70", "0.7"]
    ids += ["12e45678", "12e45679", "120e45677", "1e3", 1000]
    ids += [2**63, 2**63 + 1, "9" * 40, "9" * 39 + "8", "NA", None, "a", "A", "1.2.3", "-", "."]
    ids += [f"2024-05-10 {time}" for time in ["01:00", "10:00", "00:10", "01:00+01", "01:00-01"]]
    assert len(set(compute_keys(ids))) == len(ids)


def test_keys_match_those_in_stored_models():
    # Model files store keys, so a change to these values would invalidate existing models.
    assert compute_keys(["85f751fd", 4687]).tolist() == [0xDA0368FB89EB5F11, 0x5BAAB1D413CCA427]
    # `ZERO_KEY` plus the upper 32 bits of the float64 1.5.
    assert compute_keys([1.5], "number").tolist() == [(1 << 32) + 0x3FF80000]


@given(st.lists(DECIMAL_TEXTS, min_size=2, max_size=20))
def test_category_keys_are_equal_exactly_when_numbers_are_equal(texts):
    texts += [f"{Decimal(text):.12f}" for text in texts]  # A second format of each number.
    key_number_pairs = set(zip(compute_keys(texts), map(Decimal, texts), strict=True))
    # The three counts are equal only if the mapping between keys and numbers is one-to-one.
    assert (
        len(key_number_pairs)
        == len({key for key, _ in key_number_pairs})
        == len({number for _, number in key_number_pairs})
    )


@given(st.lists(st.floats(-MAX_PARSED_NUMBER, MAX_PARSED_NUMBER) | st.integers(), min_size=2))
def test_number_keys_preserve_order(numbers):
    keys = compute_keys(sorted(numbers), "number").astype(np.int64)
    assert (np.diff(keys) >= 0).all()


@pytest.mark.xfail(strict=True, reason="parse_number clamps the exponent but keeps the mantissa.")
def test_number_keys_preserve_order_at_1e298():
    smaller_key, larger_key = compute_keys([9e297, 1e298], "number")
    assert smaller_key <= larger_key


def test_decode_numbers_inverts_encoding_to_six_digits():
    numbers = [-1234.5678, -1e-9, 0, 0.1, 1.5, 3e30]
    assert_allclose(decode_numbers(compute_keys(numbers, "number")), numbers, rtol=1e-6)


def test_not_available_tokens_are_missing_only_in_number_fields():
    assert (compute_keys(NULL_TOKENS) == MISSING_KEY).all()
    assert (compute_keys(NOT_AVAILABLE_TOKENS) != MISSING_KEY).all()
    assert (compute_keys(NULL_TOKENS + NOT_AVAILABLE_TOKENS, "number") == MISSING_KEY).all()


@given(st.one_of(st.lists(st.none() | values, min_size=1) for values in COLUMN_VALUE_STRATEGIES))
def test_encoder_returns_equal_features_for_tables_and_requests(values):
    encoder = Encoder({0: InputColumn(FIELD_NAME)})
    batch = Batch(pa.table({FIELD_NAME: values}), source="table", format_location=str)
    table_features = batch.encode_input(encoder, field_index=0)
    for table_array, request_array in zip(table_features, encode_values(values), strict=True):
        assert table_array.tolist() == request_array.tolist()


def test_encoder_ignores_order_and_duplicates_in_multi_valued_field():
    list_features = encode_values([["a", "b", "a"]])
    text_features = encode_values(["b, a,"], separator=",")
    expected_keys = sorted(compute_keys(["a", "b"]))
    assert sorted(list_features.keys) == sorted(text_features.keys) == expected_keys
    assert list_features.values.tolist() == text_features.values.tolist()
    # Each of n distinct values has the feature value 1 / sqrt(n).
    assert text_features.values.tolist() == pytest.approx([0.5**0.5] * 2)


def test_encoder_sums_sparse_values_by_index_and_drops_zeros():
    features = encode_values(["5:2  9:-0.5 5:1 3:0 "], kind="sparse", separator=" ")
    assert features.keys.tolist() == compute_keys([5, 9]).tolist()
    assert features.values.tolist() == [3, -0.5]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("number", "cheap"),
        ("number", "inf"),
        ("sparse", "172:"),
        ("sparse", "-3:1"),
        ("sparse", "1:1e30"),
    ],
)
def test_encoder_reports_row_field_and_text_of_invalid_value(kind, value):
    with pytest.raises(InputError, match=rf'candidates\[1\]: {FIELD_NAME} has "{value}", expected'):
        encode_values([1, value], kind)


def test_encoder_rejects_more_than_max_values_in_a_field():
    assert len(compute_keys([list(range(MAX_VALUES))])) == MAX_VALUES
    with pytest.raises(LimitError):
        compute_keys([list(range(MAX_VALUES + 1))])
