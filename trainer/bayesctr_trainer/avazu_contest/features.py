"""Read the Avazu contest's training and test rows, and derive the features of Efimov (2015).

Efimov names four kinds of derived feature: crosses (which he calls blocks), counts, distinct counts
and likelihoods. He does not list their source columns, so this project chose those in the
`_*_FEATURES` constants. C14 and C17 are anonymized columns, which are treated as ad identifiers.

Every feature is stored as *codes*: one small integer for each row, which identifies its value.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bayesctr_common.array_types import BoolArray, Float32Array, Int64Array, UInt64Array
from bayesctr_common.distributed.communicator import Communicator
from bayesctr_common.errors import InputError
from bayesctr_common.kernels.hashing import GOLDEN_GAMMA, hash_keys
from bayesctr_common.timestamps import MICROSECONDS_PER_HOUR, MICROSECONDS_PER_MILLISECOND
from bayesctr_featurestore.batches.batch import Batch
from bayesctr_featurestore.batches.timestamps import parse_timestamp_column
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.fitting.aggregate_features import TIE_BREAK_BITS, AggregateFeatureFitter
from bayesctr_featurestore.fitting.column_builder import ColumnBuilder, FieldLevels
from bayesctr_featurestore.spec.execution_plan import COUNT, LIKELIHOOD, DerivationStep
from bayesctr_featurestore.spec.schema import Field, FieldKind, read_spec
from bayesctr_trainer.data.blocks import Block, build_blocks
from bayesctr_trainer.data.level_metadata import LevelMetadata
from bayesctr_trainer.data.training_set import TrainingSet
from bayesctr_trainer.data.validation_split import shuffle_sort_keys
from bayesctr_trainer.options import ProgressCallback

AVAZU_SPEC = read_spec("avazu")

_CATEGORICAL_COLUMNS = [field.name for field in AVAZU_SPEC.fields if field.kind == "category"]

_CROSS_FEATURES = {
    "placement": ("site_id", "app_id"),
    "placement_ad": ("site_id", "app_id", "C17"),
}
"""Features with one level for each combination of their sources' values.

In each `_*_FEATURES` constant, a feature's name maps to its *sources*: the names of the columns and
features that it is derived from. The feature "user" is the device id, or the IP address and device
model if that id is a placeholder. The feature "time" is the timestamp truncated to the hour.
"""

_COUNT_FEATURES = {
    "count1": ("user",),
    "count2": ("user", "time"),
    "count3": ("device_ip",),
    "count4": ("user", "placement"),
}
"""Features that count the other rows with the same combination of their sources' values."""

_DISTINCT_COUNT_FEATURES = {
    "placements_per_user": ("user", "placement"),
    "models_per_ip": ("device_ip", "device_model"),
}
"""Features that count the second source's distinct values in the other rows of a row's group.

The rows of a group have the same value of the first source.
"""

_LIKELIHOOD_FEATURES = {
    "placement_rate": ("placement", "C17", "C14"),
    "ad_rate": ("C17", "C14"),
}
"""Features that encode the smoothed click rate of a row's group in the earlier time periods.

The rate is expressed as a log odds ratio to the overall click rate, and binned.

The first source defines the coarsest groups, and each further source subdivides them.
"""

_LIKELIHOOD_BINS_PER_LOGIT = 4
"""Number of bins per unit of log odds. The base learners take only categorical features."""
_HOURS_PER_DAY = 24
_KEY_BITS = 64

type _FeatureCodes = dict[str, np.ndarray]


class ContestData(NamedTuple):
    """The features of the training rows, followed by those of the test rows.

    Attributes:
        training_set: All rows. The test rows have an impression count of 0.
        level_metadata: Metadata of the levels of `training_set`.
        feature_codes: Each feature's code in each row, by feature name. For the count features
            and "time", a larger code means a larger value.
        test_ids: The `id` of each test row, as text.
    """

    training_set: TrainingSet
    level_metadata: LevelMetadata
    feature_codes: _FeatureCodes
    test_ids: pa.ChunkedArray


