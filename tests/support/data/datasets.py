"""Simulate a click log that has every field kind, encode click logs, and compare models."""

import msgspec
import numpy as np
import polars as pl
from numpy.testing import assert_allclose, assert_array_equal

from bayesctr_common.distributed.communicator import Communicator
from bayesctr_featurestore.spec.schema import Field, Spec, Table
from bayesctr_featurestore.spec_inference.entity_tables import add_entity_tables
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_trainer.data.memory_budget import MemoryBudget
from bayesctr_trainer.data.preprocessing import encode_dataset
from bayesctr_trainer.simulation import AdSimulator, sample_zipf

ALL_FIELD_KINDS_SPEC = Spec(
    "click",
    (
        *(Field(name, "category") for name in ("site", "device", "ad", "user")),
        Field("floor_price", "number"),
        Field("tags", "category", separator="+"),
        Field("pairs", "sparse", separator=" "),
        Field("price", "real", of=("floor_price",)),
        Field("hour", "hour", of=("time",)),
        Field("weekday", "weekday", of=("time",)),
        Field("day", "day", of=("time",)),
        Field("brand", "category"),
        Field("topics", "category", separator="+"),
        Field("brand_tags", "cross", of=("brand", "tags", "weekday")),
        Field("user_rows", "count", of=("user", "day")),
        Field("site_users", "distinct", of=("site",), values=("user",)),
        Field("rate", "likelihood", of=("brand", "ad", "device"), alpha=15),
    ),
    tables=(Table("ad", ("brand", "topics")),),
)
"""A spec with a field of every kind. "brand" and "topics" are columns of `AD_TABLE`."""
# The entity table that `ALL_FIELD_KINDS_SPEC` joins on "ad". Each ad has 0 to 3 topics.
AD_TABLE = pl.DataFrame(
    [
        (f"ad-{ad_number}", f"brand-{ad_number % 5}", "+".join("xyz"[: ad_number % 4]))
        for ad_number in range(1, 300)
    ],
    schema=["ad", "brand", "topics"],
    orient="row",
)

_MULTI_TAG_ROW_COUNT = 500
_TAG_CARDINALITY = 12
_TAGS_PER_MULTI_TAG_ROW = 4
_USER_CARDINALITY = 20_000


def create_resolved_spec():
    """Return `ALL_FIELD_KINDS_SPEC` as a `ResolvedSpec` with `AD_TABLE` attached."""
    return add_entity_tables(ResolvedSpec(ALL_FIELD_KINDS_SPEC, {}), [("ad", AD_TABLE)])


def create_all_field_kinds_log(row_count, click_rate=0.1):
    """Return a deterministic click log with the input columns of `ALL_FIELD_KINDS_SPEC`.

    The last tenth of the rows duplicates the first tenth. Only the first 500 rows, and their
    duplicates, have more than one tag.

    Args:
        row_count: Number of rows, including the duplicates.
        click_rate: Mean click probability.
    """
    rng = np.random.default_rng(0)
    duplicate_count = row_count // 10
    original_count = row_count - duplicate_count
    impressions = AdSimulator(click_rate).simulate_impressions(rng, original_count)
    tag_shape = (original_count, _TAGS_PER_MULTI_TAG_ROW)
    tag_ids = sample_zipf(rng, _TAG_CARDINALITY, tag_shape).astype(str)
    tags = [
        "+".join(row_tags) if row_index < _MULTI_TAG_ROW_COUNT else str(row_tags[0])
        for row_index, row_tags in enumerate(tag_ids)
    ]
    # Each row has two `index:value` pairs, as in the libFM format.
    pairs = [
        f"{row_index % 3}:{row_index % 7 + 1} {3 + row_index % 2}:0.5"
        for row_index in range(original_count)
    ]
    click_log = impressions.select("click", "site", "device", "ad", "floor_price").with_columns(
        time=rng.integers(1_700_000_000, 1_700_900_000, original_count),
        user=sample_zipf(rng, _USER_CARDINALITY, original_count),
        tags=pl.Series(tags),
        pairs=pl.Series(pairs),
    )
    return pl.concat([click_log, click_log.head(duplicate_count)])


def encode_training_data(dataset, resolved_spec, communicator=None, *, keep_sort_keys=False):
    """Return the `EncodedDataset` of a click log, with the default memory limit.

    Args:
        dataset: Click log, or this process's partition of it.
        resolved_spec: Fields to encode.
        communicator: Group of processes that encode together. The default is a single process.
        keep_sort_keys: Whether to retain the per-row keys that `compute_row_order` needs.
    """
    communicator = communicator or Communicator()
    return encode_dataset(
        dataset,
        resolved_spec,
        communicator,
        MemoryBudget(communicator, limit_gb=None),
        lambda *_: None,  # Ignore progress reports.
        keep_sort_keys=keep_sort_keys,
    )


def assert_models_close(actual, expected):
    """Assert that the models `actual` and `expected` are equal, within rounding tolerances.

    Fewer than 1% of the weights and factors may differ by more than the tolerance.
    """
    assert actual.spec == expected.spec
    assert _remove_loss_trace(actual.training) == _remove_loss_trace(expected.training)
    assert_allclose(actual.training.loss_trace, expected.training.loss_trace, rtol=1e-3)
    for actual_array, expected_array in zip(actual.vocabulary, expected.vocabulary, strict=True):
        assert_array_equal(actual_array, expected_array)
    assert_allclose(actual.posterior.bias, expected.posterior.bias, atol=1e-3)

    actual_parameters = _dequantize_parameters(actual.posterior)
    expected_parameters = _dequantize_parameters(expected.posterior)
    tolerance = min(1e-3, 0.2 * np.abs(actual_parameters).mean())
    # Rounding can change an accept-or-reject decision in rejection sampling, which gives that
    # parameter an unrelated value. Allow 1% of the parameters to differ for that reason.
    assert np.mean(np.abs(actual_parameters - expected_parameters) < tolerance) > 0.99


def _remove_loss_trace(training_summary):
    return msgspec.structs.replace(training_summary, loss_trace=())


def _dequantize_parameters(posterior):
    return posterior.parameters * posterior.quantization_steps[:, None, None]
