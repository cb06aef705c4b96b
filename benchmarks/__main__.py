"""Run the selected benchmarks (parts), and print their results as Markdown tables."""

import argparse
import platform
from importlib import import_module
from pathlib import Path

from tests.support.data.public_datasets import DEFAULT_DATA_DIRECTORY

PART_MODULES = {
    "sweep": "speed.sweep",
    "convergence": "speed.convergence",
    "serving": "speed.serving",
    "latency": "speed.latency",
    "extremes": "speed.input_shapes",
    "reading": "speed.reading",
    "learning": "speed.learning",
    "estimates": "speed.point_estimates",
    "accuracy": "quality.accuracy",
    "best": "quality.ensemble",
    "contest": "quality.avazu_contest",
    "paper": "paper.experiments",
    "uncertainty": "quality.uncertainty",
    "online": "quality.online_learning",
    "traffic": "quality.sustained_traffic",
    "exploration": "quality.exploration",
    "spark": "speed.spark",
    "scale": "speed.scale",
    "full": "quality.full_datasets",
}
"""The module of each benchmark, keyed by the benchmark's name on the command line."""
# The part "full" needs the complete public datasets, which the user must download.
DEFAULT_PARTS = [part for part in PART_MODULES if part != "full"]
PARTS_THAT_REQUIRE_DATA = {"accuracy", "best", "contest", "full"}
PARTS_THAT_ACCEPT_DATA = PARTS_THAT_REQUIRE_DATA | {"convergence", "paper"}
"""The parts that take `--data`. "convergence" and "paper" can also run on simulated data alone."""


def parse_arguments():
    """Return the parsed command-line arguments."""
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    parser.add_argument(
        "parts",
        nargs="*",
        choices=PART_MODULES,
        metavar="PART",
        help="Parts to run: %(choices)s. The default is all parts except `full`.",
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=DEFAULT_DATA_DIRECTORY,
        help="Directory of the public click logs.",
    )
    parser.add_argument("--preset", default="sfm", help="Preset that the part `full` trains.")
    return parser.parse_args()


def print_tables(rows):
    """Print each of `rows` as soon as it is produced.

    Args:
        rows: Iterable of tuples of strings. The first row of a table is its header, and an empty
            tuple ends a table.
    """
    is_header = True
    for row in rows:
        if not row:
            print(flush=True)
            is_header = True
            continue
        print(f"| {' | '.join(row)} |", flush=True)
        if is_header:
            print("| --- " * len(row) + "|", flush=True)
            is_header = False


def main():
    """Run the parts that the command line selects."""
    arguments = parse_arguments()
    print(f"Python {platform.python_version()} on {platform.machine()}")
    for part in arguments.parts or DEFAULT_PARTS:
        print(f"\n## {part}\n", flush=True)
        if part in PARTS_THAT_REQUIRE_DATA and not arguments.data.is_dir():
            print(
                f"Skipped: the data directory {arguments.data} does not exist. Set it with --data."
            )
            continue
        options = {}
        if part in PARTS_THAT_ACCEPT_DATA:
            options["data_directory"] = arguments.data
        if part == "full":
            options["preset"] = arguments.preset
        module = import_module(f"benchmarks.{PART_MODULES[part]}")
        print_tables(module.run_benchmark(**options))


if __name__ == "__main__":
    main()
