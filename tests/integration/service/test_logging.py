"""Test that the application log omits secrets and feature values."""

import json
import os
import re
import subprocess
import sys

import pytest

API_KEY = "key-8d1f"
REDIS_PASSWORD = "pass/w0rd"
FEATURE_VALUE = "value-77c2"

# Logs a warning, a message with secrets, an uncaught ValueError in a thread, a failure of the
# learner, and a fatal KeyError. The secrets and the feature value come from the environment,
# because a traceback shows source code.
LOGGING_SCRIPT = """
import os, threading, warnings
from types import SimpleNamespace
from bayesctr.runtime.logging_config import configure_logging, logger
from bayesctr_trainer.online.leader_election import LeaderElection

value = os.environ["FEATURE_VALUE"]
with configure_logging():
    warnings.warn("Example warning")
    logger.info("Using %s and %s", os.environ["BAYESCTR_REDIS_URL"], os.environ["SECRETS"])
    thread = threading.Thread(target=float, args=[value])
    thread.start()
    thread.join()
    state_store = SimpleNamespace(report_failure=lambda message: None)
    election = SimpleNamespace(_last_error=None, _state_store=state_store)
    try:
        value.encode("utf-16").decode("utf-8")
    except ValueError as error:
        LeaderElection._handle_failure(election, error)
    {}[value]
"""


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_logging_redacts_warnings_and_tracebacks(log_format):
    environment = os.environ | {
        "BAYESCTR_LOG_FORMAT": log_format,
        "BAYESCTR_API_KEY": f"other, {API_KEY}",
        "BAYESCTR_REDIS_URL": "redis://:pass%2Fw0rd@127.0.0.1:1",
        "SECRETS": f"{API_KEY} {REDIS_PASSWORD}",
        "FEATURE_VALUE": FEATURE_VALUE,
    }
    result = subprocess.run(
        [sys.executable, "-c", LOGGING_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 1
    for expected in ("Example warning", "ValueError", "stopped: UnicodeDecodeError", "KeyError"):
        assert expected in result.stderr
    # "w0rd" ends the password in both its plain and its URL-encoded form. "x00" would appear if
    # the UTF-16 bytes of the feature value were logged.
    assert not re.search(rf"{API_KEY}|w0rd|{FEATURE_VALUE}|x00", result.stderr)
    if log_format == "json":
        log_levels = [json.loads(line)["level"] for line in result.stderr.splitlines()]
        assert log_levels == ["warning", "info", "error", "warning", "error"]
