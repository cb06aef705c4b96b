"""Run the demo: simulate a click log, train, publish, serve, and learn from a simulated bidder."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import polars as pl

from bayesctr import defaults
from bayesctr.client import Client, ServiceError
from bayesctr.demo.bidder import Bidder
from bayesctr.listeners import ConsoleListener
from bayesctr.runtime.http_server import check_listen_address
from bayesctr.settings import ENV_PREFIX, Settings
from bayesctr.workflows.publishing import open_publisher
from bayesctr.workflows.training import TrainingConfig, run_training
from bayesctr_common.errors import BayesctrError
from bayesctr_featurestore.formats.writers import write_frames
from bayesctr_trainer.options import TrainingOptions
from bayesctr_trainer.simulation import AdSimulator

TRAINING_ROW_COUNT = 200_000
SWEEP_COUNT = 800
JOIN_WINDOW_SECONDS = 0.5
"""Time for which an impression waits for its click. It is short, to minimize learning latency."""
_SERVICE_LOG_NAME = "service.log"
_STARTUP_TIMEOUT_SECONDS = 180
_POLL_INTERVAL_SECONDS = 0.1
_SECOND_ROW_IMPRESSION_COUNT = 200
"""Impression count that the new ad must reach before `_run_bidder` prints a second table row."""
_BAR_WIDTH = 40
"""Number of characters in the bar that shows the new ad's interval."""
_MIN_AXIS_TO_HIGH_RATIO = 1.2
"""Minimum ratio of the CTR at the bar's right end to the upper bound of the first interval."""
_MIN_AXIS_TO_TRUE_CTR_RATIO = 2
"""Minimum ratio of the CTR at the bar's right end to the new ad's true CTR."""


def run_demo(port: int, duration_seconds: float | None) -> None:
    """Run the demo and print each step.

    All state is in a temporary directory, so the user's Redis and models are not affected.

    Args:
        port: TCP port on which the service listens.
        duration_seconds: Time for which the bidder sends traffic, or None to run until Ctrl-C.

    Raises:
        BayesctrError: The port is in use, or the service failed.
    """
    check_listen_address(defaults.HOST, port, has_api_key=False)
    simulator = AdSimulator(click_rate=defaults.SIMULATED_CLICK_RATE)
    url = f"http://{defaults.HOST}:{port}"
    with tempfile.TemporaryDirectory(prefix="bayesctr-demo-") as directory_name:
        data_directory = Path(directory_name)
        click_log_path = data_directory / "log.csv"
        # Start the service first, so that it compiles its kernels while the model trains.
        with (
            _run_service_and_learner(data_directory, port) as service_process,
            Client(url) as client,
        ):
            bidder = Bidder(simulator, client)

            _print_heading(
                f"1. Simulating {TRAINING_ROW_COUNT:,} impressions with known click rates"
            )
            _write_click_log(simulator, bidder.new_ad_id, click_log_path)

            _print_heading("2. Training, and publishing to Redis (the first run compiles kernels)")
            _train_and_publish(click_log_path, data_directory)
            _wait_until_learning(client, service_process, data_directory)

            _print_heading(f"3. Serving. Status page: {url}/  API reference: {url}/docs")
            _print_examples(bidder, url)

            stop_hint = " (Ctrl-C stops it)" if duration_seconds is None else ""
            _print_heading(
                f"4. A bidder shows the ad with the highest `sample` and sends feedback{stop_hint}."
            )
            try:
                _run_bidder(bidder, duration_seconds)
            except ServiceError as error:
                raise BayesctrError(f"The demo's service failed: {error}") from error


def _print_heading(text: str) -> None:
    print(f"\n{text}", flush=True)


