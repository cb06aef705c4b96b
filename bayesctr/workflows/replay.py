"""Replay a labeled dataset through a running service, and measure its predictions."""

import secrets
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from bayesctr.client import Client
from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.batches.encoding import check_columns
from bayesctr_featurestore.datasets.dataset import Dataset
from bayesctr_featurestore.spec.execution_plan import FeaturePlan
from bayesctr_featurestore.spec.schema import Spec
from bayesctr_model.metrics import Metrics, compute_metrics
from bayesctr_trainer.options import ProgressCallback

LEARNING_TIMEOUT_SECONDS = 90
"""Timeout of each wait for the learner or a replica to apply feedback.

The timeout allows for a learner that must first compile its kernels.
"""
_POLL_INTERVAL_SECONDS = 0.005

type _Response = dict[str, Any]


class ModelRevision(NamedTuple):
    """Identifies the live model's parameters at one point in time.

    Attributes:
        version: Model version, as the HTTP API reports it.
        revision: Number of online updates that have been applied to that version.
    """

    version: str
    revision: int


def replay_dataset(
    client: Client,
    dataset: Dataset,
    *,
    learn: bool,
    rows_per_request: int,
    progress: ProgressCallback,
) -> Metrics:
    """Send each row to `/predict`, and return the metrics of the predictions.

    Args:
        client: Client of the service.
        dataset: Labeled rows, which are replayed in order.
        learn: Whether to send the rows of each request to `/feedback` afterwards, and wait until
            the learner has applied them. This changes the live model.
        rows_per_request: Number of rows in each request.
        progress: Called after each request as `progress("rows", replayed_row_count, None)`.

    Raises:
        BayesctrError: The service has no model. With `learn`, also if learning is off or paused,
            or if the feedback is not applied within `LEARNING_TIMEOUT_SECONDS`.
        InputError: The dataset is empty or lacks columns of the model's spec.
        ServiceError: A request failed.
    """
    model_status = client.status()["model"]
    if model_status is None:
        raise BayesctrError("The service has no model. Run `bayesctr train LOG --publish`.")
    spec = msgspec.convert(model_status["spec"], Spec)
    plan = FeaturePlan(spec)
    column_names = [column.name for column in plan.inputs.values()]
    # The learner drops duplicate event ids, so each replay needs a unique id prefix.
    event_id_prefix = f"replay-{secrets.token_hex(8)}"

    all_labels: list[bool] = []
    predicted_ctrs: list[float] = []
    min_revision = wait_until_learned(client) if learn else None
    for labeled_batch in dataset.map_labeled_batches(spec, transform=lambda batch: batch):
        check_columns(labeled_batch.batch, plan)
        batch_rows = labeled_batch.batch.to_records(column_names)
        batch_labels = labeled_batch.clicks.tolist()
        for start_index in range(0, len(labeled_batch.batch), rows_per_request):
            rows = batch_rows[start_index : start_index + rows_per_request]
            labels = batch_labels[start_index : start_index + rows_per_request]
            predictions = predict_at_revision(client, min_revision, rows)
            predicted_ctrs += [prediction["ctr"] for prediction in predictions]
            if learn:
                impressions = _build_impressions(
                    rows, labels, event_id_prefix, first_index=len(all_labels)
                )
                client.feedback(impressions)
                min_revision = wait_until_learned(client)
            all_labels += labels
            progress("rows", len(all_labels), None)  # The total row count is unknown.
    if not all_labels:
        raise dataset.create_empty_error()
    return compute_metrics(np.array(all_labels), np.array(predicted_ctrs, np.float32))


def wait_until_learned(client: Client) -> ModelRevision:
    """Wait until the learner has read every event that the service accepted before this call.

    Args:
        client: Client of the service.

    Returns:
        The version and revision that include those events.

    Raises:
        BayesctrError: Learning is off or paused, or the wait timed out.
    """
    accepted_count = client.status()["feedback"]["accepted"]

    def is_learned(status: _Response) -> bool:
        feedback = status["feedback"]
        if feedback["state"] in ("off", "paused"):
            raise BayesctrError(f"The service is not learning. {feedback['reason']}")
        read_count = feedback["accepted"] - feedback["unread"]
        # In the state "no_clicks", the learner is running but receives only impressions. In a
        # state other than "learning" or "no_clicks", such as "catching_up", the wait continues.
        return read_count >= accepted_count and feedback["state"] in ("learning", "no_clicks")

    status = _poll_until(client.status, is_learned, lambda status: status["feedback"]["reason"])
    return ModelRevision(status["model"]["version"], status["feedback"]["revision"])


def predict_at_revision(
    client: Client, min_revision: ModelRevision | None, rows: list[dict[str, Any]]
) -> list[dict[str, float]]:
    """Predict `rows`, and retry until the replica that responds has reached `min_revision`.

    Args:
        client: Client of the service.
        min_revision: Oldest acceptable revision, or None to accept any. A response from another
            model version is accepted too, because revisions of two versions are not comparable.
        rows: Field values of each candidate.

    Returns:
        The prediction for each row, as in the response of `/predict`.

    Raises:
        BayesctrError: No replica reached the revision before the timeout.
    """

    def is_up_to_date(response: _Response) -> bool:
        if min_revision is None or response["model"] != min_revision.version:
            return True
        return bool(response["revision"] >= min_revision.revision)

    response = _poll_until(
        lambda: client.predict(context={}, candidates=rows),
        is_up_to_date,
        lambda _response: "The replica has not applied the learner's updates.",
    )
    return list(response["predictions"])


def _build_impressions(
    rows: list[dict[str, Any]], labels: list[bool], id_prefix: str, first_index: int
) -> list[dict[str, Any]]:
    """Return a labeled impression event for each row, with ids numbered from `first_index`."""
    return [
        {"type": "impression", "id": f"{id_prefix}-{index}", "features": row, "clicked": label}
        for index, (row, label) in enumerate(zip(rows, labels, strict=True), first_index)
    ]


def _poll_until(
    send_request: Callable[[], _Response],
    is_done: Callable[[_Response], bool],
    get_timeout_reason: Callable[[_Response], str | None],
) -> _Response:
    """Repeat `send_request` until `is_done` accepts a response, and return that response.

    Raises:
        BayesctrError: `LEARNING_TIMEOUT_SECONDS` elapsed. The message ends with the result of
            `get_timeout_reason` for the last response.
    """
    deadline = time.monotonic() + LEARNING_TIMEOUT_SECONDS
    while not is_done(response := send_request()):
        if time.monotonic() > deadline:
            reason = get_timeout_reason(response) or ""
            raise BayesctrError(
                f"Feedback was not learned in {LEARNING_TIMEOUT_SECONDS} s. {reason}"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
    return response
