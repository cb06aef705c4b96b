"""Run the garbage collector periodically in long-lived processes that allocate few objects.

Python starts a collection when the allocation count reaches a threshold, which can take hours in
the service and the learner. Until then, the traceback of each Redis error holds its frames in a
reference cycle, and those frames can keep an entire model in memory.
"""

import gc
import threading
import time

GC_INTERVAL_SECONDS = 5


def start_periodic_gc() -> None:
    """Start a daemon thread that collects garbage every `GC_INTERVAL_SECONDS`.

    `gc.freeze` exempts the existing objects from collection, because scanning Numba's many objects
    each time would delay requests.
    """
    gc.freeze()
    threading.Thread(target=_collect_garbage_periodically, daemon=True).start()


def _collect_garbage_periodically() -> None:
    while True:
        time.sleep(GC_INTERVAL_SECONDS)
        gc.collect()
