"""Run Vowpal Wabbit through its Python API.

In every function, `arguments` is a list of command-line arguments of the `vw` program.
"""

from pathlib import Path
from time import perf_counter

import vowpalwabbit


def run_command(arguments):
    """Run the equivalent of the `vw` program with `arguments`, in this process."""
    workspace = vowpalwabbit.Workspace(arg_list=["--quiet", *arguments])
    workspace.run_parser()
    workspace.finish()


def time_command(arguments):
    """Return the duration in seconds of `run_command(arguments)`, after one untimed run.

    The untimed run incurs the one-time costs, and writes the cache file if `arguments` names one.
    """
    run_command(arguments)
    start_time = perf_counter()
    run_command(arguments)
    return perf_counter() - start_time


def learn_examples(examples_path, arguments):
    """Train on examples from memory, one at a time, and return the examples per second.

    Args:
        examples_path: File with one example per line. Reading it is not timed.
        arguments: Command-line arguments. If they include `--final_regressor`, the model is saved
            after the timer stops.
    """
    examples = Path(examples_path).read_text().splitlines()
    workspace = vowpalwabbit.Workspace(arg_list=["--quiet", *arguments])
    start_time = perf_counter()
    for example in examples:
        workspace.learn(example)
    elapsed_seconds = perf_counter() - start_time
    workspace.finish()
    return len(examples) / elapsed_seconds
