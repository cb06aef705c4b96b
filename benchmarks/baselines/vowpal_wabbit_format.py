"""Format examples as Vowpal Wabbit's text input.

This module has no dependencies, so both the benchmarks and the baselines can import it.
"""

from typing import Any


def format_features(row: dict[str, Any]) -> str:
    """Return each item of `row` as the categorical feature `name=value`, separated by spaces."""
    return " ".join([f"{name}={value}" for name, value in row.items()])


def format_example(is_clicked: bool, **namespaces: dict[str, Any]) -> str:
    """Return one labeled example, without a line terminator.

    Args:
        is_clicked: Label, which is written as 1 or -1.
        **namespaces: Features of each Vowpal Wabbit namespace, which is a named group of features.
    """
    sections = " ".join(f"|{name} {format_features(row)}" for name, row in namespaces.items())
    return f"{1 if is_clicked else -1} {sections}"
