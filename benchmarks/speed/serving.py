"""Compare the throughput of POST /predict on one CPU with that of FastAPI and Vowpal Wabbit."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import bayesctr
from bayesctr_featurestore.spec.schema import Field, Spec
from benchmarks.baselines.vowpal_wabbit_format import format_example
from benchmarks.common.avazu_traffic import (
    AVAZU_SPEC,
    CANDIDATE_COLUMNS,
    CONTEXT_COLUMNS,
    create_avazu_log,
    write_request_bodies,
)
from benchmarks.common.baseline_process import find_baseline_python, run_baseline
from benchmarks.common.servers import (
    ECHO_SERVER_MODULE,
    measure_requests_per_second,
    require_wrk,
    run_pinned_server,
)

TRAINING_ROW_COUNT = 200_000
REPETITION_COUNT = 9
CANDIDATE_COUNTS = (1, 100)
DERIVED_FIELDS = (
    Field("site_ad", "cross", of=("site_id", "C14")),
    Field("address_rows", "count", of=("device_ip",)),
    Field("address_apps", "distinct", of=("device_ip",), values=("app_id",)),
    Field("ad_rate", "likelihood", of=("C17", "C14")),
)
"""Fields that one model adds to the `avazu` spec. C14 and C17 are anonymized ad attributes."""


def run_benchmark():
    """Yield the rows of the result table, in requests per second.

    The number in parentheses is the ratio to the baseline's throughput.
    """
    require_wrk()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        click_log = create_avazu_log(TRAINING_ROW_COUNT, seed=0)
        baseline_model_path = _train_baseline_model(click_log, directory)
        bayesctr_model_paths = _train_bayesctr_models(click_log, directory)
        # The servers are in the order of the table's columns.
        servers = [
            _run_baseline_server(baseline_model_path),
            *(
                run_pinned_server("bayesctr", "serve", "--model", path)
                for path in bayesctr_model_paths
            ),
            run_pinned_server(ECHO_SERVER_MODULE),
        ]
        base_urls = [stack.enter_context(server) for server in servers]

        yield (
            "Candidates",
            "FastAPI + Vowpal Wabbit",
            "bayesctr",
            f"With {len(DERIVED_FIELDS)} more features",
            "Preset `best`",
            "Echo server",
        )
        bodies_path = directory / "bodies.jsonl"
        for candidate_count in CANDIDATE_COUNTS:
            write_request_bodies(bodies_path, candidate_count)
            throughputs = [
                [measure_requests_per_second(base_url, bodies_path) for base_url in base_urls]
                for _ in range(REPETITION_COUNT)
            ]
            baseline_throughput, *other_throughputs = np.median(throughputs, axis=0)
            yield (
                str(candidate_count),
                f"{baseline_throughput:,.0f}",
                *(
                    f"{throughput:,.0f} ({throughput / baseline_throughput:.1f})"
                    for throughput in other_throughputs
                ),
            )


def _train_bayesctr_models(click_log, directory):
    """Train three models (default, with `DERIVED_FIELDS`, preset `best`) and return their paths."""
    spec_path = directory / "spec.toml"
    spec_path.write_text(Spec("click", AVAZU_SPEC.fields + DERIVED_FIELDS).to_toml())
    options_by_path = {
        directory / "default.safetensors": {"spec": "avazu", "sweeps": 50},
        directory / "derived.safetensors": {"spec": spec_path, "sweeps": 50},
        directory / "best.safetensors": {"spec": "avazu", "preset": "best"},
    }
    for model_path, options in options_by_path.items():
        bayesctr.train(click_log, progress=False, **options).save(model_path)
    return list(options_by_path)


def _train_baseline_model(click_log, directory):
    """Train a linear Vowpal Wabbit model, and return the path of its file."""
    examples_path = directory / "train.vw"
    with examples_path.open("w") as examples_file:
        for is_clicked, context, candidate in zip(
            click_log["click"],
            click_log[CONTEXT_COLUMNS].to_dicts(),
            click_log[CANDIDATE_COLUMNS].to_dicts(),
            strict=True,
        ):
            # `c` and `a` are the Vowpal Wabbit namespaces that the baseline service expects.
            print(format_example(is_clicked, c=context, a=candidate), file=examples_file)
    model_path = directory / "baseline.model"
    run_baseline(
        "vowpal_wabbit_tasks.learn_examples",
        examples_path=examples_path,
        arguments=[
            *("--loss_function", "logistic"),
            *("--link", "logistic"),
            *("--bit_precision", "22"),
            *("--final_regressor", model_path),
        ],
    )
    return model_path


def _run_baseline_server(model_path):
    """Return a context manager that serves the Vowpal Wabbit model and yields the base URL."""
    return run_pinned_server(
        "uvicorn",
        "--factory",
        "benchmarks.baselines.vowpal_wabbit_service:create_app",
        "--host=127.0.0.1",
        "--loop=uvloop",
        "--http=httptools",
        "--no-access-log",
        "--no-proxy-headers",
        "--no-server-header",
        environment={"BASELINE_MODEL_PATH": str(model_path)},
        python_path=find_baseline_python(),
    )
