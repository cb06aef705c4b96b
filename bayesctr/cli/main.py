"""Register the commands, and convert errors into a message and an exit code."""

import gc
import signal
import sys
from collections.abc import Callable

import typer

from bayesctr.cli import (
    demo_commands,
    model_commands,
    registry_commands,
    service_commands,
    training_commands,
)
from bayesctr_common.errors import BayesctrError

_GC_THRESHOLD = 10_000
"""Net number of object allocations that triggers a garbage collection.

At Python's default threshold, garbage collection takes about 10% of the import and compile time.
"""
_SIGTERM_EXIT_CODE = 128 + signal.SIGTERM
"""The exit code that a shell reports for a process that SIGTERM terminated."""

# `--help` lists the commands in this order.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo_commands.start_demo,
    "train": training_commands.train_model,
    "retrain": training_commands.retrain_model,
    "evaluate": model_commands.evaluate_model,
    "predict": model_commands.write_predictions,
    "spec": training_commands.print_spec,
    "inspect": model_commands.inspect_model,
    "table": registry_commands.update_table,
    "publish": registry_commands.publish_model,
    "models": registry_commands.list_versions,
    "rollback": registry_commands.roll_back_version,
    "serve": service_commands.start_server,
    "up": service_commands.start_server_and_learner,
    "update": service_commands.start_learner,
    "learning": service_commands.control_learning,
    "exclude": service_commands.manage_exclusions,
    "replay": service_commands.replay_logs,
    "simulate": demo_commands.simulate_log,
    "contest": demo_commands.run_contest,
}

app = typer.Typer(
    help="Predict click-through rates with their uncertainty, for real-time ad bidders.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command_name, command_function in _COMMANDS.items():
    app.command(command_name)(command_function)


def main() -> None:
    """Run the command in `sys.argv`.

    A `BayesctrError`, `OSError` or `MemoryError` is printed as a message without a traceback, and
    the process exits with a nonzero status.
    """
    gc.set_threshold(_GC_THRESHOLD)
    # Raise SystemExit on SIGTERM, so that `finally` blocks delete temporary files and stop child
    # processes.
    signal.signal(signal.SIGTERM, lambda _signal_number, _frame: sys.exit(_SIGTERM_EXIT_CODE))
    try:
        app(prog_name="bayesctr")
    except (BayesctrError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, BayesctrError) else 1)
    except MemoryError:
        sys.exit("Error: out of memory. Use fewer rows or fields, or a lower --rank or --draws.")
