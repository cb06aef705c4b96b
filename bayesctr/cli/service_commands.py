"""Define the commands that run or control the service and the online learner."""

import json
import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from bayesctr import defaults
from bayesctr.cli.parameters import TIME_FORMAT_HELP, JsonOption, LogsArgument, PortOption
from bayesctr_common.errors import BayesctrError
lazy from bayesctr.client import Client, ServiceError
lazy from bayesctr.formatting.progress_bar import show_progress_bar
lazy from bayesctr.formatting.summaries import format_exclusion, format_metrics
lazy from bayesctr.listeners import ConsoleListener
lazy from bayesctr.runtime.http_server import check_listen_address, run_server
lazy from bayesctr.runtime.learner_process import run_learner
lazy from bayesctr.runtime.logging_config import configure_logging
lazy from bayesctr.runtime.supervisor import supervise_process
lazy from bayesctr.settings import open_store, read_settings, resolve_archive_uri
lazy from bayesctr.workflows.exclusions import add_exclusion
lazy from bayesctr.workflows.publishing import Publisher, open_publisher
lazy from bayesctr.workflows.replay import replay_dataset
lazy from bayesctr_featurestore.archive.storage import Archive
lazy from bayesctr_featurestore.datasets.dataset import Dataset
lazy from bayesctr_featurestore.online_store.learner_state import LearnerStateStore

_REPLAY_ROWS_PER_REQUEST = 1000
_REPLAY_ROWS_PER_REQUEST_WITH_LEARNING = 50
"""Default of `replay --batch` with `--learn`.

The batch is small because the model is updated only between requests.
"""
_REPLAY_TIMEOUT_SECONDS = 30
_CONFIRMATION_BY_ACTION = {
    "pause": "Learning is paused",
    "resume": "Learning has resumed",
    "reset": "The online corrections are discarded",
}

HostOption = Annotated[
    str,
    Option(
        "--host",
        help="Address on which the service listens. Any address other than loopback requires "
        "BAYESCTR_API_KEY.",
    ),
]
WorkersOption = Annotated[
    int,
    Option("--workers", min=1, max=1024, help="Number of worker processes. Each uses one core."),
]


def start_server(
    model_path: Annotated[
        Path | None,
        Option(
            "--model",
            metavar="FILE",
            help="Serve this model file without Redis or online learning. Default: BAYESCTR_MODEL, "
            "or else the live model in Redis.",
        ),
    ] = None,
    host: HostOption = defaults.HOST,
    port: PortOption = defaults.PORT,
    worker_count: WorkersOption = 1,
) -> None:
    """Serve predictions over HTTP.

    The service loads each new live model and each online update from Redis without a restart. To
    learn from the feedback that it accepts, also run `bayesctr update`.
    """
    settings = read_settings()
    if model_path:
        settings = settings.model_copy(update={"model": model_path})
    run_server(settings, host, port, worker_count)


def start_server_and_learner(
    model_path: Annotated[
        Path | None,
        Option(
            "--model",
            metavar="FILE",
            help="Publish this model file at startup, unless it is identical to the file of the "
            "previous `up --model`.",
        ),
    ] = None,
    host: HostOption = defaults.HOST,
    port: PortOption = defaults.PORT,
    worker_count: WorkersOption = 1,
) -> None:
    """Run Redis, the service and the learner on this machine.

    If BAYESCTR_REDIS_URL is set, that Redis is used instead of an embedded one.
    """
    # Ignore BAYESCTR_MODEL, which would make the service bypass Redis and the learner's updates.
    settings = read_settings().model_copy(update={"model": None})
    check_listen_address(host, port, has_api_key=bool(settings.api_keys))
    with (
        configure_logging(settings),
        open_publisher(settings, listener=ConsoleListener()) as publisher,
    ):
        if model_path:
            _publish_startup_file(publisher, model_path)
        with supervise_process(partial(run_learner, settings), "learner"):
            run_server(settings, host, port, worker_count)


def start_learner() -> None:
    """Run the online learner.

    The learner joins clicks to impressions, updates the live model and archives the feedback. One
    learner is active at a time, and any others wait as standbys.
    """
    run_learner(read_settings())


