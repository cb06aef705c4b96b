"""Call one baseline function with JSON arguments, and write its return value to a JSON file."""

import argparse
import json
from importlib import import_module
from pathlib import Path


def main():
    """Run the task that the command line names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.baselines", description=__doc__)
    parser.add_argument("task", help="MODULE.FUNCTION, relative to this package.")
    parser.add_argument("arguments_path", type=Path, help="JSON file with the keyword arguments.")
    parser.add_argument("result_path", type=Path, help="JSON file to write.")
    arguments = parser.parse_args()

    module_name, function_name = arguments.task.split(".")
    function = getattr(import_module(f"benchmarks.baselines.{module_name}"), function_name)
    result = function(**json.loads(arguments.arguments_path.read_text()))
    arguments.result_path.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
