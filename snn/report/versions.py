"""Telling apart runs whose configs agree, but which were made from other code or data."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from snn.report.runs import Run
from snn.report.settings import spell
from snn.runs.provenance import digest

CODE, DATA = "code_version", "data_version"


def with_versions(runs: Sequence[Run]) -> list[Run]:
    """The runs with a setting for the version of each module or dataset that occurs in several."""
    contested_code = _contested(run.provenance.code for run in runs)
    contested_data = _contested(run.provenance.data for run in runs)
    defaults = _defaults(runs)
    versioned = []
    for run in runs:
        inherited = {key: value for target in run.settings.values() for key, value in defaults.get(target, {}).items()}
        settings = run.settings | {key: value for key, value in inherited.items() if key not in run.settings}
        for key, own, contested in (
            (CODE, run.provenance.code, contested_code),
            (DATA, run.provenance.data, contested_data),
        ):
            if checksums := [own[name] for name in sorted(contested & own.keys())]:
                settings[key] = digest(checksums)
        versioned.append(dataclasses.replace(run, settings=settings))
    return versioned


def _contested(records: Iterable[Mapping[str, str]]) -> set[str]:
    values = defaultdict(set)
    for record in records:
        for name, value in record.items():
            values[name].add(value)
    return {name for name, seen in values.items() if len(seen) > 1}


def _defaults(runs: Sequence[Run]) -> dict[str, dict[str, str]]:
    """By ``_target_``, those on which the runs agree. They complete the config of a run that has no record."""
    records = defaultdict(list)
    for run in runs:
        for target, values in run.provenance.defaults.items():
            records[target].append({key: spell(value) for key, value in values.items()})
    contested = {target: _contested(each) for target, each in records.items()}
    return {
        target: {key: value for record in each for key, value in record.items() if key not in contested[target]}
        for target, each in records.items()
    }
