"""Test the periodic garbage collection of the long-running processes."""

import subprocess
import sys

REFERENCE_CYCLE_PROGRAM = """
import gc, threading, weakref
from bayesctr.runtime import garbage_collection

class Model: pass

def create_reference_cycle(model):
    try:
        raise ConnectionError
    except ConnectionError as error:
        last_error = error  # The frame references its own traceback, as in redis-py's retries.

garbage_collection.GC_INTERVAL_SECONDS = 0.1
gc.disable()  # Only the periodic thread can collect the cycle.
freed_event = threading.Event()
garbage_collection.start_periodic_gc()
model = Model()
weakref.finalize(model, freed_event.set)
create_reference_cycle(model)
del model
assert freed_event.wait(timeout=30)
"""


def test_periodic_gc_frees_model_held_only_by_traceback():
    assert subprocess.run([sys.executable, "-c", REFERENCE_CYCLE_PROGRAM]).returncode == 0
