"""Measure wall-clock time."""

from time import perf_counter


def measure_seconds(function, /, *arguments, **keyword_arguments):
    """Return the duration in seconds of one call to `function(*arguments, **keyword_arguments)`."""
    start_time = perf_counter()
    function(*arguments, **keyword_arguments)
    return perf_counter() - start_time
