"""Check an installed release for `helm test`. The only argument is the service's base URL.

The check sends no feedback, because the model would learn from it.
"""

import sys
import time

import msgspec

from bayesctr import Client, ServiceError
from bayesctr.settings import read_settings
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import Spec

MAX_ATTEMPTS = 5
"""The check is retried because a new pod's network policy can take seconds to apply."""
NO_MODEL_HINT = "If there is no model yet, publish one as `helm get notes RELEASE` describes."


def check_release(url: str, api_key: str) -> None:
    """Check prediction, the learner and authentication. Exit with a message if a check fails.

    Args:
        url: The base URL of the service.
        api_key: A key that the service accepts.

    Raises:
        ServiceError: If a request fails, in which case the caller retries.
    """
    with Client(url, api_key) as client:
        status = client.status()
        if not status["model"]:
            sys.exit(f"The service has no model. {status['problem'] or NO_MODEL_HINT}")
        input_columns = FeaturePlan(msgspec.convert(status["model"]["spec"], Spec)).inputs.values()
        # Send every column, because the spec may require any of them. The current Unix time is
        # valid as a timestamp, as a number and as a category.
        response = client.predict({column.name: int(time.time()) for column in input_columns})
    ctr = response["predictions"][0]["ctr"]
    print(f"Version {response['model']} predicts a click rate of {ctr}.")

    feedback = status["feedback"]
    if feedback["state"] in ("no_redis", "no_learner", "failing"):
        sys.exit(f"Feedback is not being learned: {feedback['state']}. {feedback['reason']}")
    print(f"The learner's state is {feedback['state']}.")

    try:
        with Client(url) as unauthenticated_client:
            unauthenticated_client.status()
    except ServiceError as error:
        if error.status != 401:
            raise
        print("The service rejects a request without the API key.")
    else:
        sys.exit("The service accepts a request without the API key.")


for attempt_index in range(MAX_ATTEMPTS):
    time.sleep(attempt_index)  # Linear backoff, in seconds.
    try:
        check_release(sys.argv[1], read_settings().api_keys[0])
        break
    except ServiceError as error:
        # An error without an HTTP status is a connection failure. A likely cause is that there is
        # no model, because the service's pods are not ready until they have one.
        failure_message = f"{error} {'' if error.status else NO_MODEL_HINT}"
else:
    sys.exit(failure_message)
