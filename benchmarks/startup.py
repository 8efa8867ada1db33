"""How long a new process takes to start, as a multiple of ``import torch``, with warm caches."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from PIL import Image

from benchmarks import tables
from benchmarks.race import paired_ratio, take_turns

CHECKPOINT = Path(__file__).parents[1] / "checkpoints" / "cifar10.pt"


def seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--rounds", type=int, default=8, help="the turns of each command")
    if (rounds := parser.parse_args(arguments).rounds) < 2:
        parser.error("an interval takes two rounds or more")
    with tempfile.TemporaryDirectory() as folder:
        Image.effect_noise((32, 32), 60).convert("RGB").save(image := str(Path(folder, "a.png")))
        commands = {
            "import torch": partial(seconds, "-c", "import torch"),
            "snn --help": partial(seconds, "-m", "snn", "--help"),
            "import snn; snn.LIF": partial(seconds, "-c", "import snn; snn.LIF"),
            "snn predict checkpoints/cifar10.pt a.png": partial(
                seconds, "-m", "snn", "predict", str(CHECKPOINT), image
            ),
        }
        take_turns(list(commands.values()), 1)  # It fills the caches.
        times = take_turns(list(commands.values()), rounds)
    rows = [
        [f"`{name}`", f"{geometric_mean(each):.2f}", str(paired_ratio(each, times[0]))]
        for name, each in zip(commands, times, strict=True)
    ]
    print(tables.table(["Command", "Seconds", "Multiple of `import torch`"], rows))


if __name__ == "__main__":
    main()
