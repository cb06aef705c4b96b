"""Test the commands end to end, as subprocesses."""

import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import bayesctr
from bayesctr.workflows.publishing import Publisher
from bayesctr_featurestore.online_store.model_registry import RETAINED_VERSION_COUNT, ModelRegistry
from bayesctr_featurestore.redis_client.client import RedisStore
from tests.support.cli_runner import CliRunner
from tests.support.polling import find_free_port, wait_until

PROJECT_DIRECTORY = Path(__file__).parents[3]
SOURCE_ROOT_NAMES = ["common", "featurestore", "model", "service", "trainer"]
"""Top-level directories that each contain one internal package, such as model/bayesctr_model."""


def simulate_train_and_serve(cli):
    """Train and publish a model on a simulated click log, and check that `serve` serves it.

    Returns:
        The standard output of `train`.
    """
    cli.run("simulate", "--rows", 3000, "--out", "log.csv.gz")
    training_output = cli.run("train", "log.csv.gz", "--publish", "--sweeps", 50)
    with cli.run_server("serve") as client:
        assert client.post("/predict", json={"context": {"ad": "ad-1"}}).json()["model"] == "1"
    return training_output


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.iterdir()}


def copy_kernel_caches(site_packages):
    """Copy the checkout's Numba caches into an installation, which saves minutes of compiling.

    Numba accepts a cache if its source file's size and modification time are unchanged.
    """
    for source_root in (PROJECT_DIRECTORY / name for name in SOURCE_ROOT_NAMES):
        for cache_directory in source_root.rglob("__pycache__"):
            if not any(cache_directory.glob("*.nbi")):  # Numba's cache index files.
                continue
            installed_cache = site_packages / cache_directory.relative_to(source_root)
            shutil.copytree(cache_directory, installed_cache, dirs_exist_ok=True)
            for installed_module in installed_cache.parent.glob("*.py"):
                shutil.copystat(cache_directory.parent / installed_module.name, installed_module)


def test_train_prints_spec_and_training_summary(cli):
    output = simulate_train_and_serve(cli)
    for pattern in [
        "Label +click",
        "Binned numbers +floor_price",
        "Left out +true_ctr",
        "50 sweeps",
        "converged",
    ]:
        assert re.search(pattern, output)


def test_train_command_and_python_api_write_identical_model_files(cli, click_log):
    log_path = cli.directory / "log.csv"
    click_log.write_csv(log_path)
    cli.run("train", log_path, "--ignore", "site,country", "--sweeps", 5, "--out", "from-command")
    model = bayesctr.train(log_path, ignore=["site", "country"], sweeps=5, progress=False)
    model.save(cli.directory / "from-api")
    command_bytes = (cli.directory / "from-command").read_bytes()
    assert (cli.directory / "from-api").read_bytes() == command_bytes


def test_spec_train_evaluate_and_predict_accept_each_others_output(cli):
    cli.run("simulate", "--rows", 3000, "--out", "log.parquet")
    spec_toml = cli.run("spec", "log.parquet", "--ignore", "site,country")
    (cli.directory / "spec.toml").write_text(spec_toml)
    training_output = cli.run("train", "log.parquet", "--spec", "spec.toml", "--sweeps", 2)
    assert "site" not in training_output
    assert "too few draws" in training_output

    metrics = json.loads(cli.run("evaluate", "model.safetensors", "log.parquet", "--json"))
    assert list(metrics) == [
        "rows",
        "clicks",
        "logloss",
        "baseline_logloss",
        "auc",
        "rmse",
        "calibration",
    ]
    assert f"{metrics['logloss']:.4f}" in cli.run("evaluate", "model.safetensors", "log.parquet")
    cli.run("predict", "model.safetensors", "log.parquet", "--out", "out.csv")
    assert pl.read_csv(cli.directory / "out.csv").shape == (3000, 4)  # ctr, std, low and high.


def test_up_keeps_newer_live_version_after_restart(cli, model_path):
    with cli.run_server("up", "--model", model_path):
        assert cli.run("publish", model_path) == "Published version 2\n"
    with cli.run_server("up", "--model", model_path) as client:
        assert client.get("/status").json()["model"]["version"] == "2"
    assert cli.run("rollback") == "Version 1 is live\n"
    # Each row of the table starts with the version number, followed by its state.
    version_states = re.findall(r"^(\d) +(live)?", cli.run("models"), re.MULTILINE)
    assert version_states == [("1", "live"), ("2", "")]


@pytest.mark.parametrize("worker_count", [1, 2])
def test_up_serves_from_redis_even_if_bayesctr_model_is_set(worker_count, cli, model_path):
    cli.environment["BAYESCTR_MODEL"] = str(model_path)
    with cli.run_server("up", "--model", model_path, "--workers", worker_count) as client:
        model_status = wait_until(lambda: client.get("/status").json()["model"])
    assert model_status["version"] == "1"


def test_publish_startup_file_detects_duplicate_after_its_version_is_deleted(
    model_path, redis_server, tmp_path
):
    registry = ModelRegistry(RedisStore(redis_server.url, namespace="default", timeout_seconds=5))
    publisher = Publisher(registry, str(tmp_path / "archive"))
    publisher.publish_startup_file(model_path)
    for _ in range(RETAINED_VERSION_COUNT + 1):  # The registry then deletes version 1.
        latest_version = registry.publish_model(b"newer", note="")
    assert publisher.publish_startup_file(model_path).is_duplicate
    assert registry.list_versions().live_version == latest_version


