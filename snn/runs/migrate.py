"""All that is known of the files of earlier releases. Everything else sees only the current format.

Format 1 is what 0.1.0 and 0.2.0 wrote, the first with fewer fields. ``defaults-0.2.0.yaml`` holds their defaults as
literal values. Neither file may read today's, and that one never changes.
"""

import functools
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from snn.config.defaults import Defaults, read_yaml
from snn.config.options import as_node
from snn.errors import InputError
from snn.files import read_tensors

FORMAT = 2
LATER_GROUPS = {"task": {"name": "classification"}, "rule": {"name": "bptt"}}
"""Those that a config of 0.1.0 lacks."""
LATER_KEYS: dict[str, dict[str, Any]] = {
    "data=audio": {"data.strict": False},
    "data=folder": {"data.strict": False},
    "data=csv": {"data.horizon": None, "data.missing": None, "data.strict": False},
    "data=arrays": {"data.test_fraction": 0.2},
    **{f"loss={name}": {"loss.class_weights": None} for name in ("cross_entropy", "max_cross_entropy", "tet", "mse")},
    "all": {
        "trainer.select": None,
        "trainer.patience": None,
        "trainer.calibration_augment": False,
        "data.split_at_random": True,
        "data.group": None,
        "data.folds": None,
        "data.fold": None,
        "ignore_code_changes": False,
    },
}
"""Under ``all`` or an option, the keys that format 1 lacks, with the values that its runs had in effect."""


@functools.cache
def old_defaults() -> Defaults:
    """Those of a run that recorded none."""
    old = Defaults(**read_yaml(Path(__file__).with_name("defaults-0.2.0.yaml").read_text(encoding="utf-8")))
    return Defaults({entry: keys | LATER_KEYS.get(entry, {}) for entry, keys in old.declared.items()}, old.files)


def config(values: Mapping[str, Any]) -> dict[str, Any]:
    """A saved config spells out every key, so one that it lacks is newer, and gets the value that it had in effect."""
    values = dict(values) | {group: node for group, node in LATER_GROUPS.items() if group not in values}
    return old_defaults().complete(values)


def began_in_format_1(values: Mapping[str, Any]) -> bool:
    """Of a run's config, which keeps this value through any later release, as the new cells of its sweep do."""
    return bool(as_node("data", values.get("data", {})).get("split_at_random"))


def checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    contents: dict[str, Any] = dict(stored) | {"config": config(stored["config"])}
    if contents["format"] == 1:
        data = contents["config"]["data"]
        added: dict[str, Any] = {"targets": {}, "padded": False, "unknown": [], "layers": None, "learnt": None}
        contents = added | {"sequence": _takes_sequences(contents, data)} | contents
        contents["preprocess"] = _preprocess(contents["preprocess"], data)
        contents["setup"] = {"provenance": {}} | contents.get("setup", {})
    return contents | {"format": FORMAT}


def results(contents: Mapping[str, Any]) -> dict[str, Any]:
    """0.1.0 only classified, and recorded no provenance. An empty one differs from none."""
    accuracy = {"name": "accuracy", "maximize": True, "fraction": True}
    return {"metrics": [accuracy], "provenance": {}, "stopped_early": False} | dict(contents)


def error(text: str) -> str:
    """0.2.0 ended each ``error.txt`` with a mark."""
    return text.removesuffix("# Written by snn.\n")


def unrecorded_outputs(folder: Path, kind: str) -> list[Path]:
    """The files of a ``"run"``, ``"sweep"`` or ``"report"`` in a folder from before 0.3.0, which kept no record.

    They are known by how they begin, so an edit may go unseen. A copy that has lost its record is read alike.
    """

    def matching(name: str, pattern: str) -> list[Path]:
        found = []
        for path in filter(Path.is_file, sorted(folder.glob(name))):
            with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
                found += [path] if re.match(pattern, file.read(2**16)) else []
        return found

    def saved(name: str) -> list[Path]:
        with suppress(InputError):
            return [folder / name] if {"format", "config"} <= read_tensors(folder / name).keys() else []
        return []

    if kind == "sweep":
        return matching("multirun.yaml", r"(?s)\Z|hydra:\n.*- hydra\.sweep\.subdir=\.\n +- hydra/job_logging=none\n")
    if kind == "report":
        texts = matching("report.csv", r"group,status,(.*,)?folder,reason\n")
        for name in ("report.md", "report.tex", "report.html"):
            texts += matching(name, r"(?s).*Report on [^\n]*\n+(<p>)?[\d,]+ finished runs? in ")
        return [*sorted(folder.glob("report-*.p[dn][fg]")), *texts] if texts else []

    configs = matching("config.yaml", r"(?s).*# The config of this snn run\.\n")
    errors = matching("error.txt", r"(?s).*\n# Written by snn\.\n\Z")
    # 0.1.0 left no mark on an error. It wrote one beside a config without this note, or alone in a sweep's cell.
    alone = {path.name for path in folder.iterdir()} <= {"error.txt", ".lock"}
    if (alone and (folder.parent / "multirun.yaml").exists()) or (
        configs and not matching("config.yaml", r"(?s).*# If the run fails, error\.txt says why")
    ):
        errors += matching("error.txt", r"[A-Z]\w*: |.*[.?]\n\Z|Data is missing from |Cannot load or download ")
    if not (first := configs or saved("last.pt")):  # Without one, the others only look like a run's.
        return errors
    return [
        *first,
        *errors,
        *matching("defaults.yaml", r"# The defaults that this snn run began under"),
        *saved("best.pt"),
        *matching("metrics.csv", r"\n\Z|epoch,(.*,)?train_loss,.*learning_rate,.*seconds"),
        *matching("results.json", r'(?s)\{.*"test_samples": '),
        *matching("train.log", r"(?s)(.*\n)?\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (INFO|WARNING) "),
        *matching("events.out.tfevents.*.*.*.*.[0-9]*", r"(?s).*train/images_per_second"),
    ]


def _preprocess(fields: dict[str, Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """0.1.0 read deep grey images as 16 bits, and EMNIST as it is stored."""
    if not fields.get("pixels"):
        return fields
    own = data.get("_target_") is not None
    emnist = not own and data.get("name") == "torchvision" and str(data.get("dataset")).lower() == "emnist"
    return {"bits": 16 if own or data.get("name") == "folder" else None, "transposed": emnist} | fields


def _takes_sequences(contents: Mapping[str, Any], data: Mapping[str, Any]) -> bool | None:
    """0.1.0 did not say, but its data often does."""
    preprocess, name = contents["preprocess"], data.get("_target_") or data.get("name")
    if preprocess.get("pixels"):
        return False
    if name == "arrays" and (data["layout"] != "auto" or len(contents["input_shape"]) == 1):
        return "T" in data["layout"]
    unscaled = not any(preprocess["mean"]) and set(preprocess["std"]) == {1}  # as only events and spikes were
    return True if name in ("nmnist", "tonic") or unscaled else None
