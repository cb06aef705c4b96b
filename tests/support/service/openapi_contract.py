"""Check a route against the service's OpenAPI document, with requests from Schemathesis."""

import schemathesis
from hypothesis import HealthCheck, given, settings, strategies
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import positive_data_acceptance

_REJECTION_STATUS_CODES = [400, 413, 415, 422, 503]


def check_route_contract(http_client, method, path):
    """Assert that a route's responses to generated requests conform to the OpenAPI document.

    POST routes also receive invalid requests, which they must reject.

    Args:
        http_client: `httpx.Client` for a running service that has no API key.
        method: HTTP method, in lowercase.
        path: Path of the route in the OpenAPI document.
    """
    document = http_client.get("/openapi.json").json()
    # Remove the authentication requirement, because the service under test has no API key.
    document["paths"][path][method].pop("security", None)
    config = schemathesis.Config.from_dict(
        {"checks": {"negative_data_rejection": {"expected-statuses": _REJECTION_STATUS_CODES}}}
    )
    operation = schemathesis.openapi.from_dict(document, config=config)[path][method]
    modes = list(GenerationMode) if method == "post" else [GenerationMode.POSITIVE]

    @given(strategies.one_of([operation.as_strategy(mode) for mode in modes]))
    @settings(max_examples=100, suppress_health_check=list(HealthCheck))
    def check_case(case):
        # Do not require that every schema-valid request is accepted: the service rejects a request
        # that has none of the model's fields.
        case.call_and_validate(
            str(http_client.base_url), excluded_checks=[positive_data_acceptance]
        )

    check_case()