def test_workers_exit_when_server_process_is_killed(cli, model_path):
    def is_port_closed():
        with socket.socket() as client_socket:
            return client_socket.connect_ex(("127.0.0.1", client.base_url.port)) != 0

    with cli.run_server("serve", "--model", model_path, "--workers", 2) as client:
        client.process.kill()
        wait_until(is_port_closed)


def test_failed_commands_overwrite_no_files(cli, model_path, click_log):
    click_log.write_csv(cli.directory / "log.csv")
    (cli.directory / "bad.csv").write_text(click_log.write_csv() + "1,2\n")
    for name in ("model.safetensors", "out.csv"):
        (cli.directory / name).write_text("existing content")
    original_contents = read_directory_contents(cli.directory)

    for arguments, expected_message in [
        (["predict", model_path, "log.csv", "--out", "log.csv"], "also an input"),
        (["train", "log.csv"], "model.safetensors exists"),
        # The invalid line follows the header and the 5,000 rows of `click_log`.
        (["predict", model_path, "bad.csv", "--out", "out.csv"], "line 5002"),
    ]:
        assert expected_message in cli.run_expecting_failure(*arguments)
    assert read_directory_contents(cli.directory) == original_contents


def test_train_saves_model_when_publishing_fails(cli, click_log, redis_server):
    click_log.write_csv(cli.directory / "log.csv")
    cli.environment["BAYESCTR_REDIS_URL"] = redis_server.url
    redis_server.client.config_set("maxmemory", 1)  # Make Redis reject every write.
    error_output = cli.run_expecting_failure("train", "log.csv", "--publish", "--sweeps", 5)
    redis_server.client.config_set("maxmemory", 0)  # Remove the limit.
    suggested_arguments = re.search("`bayesctr (publish .*)`", error_output)[1].split()
    assert cli.run(*suggested_arguments) == "Published version 1\n"


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("train nothing.csv", "no file at nothing.csv"),
        ("evaluate nothing log.csv", "no model at nothing"),
        ("simulate --rows 5 --out no/log.csv", "directory no is missing"),
        ("serve --host 0.0.0.0 --port {free_port}", "no API key"),
        ("rollback", "no earlier version"),
    ],
)
def test_user_error_prints_one_line(command, expected_message, cli):
    arguments = command.format(free_port=find_free_port()).split()
    (line,) = cli.run_expecting_failure(*arguments).splitlines()
    assert expected_message in line


def test_serve_reports_port_in_use(cli):
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        assert "in use" in cli.run_expecting_failure(
            "serve", "--port", server_socket.getsockname()[1]
        )


def test_unreachable_redis_error_names_setting_without_password(cli):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # Bound but not listening, so connecting fails.
        port = bound_socket.getsockname()[1]
        cli.environment["BAYESCTR_REDIS_URL"] = f"redis://:hunter2@127.0.0.1:{port}"
        error_output = cli.run_expecting_failure("models")
    assert "BAYESCTR_REDIS_URL" in error_output
    assert "hunter2" not in error_output


def test_demo_has_higher_ctr_than_random_choice_and_narrows_new_ad_interval(cli):
    output = cli.run("demo", "--seconds", 8, "--port", find_free_port())
    last_line = output.splitlines()[-1]
    random_ctr, chosen_ctr, best_ctr = map(float, re.findall(r"([\d.]+)%", last_line))
    assert 1.2 * random_ctr < chosen_ctr <= best_ctr
    # In each row of the progress table, `low` and `high` precede the bar of "=" and "|".
    intervals = re.findall(r"([\d.]+)% +([\d.]+)%  +[=|]", output)
    (first_low, first_high), *_, (last_low, last_high) = intervals
    # Compare the ratios high / low, because the predicted CTR itself changes as the model learns.
    assert float(last_high) / float(last_low) < float(first_high) / float(first_low)
    assert "curl http://127.0.0.1" in output
    assert not list(cli.directory.iterdir())  # The demo leaves no files in the working directory.


def test_command_definitions_import_no_slow_libraries():
    slow_libraries = {"httpx", "matplotlib", "numba", "numpy", "polars", "pydantic", "redis"}
    program = f"import sys, bayesctr.cli; print({slow_libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_installed_wheel_does_not_import_user_modules_named_like_source_roots(tmp_path):
    uv_path = Path(sys.executable).with_name("uv")
    venv_directory = tmp_path / "venv"

    def run_uv(*arguments):
        subprocess.run([uv_path, "--quiet", *arguments], check=True)

    run_uv("build", "--wheel", "--out-dir", tmp_path, PROJECT_DIRECTORY)
    (wheel_path,) = tmp_path.glob("*.whl")
    run_uv("venv", "--python", sys.executable, venv_directory)
    constraints_path = PROJECT_DIRECTORY / "constraints.txt"
    run_uv("pip", "install", "--python", venv_directory, "-c", constraints_path, wheel_path)
    copy_kernel_caches(next(venv_directory.glob("lib/*/site-packages")))
    for name in SOURCE_ROOT_NAMES:
        (tmp_path / f"{name}.py").write_text("raise AssertionError('A user module was imported')")

    cli = CliRunner(tmp_path, venv_directory / "bin" / "bayesctr")
    simulate_train_and_serve(cli)
    # The wheel includes the TOML files of the built-in specs.
    assert "device_ip" in cli.run("spec", "log.csv.gz", "--spec", "avazu")
    # Unlike the `bayesctr` script, `python -c` has the working directory on `sys.path`.
    program = "import bayesctr; bayesctr.train('log.csv.gz', sweeps=2, progress=False)"
    subprocess.run([venv_directory / "bin" / "python", "-c", program], cwd=tmp_path, check=True)
    shutil.rmtree(venv_directory)  # Free the disk space, because pytest retains `tmp_path`.
