"""Run a function on a daemon thread for the duration of a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def run_in_background(
    target: Callable[[threading.Event], None], join_timeout_seconds: float | None = None
) -> Iterator[None]:
    """Start `target` on a daemon thread, and signal it to stop when the `with` block exits.

    Args:
        target: Function to run. It receives an event, and must return once that event is set.
        join_timeout_seconds: Maximum time to wait for `target` to return, or None for no limit.
    """
    stop_event = threading.Event()
    thread = threading.Thread(target=target, args=(stop_event,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(join_timeout_seconds)
