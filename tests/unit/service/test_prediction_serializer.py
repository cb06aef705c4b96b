"""Test the JSON serialization of predictions."""

import json

import numpy as np
from hypothesis import given, strategies

from bayesctr_service.http.prediction_serializer import get_prediction_serializer

# The serializer writes at most 20 leading zeros, so values below 1e-21 lose precision.
PROBABILITIES = strategies.floats(2**-60, 1, exclude_max=True, width=32)


@given(strategies.lists(PROBABILITIES, min_size=5, max_size=5))
def test_serializer_round_trips_float32_and_writes_nan_as_null(values):
    # Two candidates, each with `ctr`, `std`, `low`, `high` and `sample`.
    predictions = np.array([values, [0, np.nan, 0, 0, 0]], np.float32).T
    predictions_json = get_prediction_serializer()(predictions).tobytes()
    generated_prediction, nan_prediction = json.loads(predictions_json)
    assert np.float32(list(generated_prediction.values())).tolist() == values
    assert nan_prediction == {"ctr": 0, "std": None, "low": 0, "high": 0, "sample": 0}
