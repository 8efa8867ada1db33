"""The commands and names that the manual shows, or showed in a release, work. It names every key and option."""

import ast
import inspect
import logging
import pkgutil
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import yaml
from omegaconf import OmegaConf

import snn
from snn.cli import main
from snn.config.defaults import CONFIGS, current_defaults
from snn.config.schema import flatten
from snn.errors import InputError
from tests.manual import PAGES, ROOT, TODAY
from tests.release.stored import FIRST

TEXT = "\n\n".join(page.text for page in TODAY.values())


def test_each_name_in_a_releases_reference_imports():
    names = {name for path in ROOT.glob("tests/release/*/api.txt") for name in path.read_text().split()}
    assert "snn.models:mlp" in names
    modules = {name for name in names if inspect.ismodule(pkgutil.resolve_name(name))}
    assert modules == names & {name.partition(":")[0].replace(".", ":") for name in names}


def test_the_calls_in_examples_that_cannot_run_alone_fit_the_signatures():
    """The manual marks those as ``py``, and the others as ``python``."""
    blocks = {block for page in PAGES for block in page.blocks("py")}
    calls = [node for block in blocks for node in ast.walk(ast.parse(block)) if isinstance(node, ast.Call)]
    ours = [call for call in calls if ast.unparse(call.func).startswith("snn.")]
    assert ours
    for call in ours:
        function = pkgutil.resolve_name(ast.unparse(call.func))
        inspect.signature(function).bind(*call.args, **{keyword.arg: keyword for keyword in call.keywords})


def test_an_input_error_is_a_value_error():
    assert issubclass(InputError, ValueError)


def test_the_choice_of_back_end_goes_to_its_documented_logger(caplog):
    class Unfusable(snn.surrogate.Surrogate):  # Each reason is logged only once, and this one is new.
        def derivative(self, x):
            return x.cumsum(0)

    logger = logging.getLogger("snn.ops.backend")
    with mock.patch.object(logger, "handlers", [caplog.handler]):
        assert snn.LIF(surrogate=Unfusable()).backend_for(torch.ones(1, 1, 1)) == "reference"
    assert any(record.name == logger.name and "uses cumsum" in record.getMessage() for record in caplog.records)


def training_commands():
    """Each once, by a page that has it. A sweep's first values stand for all, and folders' names make no difference.

    A release's command is slow if it only combines arguments that a quick one has.
    """
    found, seen = {}, set()
    for page in PAGES:
        for arguments in page.commands("train"):
            words = [word if "[" in word else word.partition(",")[0] for word in arguments]
            words = [word for word in words if word not in ("...", "OPTION", "experiment=")]  # the prose's placeholders
            key = frozenset(re.sub(r"_dir=.*", "", word) for word in words)
            marks = [pytest.mark.slow] * (page.edition != "today" and key <= seen)
            found.setdefault(key, pytest.param(page, words, id=f"{page.name}-{page.edition}", marks=marks))
            seen |= key
    return [case for key, case in found.items() if "--help" not in key]


@pytest.mark.parametrize(("page", "words"), training_commands())
def test_a_training_command_gives_its_values(page, words, configs, capsys, monkeypatch):
    # Hydra would compose each cell twice: to check it, and to launch it.
    monkeypatch.setattr("hydra.plugins.sweeper.Sweeper.validate_batch_is_legal", lambda *_: None)
    line = " ".join(words)
    if launcher := re.search(r"hydra/launcher=([a-z]+)", line):
        pytest.importorskip(f"hydra_plugins.hydra_{launcher[1]}_launcher")
    if launcher or re.search("_target_|--config-dir", line):  # They need the user's code or a cluster to begin.
        shutil.copytree(FIRST / "unfinished" / "run", "RUN")
        for name in ("experiment/mine", "neuron/adaptive"):
            Path("conf", name).parent.mkdir(parents=True)
            Path("conf", f"{name}.yaml").write_text("".join(page.blocks("yaml")))
        main(["train", "--cfg", "job", *(word for word in words if word != "-m")])
        values = dict(flatten(yaml.safe_load(capsys.readouterr().out)))
    else:
        if source := re.search(r"finetune=(\S+\.nir)", line):
            nir = pytest.importorskip("nir")
            nir.write(source[1], nir.NIRGraph.from_list(nir.Linear(np.eye(2))))
        elif source := re.search(r"finetune=(\S+)", line):
            shutil.copytree(FIRST / "unfinished" / "run", source[1])
        main(["train", *words])
        (config,) = configs
        values = dict(flatten(config.values))
    for key, _, value in (word.lstrip("+").partition("=") for word in words):
        if value and key in values:
            assert values[key] == OmegaConf.from_dotlist([f"value={value}"]).value, key


