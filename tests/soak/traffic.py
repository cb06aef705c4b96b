"""Send prediction requests and feedback continuously, and record the outcome of each."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import bayesctr
from tests.soak.check_results import CheckResult
from tests.support.online.feedback_harness import create_click, create_impression
from tests.support.polling import wait_until

CONTEXT = {"site": "site-1"}
CANDIDATES = [{"ad": f"ad-{index}"} for index in range(1, 21)]

_PREDICT_INTERVAL_SECONDS = 0.025
_BATCH_INTERVAL_SECONDS = 0.1
_IMPRESSIONS_PER_BATCH = 50
_LATE_CLICK_DELAY_BATCHES = 20
"""The number of batches from an impression to its late click. They outlast the join window."""
_DUPLICATE_BATCH_PROBABILITY = 0.1


def create_feedback_batch(batch_index, rng):
    """Return the events of one batch in random order.

    The id of an impression, modulo 5, selects its label and its click event:

    0. It is labeled as clicked.
    1. It is labeled as not clicked.
    2. It is unlabeled, and its click is in the same batch.
    3. It is unlabeled, and its click is in a later batch, after the join window.
    4. It is unlabeled, and has no click.

    Args:
        batch_index: Index of the batch, which determines the impression ids.
        rng: `random.Random` that chooses the features and the order.
    """
    first_id = _IMPRESSIONS_PER_BATCH * batch_index
    impression_ids = range(first_id, first_id + _IMPRESSIONS_PER_BATCH)
    clicked_ids = [impression_id for impression_id in impression_ids if impression_id % 5 == 2]
    if batch_index >= _LATE_CLICK_DELAY_BATCHES:
        # Add the late clicks of the batch that is `_LATE_CLICK_DELAY_BATCHES` batches older.
        id_difference = _IMPRESSIONS_PER_BATCH * _LATE_CLICK_DELAY_BATCHES
        clicked_ids += [
            impression_id - id_difference
            for impression_id in impression_ids
            if impression_id % 5 == 3
        ]
    events = [create_click(impression_id) for impression_id in clicked_ids]
    for impression_id in impression_ids:
        label = {0: True, 1: False}.get(impression_id % 5)
        features = {"ad": f"ad-{rng.randrange(700)}", "site": f"site-{rng.randrange(50)}"}
        events.append(create_impression(impression_id, label, **features))
    rng.shuffle(events)
    return events


class TrafficGenerator:
    """Send prediction requests to every replica, and feedback batches to random replicas.

    Each batch is retried until it is acknowledged, and about one batch in ten is then sent again.

    Args:
        replicas: The two `ReplicaProcess` objects.
        seed: Seed of the events and of the choice of replica.

    Attributes:
        impression_count: Number of acknowledged impressions, whose ids count up from 0.
        clicked_ids: Ids of the impressions that have an acknowledged click.
        rejection_count: Number of feedback requests that received status 503.
    """

    def __init__(self, replicas, seed):
        self._replicas = replicas
        self._rng = random.Random(seed)
        self._stop_event = threading.Event()
        self._feedback_lock = threading.Lock()
        self._prediction_success_counts = dict.fromkeys(replicas, 0)
        self._prediction_errors = []
        self._no_response_count = 0
        self._duplicate_batch_count = 0
        self.impression_count = 0
        self.clicked_ids = []
        self.rejection_count = 0

    @contextmanager
    def send_in_background(self):
        """Send traffic from background threads for the duration of a `with` block."""
        with ThreadPoolExecutor() as pool:
            futures = [pool.submit(self._run_predict_loop, replica) for replica in self._replicas]
            futures.append(pool.submit(self._run_feedback_loop))
            try:
                yield
                # Stop between batches, so that no batch is stored without being acknowledged.
                with self.pause_feedback():
                    self._stop_event.set()
            finally:
                self._stop_event.set()
        for future in futures:
            future.result()

    @contextmanager
    def pause_feedback(self):
        """Wait until the current batch is acknowledged, and send no batch during a `with` block."""
        wait_until(lambda: self._feedback_lock.acquire(timeout=1))
        try:
            yield
        finally:
            self._feedback_lock.release()

    def check_responses(self):
        """Yield the `CheckResult`s of the prediction requests and of the feedback."""
        success_counts = self._prediction_success_counts.values()
        errors = self._prediction_errors
        details = f"{sum(success_counts):,} succeeded, {len(errors)} failed"
        if errors:
            details += f": {errors[0]}"
        yield CheckResult(
            "/predict on running replicas", details, all(success_counts) and not errors
        )
        yield CheckResult(
            name="/feedback",
            details=(
                f"{self.impression_count // _IMPRESSIONS_PER_BATCH:,} batches; retried after "
                f"{self.rejection_count:,} rejections and {self._no_response_count:,} missing "
                f"responses; {self._duplicate_batch_count:,} batches sent again as duplicates"
            ),
        )

    def _run_predict_loop(self, replica):
        with bayesctr.Client(replica.url) as client:
            while not self._stop_event.wait(_PREDICT_INTERVAL_SECONDS):
                uptime_token = replica.uptime_token
                if uptime_token is None:
                    continue
                error_message = _find_prediction_error(client)
                if error_message is None:
                    self._prediction_success_counts[replica] += 1
                elif uptime_token is replica.uptime_token:
                    # No downtime was allowed during the request, so the failure is an error.
                    self._prediction_errors.append(error_message)

    def _run_feedback_loop(self):
        first_client, second_client = (
            bayesctr.Client(replica.url, timeout=1, retries=0) for replica in self._replicas
        )
        with first_client, second_client:
            while not self._stop_event.wait(_BATCH_INTERVAL_SECONDS):
                if self._feedback_lock.acquire(blocking=False):
                    try:
                        self._deliver_next_batch([first_client, second_client])
                    finally:
                        self._feedback_lock.release()

    def _deliver_next_batch(self, clients):
        """Send the next batch through random `clients` until it is acknowledged, and count it.

        With probability `_DUPLICATE_BATCH_PROBABILITY`, the batch is delivered twice. If
        `_stop_event` is set before the last delivery, the batch is not counted.
        """
        events = create_feedback_batch(self.impression_count // _IMPRESSIONS_PER_BATCH, self._rng)
        is_duplicated = self._rng.random() < _DUPLICATE_BATCH_PROBABILITY
        remaining_delivery_count = 2 if is_duplicated else 1
        while remaining_delivery_count:
            if self._stop_event.is_set():
                return
            if self._try_send_events(self._rng.choice(clients), events):
                remaining_delivery_count -= 1
            else:
                self._stop_event.wait(_BATCH_INTERVAL_SECONDS)
        if is_duplicated:
            self._duplicate_batch_count += 1
        self.impression_count += _IMPRESSIONS_PER_BATCH
        self.clicked_ids += [
            int(event["id"]) for event in events if event["type"] == "click" or event["clicked"]
        ]

    def _try_send_events(self, client, events):
        """Send `events` once, and return whether all of them were acknowledged."""
        try:
            return client.feedback(events)["accepted"] == len(events)
        except bayesctr.ServiceError as error:
            if error.status == 503:
                self.rejection_count += 1
            elif error.status is None:
                self._no_response_count += 1
            else:
                raise
            return False


def _find_prediction_error(client):
    """Request predictions, and return an error message, or None if the response is valid."""
    try:
        predictions = client.predict(CONTEXT, CANDIDATES)["predictions"]
    except bayesctr.ServiceError as error:
        return str(error)
    ctrs = [prediction["ctr"] for prediction in predictions]
    if len(ctrs) == len(CANDIDATES) and all(ctr is not None and 0 < ctr < 1 for ctr in ctrs):
        return None
    return f"Expected {len(CANDIDATES)} CTRs between 0 and 1, but received {ctrs}."
