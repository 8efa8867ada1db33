"""Time and memory of VGG9-BNTT on CIFAR-10, in snn and in its peers."""

import argparse
import importlib.metadata
import json
import tempfile
from pathlib import Path

import torch

from benchmarks import contenders, measure, tables, trainer
from benchmarks.worker import Case
from snn import hardware
from snn.errors import InputError

CASES = {
    "train4": Case("train", 4, 64),
    "train25": Case("train", 25, 32),
    "infer": Case("infer", 4, 64),
    "neuron": Case("neuron", 25, 32),
}
PARTS = (*CASES, "scaling", "trainer")
PEER_PACKAGES = ("spikingjelly", "snntorch", "norse")


def parse():
    names = [*contenders.OURS, *contenders.PEERS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", nargs="+", choices=["fp32", "bf16"], help="fp32, and bf16 where it is fast")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--contenders", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=2, help="for fresh weights, and again for trained ones")
    parser.add_argument("--data", default="data", help="as data.root")
    parser.add_argument("--output", type=Path, default=Path("checkpoints/benchmark"))
    flags = parser.parse_args()
    if flags.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return flags


def peer_versions():
    try:
        return {package: importlib.metadata.version(package) for package in PEER_PACKAGES}
    except importlib.metadata.PackageNotFoundError as error:
        raise InputError(f"{error.name} is not installed: pip install --group peers") from None


def run(flags):
    device = hardware.choose_device(flags.device)
    results = hardware.environment(device, 1) | {"cases": [], "scaling": [], "trainer": []}
    results["versions"] |= peer_versions()
    with tempfile.TemporaryDirectory() as scratch:
        inputs = trainer.prepare(flags.data, device, flags.output / "weights", Path(scratch))
        results["differences"] = contenders.differences(torch.load(inputs, weights_only=True)["images"][:4])
        for precision in flags.precision or dict.fromkeys(["fp32", hardware.choose_precision("auto", device)]):
            setting = (precision, str(device), inputs)
            for case in (case for name, case in CASES.items() if name in flags.parts):
                names = [name for name in flags.contenders if case.kind == "train" or name != contenders.OURS[1]]
                results["cases"].append(measure.race(names, case, setting, flags.rounds))
            if "scaling" in flags.parts:
                results["scaling"].append(measure.scaling(setting, flags.rounds))
            if "trainer" in flags.parts:
                results["trainer"].append(trainer.overhead(flags.data, setting, flags.rounds))
    return results


def main():
    flags = parse()
    try:
        results = run(flags)
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    (flags.output / "benchmark.json").write_text(json.dumps(results, indent=1) + "\n")
    (flags.output / "benchmark.md").write_text(text := tables.markdown(results), encoding="utf-8")
    if results["cases"]:
        tables.chart(results, flags.output / "benchmark")
    print(f"\n{text}\nWritten to {flags.output}")


if __name__ == "__main__":
    main()
