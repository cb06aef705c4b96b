"""Simulate click logs and /predict requests that match the built-in `avazu` spec."""

import json

import polars as pl

from bayesctr_featurestore.spec.schema import read_spec
from tests.support.data.wide_dataset import INTERACTION_SCALE, create_wide_log

AVAZU_SPEC = read_spec("avazu")
# The columns are the row id, the label, 14 context columns and 8 candidate columns, in that order.
CONTEXT_COLUMNS = list(AVAZU_SPEC.columns[2:16])
CANDIDATE_COLUMNS = list(AVAZU_SPEC.columns[16:])
REQUEST_BODY_COUNT = 1000

_FIRST_TIMESTAMP = 14102100  # Avazu writes times as YYMMDDHH.


def create_avazu_log(row_count, seed):
    """Return a click log from `create_wide_log`, with Avazu's column names and time format.

    Args:
        row_count: Number of rows.
        seed: Random seed with which the rows are sampled.
    """
    click_log = create_wide_log(row_count, seed, interaction_scale=INTERACTION_SCALE)
    click_log.columns = AVAZU_SPEC.columns[1:]  # The simulated rows have no row id.
    # Convert hours since the start to YYMMDDHH, in which adding 100 advances the date by one day.
    hour_index = pl.col("hour")
    return click_log.with_columns(
        hour=_FIRST_TIMESTAMP + 100 * (hour_index // 24) + hour_index % 24
    )


def write_request_bodies(path, candidate_count):
    """Write `REQUEST_BODY_COUNT` different /predict bodies, one per line and without spaces.

    The rows use seeds 1 and 2, so they include values that a model trained on seed 0 has not seen.

    Args:
        path: File to write.
        candidate_count: Number of candidates in each request.
    """
    contexts = create_avazu_log(REQUEST_BODY_COUNT, seed=1)[CONTEXT_COLUMNS].to_dicts()
    all_candidates = create_avazu_log(REQUEST_BODY_COUNT * candidate_count, seed=2)
    candidate_groups = all_candidates[CANDIDATE_COLUMNS].iter_slices(candidate_count)
    with path.open("w") as output_file:
        for context, candidates in zip(contexts, candidate_groups, strict=True):
            body = {"context": context, "candidates": candidates.to_dicts()}
            print(json.dumps(body, separators=(",", ":")), file=output_file)
