"""Define the result of one soak test check, and format results as a table."""

from typing import NamedTuple

_STATUS_LABELS = {True: "ok", False: "FAILED", None: ""}


class CheckResult(NamedTuple):
    """One row of the soak test's report.

    Attributes:
        name: Name of the check.
        details: Measured values, as text.
        passed: Whether the check passed, or None if the row is only informational.
        is_timing_sensitive: Whether other load on the machine can make the check fail.
    """

    name: str
    details: str
    passed: bool | None = None
    is_timing_sensitive: bool = False


def format_results(results):
    """Return a text table with one line for each `CheckResult` in `results`."""
    name_width = max(len(result.name) for result in results)
    return "\n".join(
        f"{_STATUS_LABELS[result.passed]:8}{result.name:{name_width}}  {result.details}"
        for result in results
    )
