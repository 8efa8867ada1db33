"""Which samples a saved model has learnt from, so that no later score counts them as held out."""

from contextlib import suppress

from snn.config.build import load_splits
from snn.config.options import TARGET, as_node
from snn.config.resolve import changed
from snn.config.schema import Config, parse_config
from snn.data import FOUND_BY_PATH
from snn.data.splits.marks import Learnt
from snn.errors import InputError
from snn.models.spec import Spec
from snn.runs.checkpoint import read_checkpoint
from snn.runs.migrate import began_in_format_1
from snn.runs.provenance import fingerprints, is_fileless

_DECIDING = ("data", "task", "loss", "timesteps", "image_shape", "encoder")


def learnt_by(name: str, spec: Spec, config: Config, *, trains: bool = True) -> dict[str, Learnt]:
    """The model's record under ``name``, for a run with ``config``. A model that no run has trained has none.

    A run of format 1 knew nothing of its own source and teacher, so theirs come too, as far as they can be found.
    """
    records = _record(name, spec, config, trains)
    waiting, met = [spec] * trains, set[str]()
    while waiting:
        values = waiting.pop().config
        if not began_in_format_1(values):
            continue
        for path in sorted({str(values[key]) for key in ("init_from", "teacher") if values.get(key)} - met):
            met.add(path)
            with suppress(InputError):
                waiting.append(earlier := read_checkpoint(path).spec)
                records |= _record(f"its source {path}", earlier, config, trains)
    return records


def _record(name: str, spec: Spec, config: Config, trains: bool) -> dict[str, Learnt]:
    """One of format 1 has only the checksums of its splits. Its record is rebuilt from any data that gives those."""
    if spec.learnt is not None:
        return {name: spec.learnt}
    if "data" not in spec.setup:
        return {}
    old, new = as_node("data", spec.config.get("data")), config.values["data"]
    same_reader = all(old.get(key) == new.get(key) for key in (TARGET, "name", "dataset"))
    # Any other dataset that is found by its name might have to be downloaded.
    at_hand = old.get(TARGET) is not None or old["name"] in (*FOUND_BY_PATH, "fashion_sample")
    compared = slice(None if trains else -1, None)  # A score needs only the test split.
    for root in dict.fromkeys([old["root"]] * at_hand + [new["root"]] * same_reader):
        values = config.values | {key: spec.config[key] for key in _DECIDING} | {"data": {**old, "root": root}}
        with suppress(InputError):
            then = parse_config(changed(values, {}, config.objects, trust=config.request.trust))
            dataset, *splits = load_splits(then, spec)
            if fingerprints(splits[compared]) == spec.setup["data"][compared]:
                return {name: dataset.learnt}
    in_place = same_reader and not is_fileless(config.dataset) and (old["root"] == new["root"] or not at_hand)
    if in_place and (
        (trains and config.data.val_fraction != 0)
        or load_splits(config, None if trains else spec)[0].test_fraction is not None
    ):
        raise InputError(
            f"{name} is from before runs recorded their samples, and the data under data.root={new['root']} has "
            "changed since, so a held-out score could be on samples that it learnt from. Restore the data there and "
            "name the new data by another data.root, or give a test split of your own"
            f"{' and data.val_fraction=0' * trains}."
        )
    return {}
