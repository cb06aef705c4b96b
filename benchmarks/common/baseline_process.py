"""Call the functions in `benchmarks.baselines` as subprocesses in the baselines' environment."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from benchmarks.common import PROJECT_DIRECTORY

_PYTHON_PATH = PROJECT_DIRECTORY / ".venv-baselines" / "bin" / "python"


def find_baseline_python():
    """Return the path of the Python interpreter that has the baseline libraries.

    Raises:
        FileNotFoundError: If `.venv-baselines` does not exist.
    """
    if not _PYTHON_PATH.exists():
        raise FileNotFoundError(f"{_PYTHON_PATH} does not exist. `make bench` creates it.")
    return _PYTHON_PATH


def run_baseline(task, **keyword_arguments):
    """Call a baseline function in a new process, and return its return value.

    Args:
        task: "MODULE.FUNCTION", relative to `benchmarks.baselines`.
        **keyword_arguments: Arguments of the function, as JSON-serializable values or absolute
            paths. The function receives paths as strings.

    Raises:
        RuntimeError: If the process fails. The message includes its output.
    """
    # xLearn crashes if USER is not set, and TQDM_DISABLE hides myFM's progress bars.
    environment = {"USER": "benchmark", **os.environ, "TQDM_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as directory:
        arguments_path = Path(directory, "arguments.json")
        result_path = Path(directory, "result.json")
        arguments_path.write_text(json.dumps(keyword_arguments, default=os.fspath))
        python_path = find_baseline_python()
        process = subprocess.run(
            [python_path, "-m", "benchmarks.baselines", task, arguments_path, result_path],
            cwd=PROJECT_DIRECTORY,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        # xLearn exits with code 0 after some errors, so also check that there is a result.
        if process.returncode != 0 or not result_path.exists():
            raise RuntimeError(
                f"The baseline task {task} failed with exit code {process.returncode}:\n"
                f"{process.stdout}"
            )
        return json.loads(result_path.read_text())
