"""Test the documented size limits: an input within a limit is accepted, and a larger one is not.

The service's integration tests cover the limits on the size of a request's body and headers.
"""

import bz2
import gzip
import json
import lzma
from collections.abc import Callable
from compression import zstd
from typing import NamedTuple

import pytest

from bayesctr_common.errors import InputError, LimitError
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.encoding.encoder import MAX_VALUES
from bayesctr_featurestore.encoding.json_flattener import MAX_DEPTH, serialize_request
from bayesctr_featurestore.formats.text_chunks import MAX_LINE_CHARACTERS
from bayesctr_featurestore.spec.schema import Field, Spec, read_spec
from bayesctr_service.http.schemas import MAX_CANDIDATES
from tests.support.data.model_fixtures import (
    assert_valid_probabilities,
    create_untrained_model,
    load_fixture_model,
)


class RequestLimit(NamedTuple):
    """A test case for one limit on requests.

    Attributes:
        model_name: The fixture model to predict with. "varied" has fields of many kinds.
        create_request: Takes the size of the limited quantity, and returns a request's context and
            its list of candidates.
        accepted_size: A size within the limit.
        rejected_size: A size that exceeds the limit.
        message: A regular expression that must match a part of the error message.
    """

    model_name: str
    create_request: Callable
    accepted_size: int
    rejected_size: int
    message: str


def create_nested_request(depth):
    """Return a request whose context has a nesting depth of `depth`."""
    return {"site": 1, "x": json.loads("[" * (depth - 1) + "]" * (depth - 1))}, [{}]


def create_openrtb_request(imps):
    """Return a request with `MAX_CANDIDATES` candidates, which all select the last of `imps`.

    `imps` is the `imp` array of an OpenRTB bid request, which has one object per ad slot.
    """
    return {"imp": imps}, [{"imp_id": imps[-1]["id"]}] * MAX_CANDIDATES


REQUEST_LIMITS = {
    "nesting depth": RequestLimit(
        model_name="varied",
        create_request=create_nested_request,
        accepted_size=MAX_DEPTH,
        rejected_size=MAX_DEPTH + 1,
        message="nested",
    ),
    "values per field": RequestLimit(
        model_name="varied",
        # The separator of `tags` is "+".
        create_request=lambda size: ({"tags": "+".join("a" * size)}, [{}]),
        accepted_size=MAX_VALUES,
        rejected_size=10**6,
        message="1,000",
    ),
    "crossed values per request": RequestLimit(
        model_name="varied",
        # Each of the `size` candidates has a cross of its ad's brand with the 1,000 tags.
        create_request=lambda size: ({"tags": list(range(1000))}, [{"ad": "ad-1"}] * size),
        accepted_size=1900,
        rejected_size=MAX_CANDIDATES,
        message="2,000,000",
    ),
    "imp count": RequestLimit(
        model_name="openrtb",
        create_request=lambda size: create_openrtb_request(
            [{"id": index, "tagid": 1} for index in range(size)]
        ),
        accepted_size=100,
        rejected_size=200_000,
        message="values of imp",
    ),
    "imp text length": RequestLimit(
        model_name="openrtb",
        create_request=lambda size: create_openrtb_request([{"id": 1, "tagid": "x" * size}]),
        accepted_size=1000,
        rejected_size=8_000_000,
        message="values of imp",
    ),
}


@pytest.mark.parametrize("limit", REQUEST_LIMITS.values(), ids=list(REQUEST_LIMITS))
def test_predict_json_enforces_request_limit(limit):
    model = load_fixture_model(limit.model_name)

    def predict_request(size):
        return model.predict_json(serialize_request(*limit.create_request(size)), MAX_CANDIDATES)[0]

    assert_valid_probabilities(predict_request(limit.accepted_size))
    with pytest.raises(LimitError, match=limit.message):
        predict_request(limit.rejected_size)


def test_predict_json_limits_values_of_cross():
    fields = Field("a", "category"), Field("b", "category"), Field("ab", "cross", of=("a", "b"))
    model = create_untrained_model(Spec("click", fields))
    values = list(range(MAX_VALUES))

    # The cross has 10 * 100 values, which equals `MAX_VALUES`.
    predictions, _ = model.predict_json(
        serialize_request({"a": values[:10], "b": values[:100]}, [{}]), max_rows=1
    )
    assert_valid_probabilities(predictions)
    with pytest.raises(LimitError, match="ab crosses more than 1,000"):
        model.predict_json(serialize_request({"a": values, "b": values}, [{}]), max_rows=1)


def test_dataset_reads_line_of_maximum_length(tmp_path):
    # The label and its comma are the other 2 characters of the long line.
    (tmp_path / "log").write_text(f"click,site\n1,{'a' * (MAX_LINE_CHARACTERS - 2)}\n0,b\n")
    assert sum(map(len, Dataset(tmp_path / "log").read_batches())) == 2


@pytest.mark.parametrize("codec", [gzip, bz2, lzma, zstd], ids=["gzip", "bzip2", "xz", "zstd"])
def test_dataset_rejects_file_that_decompresses_to_ten_gigabyte_line(codec, tmp_path):
    # Each format allows concatenated streams, so the file is small and quick to build.
    compressed_megabyte = codec.compress(b"a" * (1 << 20))
    (tmp_path / "log").write_bytes(codec.compress(b"click,site\n1,") + compressed_megabyte * 10_240)
    with pytest.raises(LimitError, match="line 2 exceeds 1,048,576 characters"):
        list(Dataset(tmp_path / "log").read_batches())


@pytest.mark.parametrize("value", ["[" * 100_000, "1" * 10_000], ids=["deep", "long"])
def test_read_spec_rejects_value_beyond_toml_parser_limits(value, tmp_path):
    (tmp_path / "spec.toml").write_text(f"label = {value}")
    # The error message for an invalid spec ends with a command that "prints a valid spec".
    with pytest.raises(InputError, match="prints a valid spec"):
        read_spec(tmp_path / "spec.toml")