@pytest.mark.parametrize("command", ["convert", "doctor", "eval", "export", "predict", "quantize", "report"])
def test_a_command_has_the_flags_that_the_manual_shows(command, capsys):
    shown = {word for page in PAGES for words in page.commands(command) for word in words if word.startswith("--")}
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert shown
    assert shown <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def code(text):
    return re.findall(r"`([^`\n]+)`", text)


def documented(prefix):
    """The names that the manual gives after ``prefix``, such as ``data.`` or ``norm=``.

    A name may also be in the first column of a table that ``prefix`` heads, or in a list after "``prefix`` takes".
    """
    spans = " ".join([*code(TEXT), *re.findall(r"```(?:bash|sh)\n(.*?)```", TEXT, re.DOTALL)])
    names = set(re.findall(rf"(?<![\w.]){re.escape(prefix)}(\w+)", spans))
    for rows in re.findall(rf"^\| `{re.escape(prefix)}` \|.*\n((?:\|.*\n)+)", TEXT, re.MULTILINE):
        names.update(name for row in rows.splitlines() for name in code(row.split("|")[1]))
    for listed in re.findall(rf"`{re.escape(prefix)}`\stakes((?:(?:,|\sor)?\s`\w+`)+)", TEXT):
        names.update(code(listed))
    return names


def test_every_option_is_in_the_manual():
    options = [(path.parent.name, path.stem) for path in sorted(CONFIGS.glob("*/*.yaml"))]
    assert options
    assert [f"{group}={name}" for group, name in options if name not in documented(f"{group}=")] == []


def test_every_shared_key_is_in_the_manual(configs):
    """An option's own keys are documented as its arguments. The others are there whichever option is chosen."""
    main(["train"])
    (config,) = configs
    groups = {group.name for group in CONFIGS.iterdir() if group.is_dir()} - {"experiment"}
    parts = {group: config.dataset if group == "data" else getattr(config, group) for group in groups}
    own = {f"{group}.{key}" for group, part in parts.items() for key in ("name", *part.options)}
    shared = {key for key, _ in flatten(config.values)} - own
    assert {"seed", "data.root", "trainer.epochs", "loss.rate_penalty"} <= shared
    assert sorted(key for key in shared if not is_documented(key)) == []


def is_documented(key):
    group, dot, name = key.rpartition(".")
    if group:
        return name in documented(group + dot)
    return any(span.partition("=")[0] == key for span in code(TEXT))


def test_the_table_of_each_datasets_defaults_is_that_of_the_configs():
    table = TODAY["data"].text.partition("### Each dataset's defaults")[2].partition("\n#")[0]
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines() if row.startswith("| `")]
    shown = {name: cells for names, *cells in rows[1:] for name in code(names)}
    assert shown.keys() == {path.stem for path in CONFIGS.glob("data/*.yaml")}
    for name, (model, steps, epochs, batch, augmentation) in shown.items():
        values = dict(flatten(current_defaults().compose({"data": name})))
        assert model in ("Varies", f"`{values['model.name']}`"), name
        assert steps in ("Varies", f"{values['timesteps']:,}"), name
        assert (int(re.match(r"\d+", epochs)[0]), int(batch)) == (values["trainer.epochs"], values["data.batch_size"])
        crop = f"Crop {values['data.crop_padding']}" if values["data.crop_padding"] else ""
        assert augmentation == crop + ", flip" * values["data.flip"], name


def test_the_architecture_names_files_that_exist():
    package = Path(snn.__file__).parent
    names = set(re.findall(r"[\w/]+\.pyi?\b", (package.parent / "docs" / "architecture.md").read_text("utf-8")))
    assert len(names) > 30
    assert [name for name in sorted(names) if not any(package.rglob(name))] == []
