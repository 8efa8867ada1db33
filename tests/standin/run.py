"""``python -m tests.standin.run MODULE ...`` is ``python -m MODULE ...`` on the stand-in, followed by its counts."""

import runpy
import sys

from tests.standin.library import Unavailable
from tests.standin.runtime import install

try:  # at import, and so also in each process that multiprocessing spawns
    card = install()
except Unavailable as reason:
    sys.exit(str(reason))

if __name__ == "__main__":
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    finally:
        print(f"Devices {sorted(card.touched)}: {card.launches.total()} launches, {card.syncs.total()} waits")
