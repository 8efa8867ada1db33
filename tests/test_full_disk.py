"""Whichever file meets the end of the disk, the error names it. A limit on the size of files stands for that end."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import snn
from snn.errors import InputError
from snn.outputs import write_output

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # TensorBoard's
DATA = torch.linspace(0, 9, 32).view(8, 4).sin(), torch.arange(8) % 2


@contextmanager
def limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def fit(on_epoch=None):
    config = {"model": "mlp", "model.hidden": [2], "backend": "reference", "trainer.epochs": 2, "run_dir": "run"}
    return snn.fit(config, data=(DATA, DATA), on_epoch=on_epoch)


@pytest.fixture(autouse=True)
def _alone(tmp_path, monkeypatch, capsys):
    """With ``capsys`` the console is no file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # A late import would leave a file that is cut short.


@pytest.mark.parametrize(("size", "name"), [(300, "config.yaml"), (4000, "defaults.yaml")])
def test_at_the_start_of_a_run(size, name):
    with pytest.raises(OSError, match=rf"too large: '.*run.{name}'"), limit(size):
        fit()


@pytest.mark.parametrize("name", ["train.log", "events.out.tfevents"])
def test_in_a_file_that_grows_and_the_run_then_goes_on(name, capsys):
    def fill(_):
        (path,) = Path("run").glob(f"{name}*")
        os.truncate(path, 2**20)

    with pytest.raises(OSError, match=f"too large: '.*{re.escape(name)}"), limit(2**20):
        fit(fill)
    assert "Logging error" not in capsys.readouterr().err
    assert fit().results["epochs"] == 2


def test_other_writers(monkeypatch):
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})
    fit()
    with pytest.raises(OSError, match=r"a\.pt'"), limit(300):
        snn.save(snn.load("run"), "a.pt")
    with pytest.raises(InputError, match=r"report[-.]\w+.*too large"), limit(100):
        snn.write_report("run")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs the device that is always full")
def test_a_device():
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"):
        write_output(Path("/dev/full"), b"1", "scores")