def control_learning(
    action: Annotated[
        Literal["pause", "resume", "reset"],
        Argument(
            help="pause stops the online updates of the live model, and resume restarts them. "
            "reset discards the online corrections (the parameter deltas learned from feedback)."
        ),
    ],
) -> None:
    """Pause, resume or reset online learning.

    While learning is paused, events are still archived. The learner applies them when learning
    resumes.
    """
    with open_store(read_settings()) as store:
        LearnerStateStore(store).send_command(action)
    print(_CONFIRMATION_BY_ACTION[action])


def manage_exclusions(
    start_time: Annotated[
        str | None,
        Option(
            "--from", metavar="T", help=f"Start of the time range to exclude. {TIME_FORMAT_HELP}"
        ),
    ] = None,
    end_time: Annotated[
        str | None, Option("--to", metavar="T", help="End of the time range to exclude.")
    ] = None,
    conditions: Annotated[
        list[str] | None,
        Option(
            "--where",
            metavar="FIELD=VALUE",
            help="Exclude only the events with this field value. If repeated, an event must match "
            "every condition.",
        ),
    ] = None,
    exclusion_name_to_remove: Annotated[
        str | None, Option("--undo", metavar="NAME", help="Remove the exclusion with this name.")
    ] = None,
) -> None:
    """Exclude archived events from learning and retraining.

    Use it after invalid traffic, such as bot clicks. A new exclusion requires both --from and --to.
    No events are deleted. The command prints all exclusions, so run it without options to list
    them.
    """
    archive = Archive(resolve_archive_uri(read_settings()))
    if exclusion_name_to_remove:
        archive.remove_exclusion(exclusion_name_to_remove)
    if start_time or end_time or conditions:
        impression_count = add_exclusion(archive, start_time, end_time, conditions or [])
        print(
            f"The exclusion matches {impression_count:,} archived impressions. To remove their "
            "effect, run `bayesctr rollback VERSION` with the live version, or retrain.",
            file=sys.stderr,
        )
    exclusions = archive.list_exclusions()
    for name, exclusion in exclusions.items():
        print(format_exclusion(name, exclusion))
    if not exclusions:
        print("Nothing is excluded.")


def replay_logs(
    log_paths: LogsArgument,
    url: Annotated[
        str, Option("--url", help="Base URL of the service.")
    ] = f"http://{defaults.HOST}:{defaults.PORT}",
    learn: Annotated[
        bool,
        Option(
            "--learn",
            help="Send each batch to /feedback after predicting it, and wait until the learner has "
            "applied it. This changes the live model.",
        ),
    ] = False,
    rows_per_request: Annotated[
        int | None,
        Option(
            "--batch",
            min=1,
            max=10_000,
            help=f"Number of rows in each request. Default: {_REPLAY_ROWS_PER_REQUEST}, or "
            f"{_REPLAY_ROWS_PER_REQUEST_WITH_LEARNING} with --learn.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure a running service on labeled click logs.

    Sends the rows to /predict in order, and prints the same metrics as `evaluate`. If
    BAYESCTR_API_KEY is set, its first key authenticates the requests.
    """
    dataset = Dataset(log_paths)
    api_key = next(iter(read_settings().api_keys), None)
    if rows_per_request is None:
        rows_per_request = (
            _REPLAY_ROWS_PER_REQUEST_WITH_LEARNING if learn else _REPLAY_ROWS_PER_REQUEST
        )
    try:
        with (
            Client(url, api_key, timeout=_REPLAY_TIMEOUT_SECONDS) as client,
            show_progress_bar() as progress,
        ):
            metrics = replay_dataset(
                client, dataset, learn=learn, rows_per_request=rows_per_request, progress=progress
            )
    except ServiceError as error:
        raise BayesctrError(error) from error
    print(json.dumps(metrics.to_dict()) if as_json else format_metrics(metrics))


def _publish_startup_file(publisher: Publisher, model_path: Path) -> None:
    """Publish the file of `up --model`. If it is skipped or rejected, print the reason."""
    result = publisher.publish_startup_file(model_path)
    live_version = result.previous_version
    if result.is_duplicate:
        print(
            f"A previous `up` already published {model_path}; version {live_version} remains live",
            flush=True,
        )
    elif result.rejection_message:
        print(f"{result.rejection_message} Version {live_version} remains live.", file=sys.stderr)
