"""Run the fuzzer from the command line: `make fuzz ARGS="--seconds 3600 --seed 7"`."""

import argparse
import faulthandler
import itertools
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import chdir
from random import Random

import numba
from starlette.exceptions import HTTPException

from bayesctr_common.errors import InputError
from tests import fuzz
from tests.fuzz import array_targets, text_targets

TARGETS = text_targets.TARGETS | array_targets.TARGETS
CASE_TIMEOUT_SECONDS = 600
"""The time limit of one case, after which the process exits. It allows for compiling kernels."""
MAX_MEMORY_BYTES = 4 * 1024**3
"""The process's data size limit (`RLIMIT_DATA`), which makes an excessive allocation fail."""


def parse_arguments():
    """Return the parsed command-line arguments, or exit if Numba does not check bounds."""
    parser = argparse.ArgumentParser("make fuzz ARGS=", description=fuzz.__doc__)
    parser.add_argument("--seconds", type=float, default=600, help="Run time in seconds.")
    parser.add_argument("--seed", type=int, default=0, help="Seed of the mutations.")
    parser.add_argument("--cases", type=int, help="Cases per target. Overrides --seconds.")
    parser.add_argument("--first", type=int, default=0, help="Index of the first case.")
    parser.add_argument(
        "--target",
        choices=TARGETS,
        action="append",
        help="Target to run. Repeat it to run several. The default is all targets.",
    )
    if not numba.config.BOUNDSCHECK:
        parser.error("set NUMBA_BOUNDSCHECK=1, and set NUMBA_CACHE_DIR to a separate directory")
    return parser.parse_args()


def run_case(target_name, seed, case_index):
    """Run one target once. The same three arguments always produce the same mutation.

    Args:
        target_name: Key of `TARGETS`.
        seed: Seed of the run.
        case_index: Index of the case.

    Returns:
        "accepted" if the target returns, "rejected" if bayesctr reports invalid input, and
        otherwise "failed". A failure also prints its traceback and the options that reproduce it.
    """
    # Each call restarts the timer, so the timeout applies to one case.
    faulthandler.dump_traceback_later(CASE_TIMEOUT_SECONDS, exit=True)
    try:
        TARGETS[target_name](Random(f"{target_name} {seed} {case_index}"))
    except InputError, HTTPException:
        return "rejected"
    except KeyboardInterrupt:
        raise
    except BaseException:  # A Rust panic in Polars does not derive from Exception.
        print(
            f"Reproduce with: --target {target_name} --seed {seed} --first {case_index} --cases 1"
        )
        traceback.print_exc(file=sys.stdout)
        return "failed"
    return "accepted"


def generate_case_indices(arguments):
    """Yield consecutive case indices, starting at `arguments.first`.

    Stop after `arguments.cases` indices if that option is set, or else after `arguments.seconds`.
    """
    if arguments.cases is not None:
        yield from range(arguments.first, arguments.first + arguments.cases)
        return
    deadline = time.monotonic() + arguments.seconds
    for case_index in itertools.count(arguments.first):
        if time.monotonic() > deadline:
            return
        yield case_index


def main():
    """Run the targets, print the outcome counts, and return the exit code: 1 if a case failed."""
    arguments = parse_arguments()
    faulthandler.enable()
    # Treat NumPy's overflow and invalid-value warnings as failures.
    warnings.simplefilter("error", RuntimeWarning)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))

    outcome_counts = {target_name: Counter() for target_name in arguments.target or TARGETS}
    # The targets write their input files to the working directory.
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for case_index in generate_case_indices(arguments):
            for target_name, counts in outcome_counts.items():
                counts[run_case(target_name, arguments.seed, case_index)] += 1

    for target_name, counts in outcome_counts.items():
        print(
            f"{target_name}: {counts['accepted']:,} accepted, {counts['rejected']:,} rejected, "
            f"{counts['failed']:,} failed"
        )
    return 1 if any(counts["failed"] for counts in outcome_counts.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
