"""Only the commands tune malloc, and only where the user has not."""

import os
import platform
import subprocess
import sys

import pytest

# The page faults of filling a large block for the second time.
PROBE = """
import resource, sys, snn.cli
if sys.argv[1] == "tuned":
    snn.cli.keep_freed_memory()
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    len(b"1" * (1 << 27))
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
@pytest.mark.parametrize(
    ("mode", "variables", "reused"),
    [
        ("tuned", {}, True),
        ("plain", {}, False),
        ("tuned", {"MALLOC_MMAP_THRESHOLD_": "4096"}, False),
        ("plain", {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "100000000000"}, True),  # as the manual says
    ],
)
def test_freed_memory_is_reused(mode, variables, reused):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_"))}
    faults = subprocess.check_output([sys.executable, "-c", PROBE, mode], env=clean | variables)
    assert (int(faults) < 32) == reused
