"""Run the soak test from the command line: `make soak ARGS="--minutes 5 --seed 1"`."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np

import bayesctr
from bayesctr_trainer.simulation import AdSimulator
from tests.soak.check_results import format_results
from tests.soak.rounds import run_soak_test


def parse_arguments():
    """Return the parsed command-line arguments."""
    parser = argparse.ArgumentParser(
        prog="make soak",
        description="Inject faults into real processes under traffic, and audit the results.",
    )
    parser.add_argument(
        "--minutes", type=float, default=30, help="Approximate run time in minutes."
    )
    parser.add_argument("--seed", type=int, default=0, help="Seed of the data and the fault order.")
    return parser.parse_args()


def main():
    """Run the soak test, print its results, and return the exit code: 1 if a check failed."""
    arguments = parse_arguments()
    # Turn SIGTERM into KeyboardInterrupt, so that the cleanup code stops the child processes.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    directory = Path(tempfile.mkdtemp(prefix="bayesctr-soak-"))
    print(
        f"The application logs are in {directory}, which is retained if a check fails.", flush=True
    )

    rng = np.random.default_rng(arguments.seed)
    click_log = AdSimulator(click_rate=0.1).simulate_impressions(rng, 20_000)
    model_path = directory / "model.safetensors"
    bayesctr.train(click_log, sweeps=60, progress=False).save(model_path)

    results = run_soak_test(directory, model_path, arguments.minutes, arguments.seed)
    print(format_results(results))
    if any(result.passed is False for result in results):
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
