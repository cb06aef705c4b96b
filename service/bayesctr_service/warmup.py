"""Compile the service's Numba kernels at startup, so that no request waits for the compiler."""

from msgspec import Raw

from bayesctr_featurestore.encoding.timestamp_parser import parse_time
from bayesctr_featurestore.events import Event, EventEncoder
from bayesctr_model.model import compile_scoring_kernels, create_placeholder_model
from bayesctr_service.http.prediction_serializer import get_prediction_serializer
from bayesctr_service.metrics.feature_coverage import count_value_kinds


def compile_service_kernels() -> None:
    """Compile the kernels of all routes, or load them from Numba's cache, using dummy inputs."""
    compile_scoring_kernels()
    get_prediction_serializer()
    parse_time("2024-05-10", name="time")  # Feedback events can have a `time` string.

    model = create_placeholder_model()  # Its only field is "price".
    count_value_kinds(model, b'{"price": 1}, {}')  # A context and one empty candidate.
    impression = Event(type="impression", id="1", features=Raw(b'{"price": 1}'))
    EventEncoder(model.spec, []).encode_batch([impression])
