"""The tests' subprocesses find this on their path. Collecting garbage would take a third of their start and exit."""

import atexit
import gc

gc.set_threshold(50_000, 50)
atexit.register(gc.freeze)
