"""Simulate the wide click log, which has the structure of Avazu's public click log.

It has 22 categorical fields whose values have skewed frequencies. Two of the fields, the device id
and the IP address, have a high cardinality.
"""

from typing import NamedTuple

import numpy as np
import polars as pl

from bayesctr_featurestore.formats.writers import write_frames
from bayesctr_featurestore.spec.schema import Field, Spec
from bayesctr_featurestore.spec_inference.resolver import ResolvedSpec
from bayesctr_trainer.simulation import sample_zipf

CONTEXT_CARDINALITIES = {
    "hour": 240,
    "exchange": 7,
    "position": 7,
    "site": 3000,
    "site_domain": 4000,
    "site_category": 22,
    "app": 4000,
    "app_domain": 250,
    "app_category": 28,
    "device": 150_000,
    "address": 600_000,
    "device_model": 5000,
    "device_type": 5,
    "connection": 4,
}
"""The number of possible values of each context field. "address" is the IP address."""
CANDIDATE_CARDINALITIES = {
    "ad": 2000,
    "width": 8,
    "height": 9,
    "campaign": 400,
    "format": 4,
    "category": 60,
    "advertiser": 160,
    "agency": 60,
}
"""The number of possible values of each candidate field."""
_CARDINALITIES = CONTEXT_CARDINALITIES | CANDIDATE_CARDINALITIES
# By default, these fields have strings of 8 hexadecimal digits, and the other fields have integers.
_HEXADECIMAL_FIELDS = {
    "site",
    "site_domain",
    "app",
    "app_domain",
    "device",
    "address",
    "device_model",
    "campaign",
    "advertiser",
}

WIDE_SPEC = Spec("click", tuple(Field(name, "category") for name in _CARDINALITIES))
WIDE_RESOLVED_SPEC = ResolvedSpec(WIDE_SPEC, {})
INTERACTION_SCALE = 0.2
"""The `interaction_scale` that the benchmarks use when they need feature interactions."""

_BIAS = -1.7
_WEIGHT_STANDARD_DEVIATION = 0.2
_INTERACTION_RANK = 3
_ROWS_PER_CHUNK = 1_000_000


class IdDistribution(NamedTuple):
    """The distribution of an id field: floor(cardinality * u ** skew), with u uniform in [0, 1).

    Attributes:
        cardinality: Number of possible ids.
        skew: Exponent of u. With 1 the ids are uniform, and higher values favor low ids.
        present_fraction: Fraction of the rows that have an id. The other rows get id 0.
    """

    cardinality: int
    skew: float
    present_fraction: float = 1


def create_wide_log(
    row_count: int,
    seed: int,
    id_distributions: dict[str, IdDistribution] | None = None,
    interaction_scale: float = 0,
) -> pl.DataFrame:
    """Return a click log with a "click" column and the fields of `WIDE_SPEC`.

    Args:
        row_count: Number of rows.
        seed: Random seed for sampling the rows. The true parameters are the same for every seed.
        id_distributions: Distributions that replace the default Zipf distribution, by field name.
        interaction_scale: Standard deviation of the true factors, through which context fields
            interact with candidate fields. With 0, the true model is linear.
    """
    row_rng = np.random.default_rng([seed, 1])
    weight_rng = np.random.default_rng(0)
    factor_rng = np.random.default_rng(1)
    columns = {}
    logits = np.full(row_count, _BIAS)
    # Index 0 holds each row's sum of context factors, and index 1 its sum of candidate factors.
    factor_sums = np.zeros((2, row_count, _INTERACTION_RANK)) if interaction_scale else None

    for field_name, cardinality in _CARDINALITIES.items():
        if id_distributions and field_name in id_distributions:
            cardinality, skew, present_fraction = id_distributions[field_name]
            value_indices = (cardinality * row_rng.random(row_count) ** skew).astype(int)
            value_indices[row_rng.random(row_count) >= present_fraction] = 0
            columns[field_name] = pl.Series(_hash_to_uint32(value_indices)).cast(pl.String)
        else:
            value_indices = sample_zipf(row_rng, cardinality, row_count)
            values = weight_rng.permutation(cardinality)
            if field_name in _HEXADECIMAL_FIELDS:
                values = [f"{_hash_to_uint32(int(value)):08x}" for value in values]
            columns[field_name] = pl.Series(values).gather(value_indices)
        logits += weight_rng.normal(0, _WEIGHT_STANDARD_DEVIATION, cardinality)[value_indices]
        if interaction_scale:
            factors = factor_rng.normal(0, interaction_scale, (cardinality, _INTERACTION_RANK))
            factor_sums[int(field_name in CANDIDATE_CARDINALITIES)] += factors[value_indices]

    if interaction_scale:
        # Center the sums, so that the interaction has no effect on the mean logit.
        context_factors, candidate_factors = factor_sums - factor_sums.mean(axis=1, keepdims=True)
        logits += (context_factors * candidate_factors).sum(axis=1)
    # A logistic random number is below a logit with probability sigmoid(logit).
    return pl.DataFrame({"click": row_rng.logistic(size=row_count) < logits, **columns})


def write_wide_log(path, row_count, id_distributions=None):
    """Write a click log from `create_wide_log` to a file, in chunks of up to one million rows.

    Args:
        path: Output file. Its extension selects the format.
        row_count: Number of rows. The chunks use the seeds from 1 up, so `create_wide_log` with
            seed 0 returns an independent test set.
        id_distributions: Distributions that replace the default Zipf distribution, by field name.
    """
    chunks = (
        create_wide_log(min(_ROWS_PER_CHUNK, row_count - first_row_index), seed, id_distributions)
        for seed, first_row_index in enumerate(range(0, row_count, _ROWS_PER_CHUNK), start=1)
    )
    write_frames(chunks, path)


def _hash_to_uint32(integers):
    """Apply Knuth's multiplicative hash, which maps consecutive integers to pseudorandom ids."""
    return integers * 2654435761 % 2**32