@contextmanager
def _run_service_and_learner(data_directory: Path, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Run `bayesctr up` during the `with` block, without the user's `BAYESCTR_*` variables."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)
    }
    environment["BAYESCTR_DATA_DIR"] = str(data_directory)
    environment["BAYESCTR_JOIN_WINDOW_SECONDS"] = str(JOIN_WINDOW_SECONDS)
    # -P keeps the working directory off `sys.path`, where it could shadow installed modules.
    command = [sys.executable, "-P", "-m", "bayesctr", "up", "--port", str(port)]
    with (
        (data_directory / _SERVICE_LOG_NAME).open("w") as service_log_file,
        subprocess.Popen(
            command, env=environment, stdout=service_log_file, stderr=service_log_file
        ) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            process.wait()


def _write_click_log(simulator: AdSimulator, excluded_ad_id: str, path: Path) -> None:
    batches = simulator.simulate_batches(TRAINING_ROW_COUNT, defaults.SEED)
    write_frames((batch.filter(pl.col("ad") != excluded_ad_id) for batch in batches), path)


def _train_and_publish(click_log_path: Path, data_directory: Path) -> None:
    config = TrainingConfig(
        source=click_log_path,
        options=TrainingOptions(
            rank=None,
            sweeps=SWEEP_COUNT,
            draws=defaults.DRAW_COUNT,
            seed=defaults.SEED,
            prune=defaults.PRUNE_TOLERANCE,
        ),
        checkpoint_directory=data_directory,
    )
    # Unlike the constructor, `model_construct` does not read the environment.
    settings = Settings.model_construct(data_dir=data_directory)
    listener = ConsoleListener()
    with open_publisher(settings, listener=listener) as publisher:
        run_training(config, listener, publisher)


def _wait_until_learning(
    client: Client, service_process: subprocess.Popen[bytes], data_directory: Path
) -> None:
    """Wait until the service has a model and the learner is running.

    Raises:
        BayesctrError: `service_process` exited, or the wait timed out. The message includes the
            application log.
    """
    deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
    while service_process.poll() is None and time.monotonic() < deadline:
        with suppress(ServiceError):
            status = client.status()
            if status["model"] and status["feedback"]["state"] == "learning":
                return
        time.sleep(_POLL_INTERVAL_SECONDS)
    service_log = (data_directory / _SERVICE_LOG_NAME).read_text()
    raise BayesctrError(f"The service did not start:\n{service_log}")


def _print_examples(bidder: Bidder, url: str) -> None:
    """Print a status page link that compares the new ad with an existing ad, and a curl command."""
    request = bidder.new_ad_request
    # The status page fills its form from the URL fragment. The second value of a repeated name
    # goes to the second candidate.
    form_sections = [request["context"], bidder.modal_ad, *request["candidates"]]
    fragment = urlencode([item for section in form_sections for item in section.items()])
    print("Compare the posteriors of an existing ad and a new ad:")
    print(f"{url}/#{fragment}")
    print("Or send the request for the new ad:")
    print(f"curl {url}/predict -H 'Content-Type: application/json' -d '{json.dumps(request)}'")


def _run_bidder(bidder: Bidder, duration_seconds: float | None) -> None:
    """Run auctions, and print a table of the new ad's predictions, then the mean true CTRs.

    The table gets a row at the start and at the end. Between auction batches, it also gets a row if
    the new ad's impression count has reached `_SECOND_ROW_IMPRESSION_COUNT` and has at least
    doubled since the previous row.
    """
    true_ctr = bidder.new_ad_true_ctr
    print(f"{bidder.new_ad_id} is new. Its true CTR (|) in that request is {true_ctr:.1%}.")
    headings = f"{'auctions':>8}{'impressions':>13}{'ctr':>8}{'low':>8}{'high':>8}  90% interval"
    print(f"\n{headings}", flush=True)
    deadline = time.monotonic() + (math.inf if duration_seconds is None else duration_seconds)
    next_row_impression_count = 0
    axis_maximum = None
    while True:
        is_finished = time.monotonic() >= deadline
        if is_finished or bidder.new_ad_impression_count >= next_row_impression_count:
            prediction = bidder.predict_new_ad()
            if axis_maximum is None:  # The first interval sets the scale for all rows.
                axis_maximum = max(
                    _MIN_AXIS_TO_HIGH_RATIO * prediction["high"],
                    _MIN_AXIS_TO_TRUE_CTR_RATIO * true_ctr,
                )
            print(_format_progress_row(bidder, prediction, axis_maximum), flush=True)
            next_row_impression_count = max(
                2 * bidder.new_ad_impression_count, _SECOND_ROW_IMPRESSION_COUNT
            )
        if is_finished:
            break
        bidder.run_auction_batch()

    random_ctr, chosen_ctr, best_ctr = bidder.compute_mean_true_ctrs()
    print(
        f"\nMean true CTR: a random ad {random_ctr:.2%}, the chosen ad {chosen_ctr:.2%}, "
        f"the best ad {best_ctr:.2%}"
    )


def _format_progress_row(bidder: Bidder, prediction: dict[str, float], axis_maximum: float) -> str:
    """Format the bidder's counts, `prediction`, and a bar of its interval (=) and the true CTR (|).

    `_BAR_WIDTH` characters span the CTRs from 0 to `axis_maximum`. An interval that ends above
    `axis_maximum` makes the bar longer.
    """
    characters_per_ctr_unit = _BAR_WIDTH / axis_maximum
    low_index = round(prediction["low"] * characters_per_ctr_unit)
    high_index = round(prediction["high"] * characters_per_ctr_unit)
    bar = list((" " * low_index + "=" * (high_index - low_index)).ljust(_BAR_WIDTH))
    bar[round(bidder.new_ad_true_ctr * characters_per_ctr_unit)] = "|"
    counts_text = f"{bidder.auction_count:>8,}{bidder.new_ad_impression_count:>13,}"
    prediction_text = "".join(f"{prediction[name]:>8.1%}" for name in ("ctr", "low", "high"))
    return f"{counts_text}{prediction_text}  {''.join(bar)}".rstrip()
