"""What is absurdly large or deep is refused with its limit, wherever it stands."""

from pathlib import Path

import pytest
import torch

import snn
from snn import limits
from snn.cli import main
from snn.cli.config_files import read_file
from snn.errors import InputError
from snn.runs.folder import DEFAULTS_HEADER, HEADER, read_config, read_defaults, read_results

DEEP = "[" * 5000 + "]" * 5000
ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
FILES = {
    "deep": (f"seed: {DEEP}", "limit of 32 levels"),
    "aliases": (ALIASES, "limit of 100,000 values"),
    "circle": ("seed: &a [*a]", "limit of 32 levels"),
    "deep by aliases": ("a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "32 levels"),
}
INTERPOLATIONS = {
    "inside each other": ("seed: " + "${" * 3000 + "a" + "}" * 3000, "limit of 32 levels"),
    "a chain": ("".join(f"a{n}: ${{.a{n + 1}}}\n" for n in range(40)), "limit of 32 levels"),
    "doubling": ("".join(f"a{n}: {f'${{a{n + 1}}}' * 9}\n" for n in range(9)), "limit of 100,000 values"),
}


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("timesteps=1000000000", "1,000,000."),
        ("model.width=1e9", "1,000."),
        ("model=mlp model.hidden=[4,1000000000]", "1,000,000."),
        ("model=mlp model.hidden=[1000000,1000000]", "parameters, over the limit of 10,000,000,000."),
        (f"model=mlp model.hidden=[{'1,' * 1000}1]", "items, over the limit of 1,000."),
        ("model=spikformer model.depth=1000000", "1,000."),
        ("model=delay_mlp model.max_delay=1000000000", "100,000."),
        ("data.batch_size=1000000000", "10,000,000."),
        ("trainer.epochs=1e12", "10,000,000."),
        ("data=folder data.image_size=1000000", "10,000."),
        ("data=audio data.mels=1000000", "10,000."),
        ("-m seed=range(1000000000)", "cells, over the limit of 100,000."),
        ("-m seed=range(1000) optimizer.lr=range(0,1,0.001)", "cells, over the limit of 100,000."),
        (f"seed={DEEP}", "32 levels"),
        (f"+{'a.' * 5000}a=1", "32 levels"),
    ],
    ids=lambda text: text[:40],
)
def test_in_a_command(configs, refusal, command, limit):
    assert limit in refusal(main, ["train", *command.split()])
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", FILES | INTERPOLATIONS)
def test_in_an_experiment(tmp_path, name):
    text, limit = (FILES | INTERPOLATIONS)[name]
    (tmp_path / "mine.yaml").write_text(f"# @package _global_\n{text}\n")
    with pytest.raises(InputError, match=f"mine.yaml .*{limit}"):
        read_file(tmp_path / "mine.yaml")


@pytest.mark.parametrize("name", FILES)
def test_in_a_run_folder(tmp_path, name):
    text, limit = FILES[name]
    for file, contents in {
        "config.yaml": HEADER + text,
        "defaults.yaml": DEFAULTS_HEADER + text,
        "last.pt": "",
    }.items():
        (tmp_path / file).write_text(contents)
    for read in (read_config, read_defaults):
        with pytest.raises(InputError, match=limit):
            read(tmp_path)


def test_in_results_and_checkpoints(tmp_path):
    (tmp_path / "results.json").write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(InputError, match="32 levels"):
        read_results(tmp_path)
    snn.save(snn.models.mlp(3, (), hidden=[2]), path := tmp_path / "a.pt", preprocess=(0, 1))
    contents, doubling = torch.load(path), [1]
    for _ in range(30):
        doubling = [doubling, doubling]
    for key, value, limit in (("timesteps", 10**9, "1,000,000"), ("seed", doubling, "100,000 values")):
        torch.save(contents | {"config": contents["config"] | {key: value}}, path)
        with pytest.raises(InputError, match=f"limit of {limit}"):
            snn.load(path)


def test_in_python():
    circle = {}
    circle["neuron"] = circle
    for config in (circle, {"model.hidden": range(10**12)}, {"timesteps": 10**9}):
        with pytest.raises(InputError, match="the limit of"):
            snn.fit(config)


def wide(input_shape, num_classes, width=1):
    return torch.nn.Linear(input_shape[-1], num_classes)


def test_the_limit_itself_and_a_key_of_the_users_pass(configs):
    main(["train", f"+model._target_={__name__}.wide", "model.width=4096", "trainer.epochs=10000000"])
    assert (configs[0].model.options["width"], configs[0].trainer.epochs) == (4096, 10**7)


def test_the_manual_states_each_limit():
    rows = (Path(__file__).parents[2] / "docs/runs.md").read_text("utf-8").splitlines()
    for key, limit in limits.SIZES.items():
        assert any(f"`{key}`" in row and f"| {limit:,} |" in row for row in rows), key