def read_contest_data(
    train_dataset: Dataset, test_dataset: Dataset, seed: int, progress: ProgressCallback
) -> ContestData:
    """Read both click logs and derive the features.

    Args:
        train_dataset: Labeled rows with Avazu's columns.
        test_dataset: Rows to predict, with Avazu's columns and an `id`. Any labels are ignored.
        seed: Seed for the order of the test rows, and of training rows with the same timestamp.
        progress: Receives the number of rows read.

    Returns:
        The features of all rows.

    Raises:
        InputError: If a click log is empty, lacks a column or has an invalid value, or if all
            training rows have the same label.
    """
    feature_codes, timestamps, train_clicks, test_ids = _read_columns(
        train_dataset, test_dataset, progress
    )
    row_count = len(timestamps)
    is_labeled = np.arange(row_count) < len(train_clicks)
    # The test rows get the placeholder label False and a row weight of 0.
    clicks = np.pad(train_clicks, (0, len(test_ids)))
    row_weights = is_labeled.astype(np.float32)
    # A pseudorandom 64-bit key for each row.
    row_keys = hash_keys(np.arange(row_count, dtype=np.uint64) * GOLDEN_GAMMA)
    sort_keys = _compute_sort_keys(timestamps, is_labeled, row_keys, seed)

    feature_codes["time"] = _encode_as_codes(timestamps // MICROSECONDS_PER_HOUR)
    feature_codes["hour"] = _encode_as_codes(timestamps // MICROSECONDS_PER_HOUR % _HOURS_PER_DAY)
    _add_cross_features(feature_codes)
    _add_count_features(feature_codes, clicks, sort_keys)
    _add_likelihood_features(feature_codes, clicks, row_weights, sort_keys)

    blocks, field_levels = _build_feature_blocks(feature_codes)
    training_set = TrainingSet.from_blocks(Communicator(), blocks, clicks, row_keys, row_weights)
    return ContestData(
        training_set=training_set._replace(sort_keys=sort_keys),
        level_metadata=LevelMetadata.from_blocks(field_levels, blocks),
        feature_codes=feature_codes,
        test_ids=test_ids,
    )


def _read_columns(
    train_dataset: Dataset, test_dataset: Dataset, progress: ProgressCallback
) -> tuple[_FeatureCodes, Int64Array, BoolArray, pa.ChunkedArray]:
    """Read the training rows and then the test rows.

    Return the codes of the categorical columns and the timestamps in microseconds, both for all
    rows, followed by the training rows' labels and the test rows' ids.
    """
    builders = {name: ColumnBuilder(Field(name, "category")) for name in _CATEGORICAL_COLUMNS}
    timestamp_chunks: list[Int64Array] = []

    def add_batch(batch: Batch) -> None:
        for name, builder in builders.items():
            keys = batch.compute_keys(name)
            if len(keys) != len(batch):
                raise InputError(f"{batch.source}: {name} holds lists, expected one value per row.")
            builder.add_rows(keys, np.ones(len(keys), np.float32))
        timestamps = parse_timestamp_column(batch, "hour")
        if timestamps is None or not timestamps.all():  # A missing timestamp is 0.
            raise InputError(
                f"{batch.source}: hour needs a valid timestamp in each row, such as 14102100."
            )
        timestamp_chunks.append(timestamps)
        progress("rows", sum(map(len, timestamp_chunks)), None)

    # Report a missing id column now instead of after reading all training rows.
    next(test_dataset.map_batches(AVAZU_SPEC, lambda batch: batch.get_column("id")), None)

    click_chunks = []
    train_scan = train_dataset.map_labeled_batches(AVAZU_SPEC, lambda labeled_batch: labeled_batch)
    for labeled_batch in train_scan:
        add_batch(labeled_batch.batch)
        click_chunks.append(labeled_batch.clicks)
    id_chunks = []
    test_scan = test_dataset.read_batches(AVAZU_SPEC)
    for batch in test_scan:
        add_batch(batch)
        id_chunks.append(batch.get_column("id").cast(pa.large_string()))

    if not click_chunks:
        raise train_dataset.create_empty_error(train_scan.skipped_row_count)
    if not id_chunks:
        raise test_dataset.create_empty_error(test_scan.skipped_row_count)
    clicks = np.concatenate(click_chunks)
    if clicks.all() or not clicks.any():
        raise InputError(
            f"{train_dataset.name} has one class only. Training needs clicks and non-clicks."
        )
    feature_codes = {name: builder.key_indices for name, builder in builders.items()}
    return feature_codes, np.concatenate(timestamp_chunks), clicks, pa.chunked_array(id_chunks)


def _compute_sort_keys(
    timestamps: Int64Array, is_labeled: BoolArray, row_keys: UInt64Array, seed: int
) -> UInt64Array:
    """Return keys that sort the training rows by time, breaking ties at random.

    Test rows sort last, in random order. `AggregateFeatureFitter` splits the sorted rows into time
    periods, so a test row's likelihoods use all training rows except those in its own period.
    A key is the time in milliseconds, followed by `TIE_BREAK_BITS` random bits.
    """
    sort_times = np.where(is_labeled, timestamps, timestamps.max() + MICROSECONDS_PER_HOUR)
    milliseconds = sort_times.view(np.uint64) // np.uint64(MICROSECONDS_PER_MILLISECOND)
    tie_breakers = row_keys >> (_KEY_BITS - TIE_BREAK_BITS)
    return shuffle_sort_keys((milliseconds << TIE_BREAK_BITS) | tie_breakers, seed)


def _add_cross_features(feature_codes: _FeatureCodes) -> None:
    """Add "user" and the `_CROSS_FEATURES` to `feature_codes`."""
    # The most frequent device id is assumed to be a placeholder. In the rows that have it, the IP
    # address and device model identify the user.
    device_id_codes = feature_codes["device_id"]
    placeholder_code = np.bincount(device_id_codes).argmax()
    ip_and_model_keys = _hash_features(feature_codes, "device_ip", "device_model")
    user_keys = np.where(device_id_codes != placeholder_code, device_id_codes, ip_and_model_keys)
    feature_codes["user"] = _encode_as_codes(user_keys)
    for name, sources in _CROSS_FEATURES.items():
        feature_codes[name] = _encode_as_codes(_hash_features(feature_codes, *sources))


def _add_count_features(
    feature_codes: _FeatureCodes, clicks: BoolArray, sort_keys: UInt64Array
) -> None:
    """Add the counts and distinct counts. As in Efimov (2015), they include the test rows."""
    unit_row_weights = np.ones(len(clicks), np.float32)
    fitter = AggregateFeatureFitter(Communicator(), clicks, unit_row_weights, sort_keys)
    # The step only selects the kind of feature. The keys of its sources are passed to `fit`.
    count_step = DerivationStep(COUNT, field_index=0, sources=())
    for name, sources in _COUNT_FEATURES.items():
        group_keys = _hash_features(feature_codes, *sources)
        feature_codes[name] = _encode_as_codes(
            fitter.fit(count_step, [group_keys], alpha=None).keys
        )
    for name, (group_source, value_source) in _DISTINCT_COUNT_FEATURES.items():
        group_keys = _hash_features(feature_codes, group_source)
        # With a second array of keys, `fit` counts the distinct `pair_keys` in each group.
        pair_keys = _hash_features(feature_codes, group_source, value_source)
        feature_codes[name] = _encode_as_codes(
            fitter.fit(count_step, [group_keys, pair_keys], alpha=None).keys
        )


def _add_likelihood_features(
    feature_codes: _FeatureCodes,
    clicks: BoolArray,
    row_weights: Float32Array,
    sort_keys: UInt64Array,
) -> None:
    """Add the binned `_LIKELIHOOD_FEATURES`, computed from the rows with a positive weight."""
    fitter = AggregateFeatureFitter(Communicator(), clicks, row_weights, sort_keys)
    likelihood_step = DerivationStep(LIKELIHOOD, field_index=0, sources=())
    for name, sources in _LIKELIHOOD_FEATURES.items():
        nested_group_keys = [  # From the finest grouping to the coarsest.
            _hash_features(feature_codes, *sources[:depth]) for depth in range(len(sources), 0, -1)
        ]
        log_odds_ratios = fitter.fit(likelihood_step, nested_group_keys, alpha=None).values
        feature_codes[name] = _encode_as_codes(
            np.rint(_LIKELIHOOD_BINS_PER_LOGIT * log_odds_ratios)
        )


def _build_feature_blocks(feature_codes: _FeatureCodes) -> tuple[list[Block], list[FieldLevels]]:
    """Encode each feature as a field, except "time", which only groups and sorts the rows."""
    blocks: list[Block] = []
    field_levels: list[FieldLevels] = []
    first_level_id = 0
    for name, codes in feature_codes.items():
        if name == "time":
            continue
        is_count = name in _COUNT_FEATURES or name in _DISTINCT_COUNT_FEATURES
        kind: FieldKind = "number" if is_count else "category"
        builder = ColumnBuilder(Field(name, kind))
        keys = codes + np.uint64(1)  # The key 0 means that a value is missing.
        builder.add_rows(keys, np.ones(len(keys), np.float32))
        column, levels = builder.build_column(Communicator(), first_level_id, weights=None)
        blocks += build_blocks(Communicator(), column)
        field_levels.append(levels)
        # The additional id is for the pooled level, which represents the field's rare values.
        first_level_id += levels.level_count + 1
    return blocks, field_levels


def _hash_features(feature_codes: _FeatureCodes, *names: str) -> UInt64Array:
    """Hash each row's combination of the features `names` into one key."""
    keys = np.full(len(feature_codes[names[0]]), GOLDEN_GAMMA)
    for name in names:
        keys = hash_keys(keys + feature_codes[name])
    return keys


def _encode_as_codes(values: np.ndarray) -> np.ndarray:
    """Replace each value with its index among the sorted distinct values, in the smallest dtype."""
    distinct_values, codes = np.unique(values, return_inverse=True)
    return codes.astype(np.min_scalar_type(len(distinct_values)))
