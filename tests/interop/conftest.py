import shutil

import pytest


@pytest.fixture(scope="module")
def _runs():
    return {}


@pytest.fixture
def trained(train, _runs, tmp_path_factory):
    """Put a run of one epoch in ``run``. Each is trained once, and with no kernel, which no export uses."""

    def run(*overrides):
        if overrides in _runs:
            shutil.copytree(_runs[overrides], "run")
        else:
            train("backend=reference", "trainer.epochs=1", *overrides)
            _runs[overrides] = shutil.copytree("run", tmp_path_factory.mktemp("trained") / "run")

    return run
