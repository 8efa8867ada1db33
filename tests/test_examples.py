"""The manual's examples give the right results: today's, and those of each release that have since been rewritten.

A comparison with the reference, or with a value worked out here, follows each page that asserts too little itself.
"""

import csv
import json
import math
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import snn
from snn.cli import main
from snn.errors import InputError
from tests.data.sources import test_nmnist, test_qtdb
from tests.manual import PAGES, ROOT, TESTED, TODAY, editions
from tests.release.stored import FIRST


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    plt.close("all")
    for module in ("my_parts", "my_data", "my_neuron"):
        sys.modules.pop(module, None)


@pytest.fixture
def _no_figures(monkeypatch):
    monkeypatch.setattr("snn.report.write.draw_figures", lambda *_: {})


def is_drawn(path):
    with Image.open(path) as picture:
        return np.asarray(picture).std() > 10


def test_every_page_with_python_has_a_test():
    assert {page.name for page in PAGES if page.blocks()} - {"architecture"} == TESTED


@editions("README")
def test_the_readme(page, capsys):
    names = page.run()
    assert names["logits"].shape == (8, 10)
    assert all(parameter.grad.any() for parameter in names["net"].parameters())
    assert capsys.readouterr().out == f"{names['net'][1].threshold.grad!r}\n"


@editions("learning-rules")
def test_stdp_selects_the_inputs_that_fire_together(page):
    together, alone = page.run()["synapse"].weight.view(2, 10)
    assert together.min() > 0.29
    assert alone.max() < 0.1


@editions("concepts")
def test_concepts(page):
    names = page.run()
    assert names["lif"](names["current"]).flatten().nonzero().flatten().tolist() == [4, 9]
    assert names["lif"].threshold.grad < 0


@editions("neurons")
def test_neurons(page):
    names = page.run()
    model, trace = names["model"], names["trace"]
    assert_close(names["steps"][0], model(names["sequence"], per_step=True)[-1], atol=1e-4, rtol=0)
    assert trace.spikes["neuron1"].shape == (4, 2, 16, 32, 32)
    assert torch.equal(trace.spikes["neuron1"].bool(), trace.membranes["neuron1"] > 1)
    assert_close(names["penalty"], sum(spikes.mean() for spikes in trace.spikes.values()))
    assert all(parameter.grad.any() for parameter in names["net"].parameters())
    x = torch.full((1, 1, 1), 1.25, requires_grad=True)
    assert_close(torch.autograd.grad(names["lif"](x), x)[0].item(), 2 * math.exp(-1), atol=1e-6, rtol=0)


@editions("kernels")
def test_kernels(page):
    lif, x = page.run()["lif"].double(), torch.randn(4, 8, 64, dtype=torch.float64)
    fused, lif.backend = lif(x), "reference"
    assert fused.any()
    assert torch.equal(fused, lif(x))


@editions("pytorch-tools")
@pytest.mark.filterwarnings("ignore:.*(quantiz|quant_min)")  # PyTorch has deprecated it.
def test_pytorch_tools(page):
    names = page.run()
    sparse, model, images = names["sparse"].conv2[0], names["model"], names["images"]
    assert sparse.weight_mask.mean() == 0.5
    assert torch.equal(sparse.weight_orig.grad != 0, sparse.weight_mask.bool())
    assert names["logits"].shape == (6, 10)
    assert names["flops"] == 2 * sum(multiplications(model, images[:1]))
    assert {name: found.shape[1:] for name, found in names["by_sample"].items()} == {
        name: weight.shape for name, weight in model.named_parameters()
    }
    if page.edition != "today":
        assert names["jacobian"].shape == (1, 10, 1, 3, 8, 8)
        assert_close(names["program"].module()(images[:3]), names["small"](images[:3]))


def multiplications(model, image):
    """The multiplications of each convolution and linear layer, from the size of what it gives."""
    counts = []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.register_forward_hook(lambda layer, _, y: counts.append(y.numel() * layer.weight[0].numel()))
    model.eval()(image)
    return counts


@editions("quantization")
def test_quantization(page):
    names = page.run()
    assert max(len(row.unique()) for row in names["small"].neuron1.feedback.weight) <= 15
    assert names["small"].neuron1.feedback.parametrizations.weight.original.grad.any()
    wanted = names["small"].eval()(names["x"])
    assert (names["logits"] - wanted).norm() < 0.2 * wanted.norm()


@editions("custom-backward")
def test_custom_backward(page, capsys):
    page.run()
    assert {"1.gain", "1.threshold", "1.offset"} <= set(re.findall(r"\d\.\w+", capsys.readouterr().out))


@editions("analysis")
def test_analysis(page):
    cost = page.run()["cost"]
    assert cost.energy_pj == pytest.approx(0.1 * cost.accumulates + 4.6 * cost.multiply_accumulates)
    assert json.loads(Path("figures/cost.json").read_text())["energy_pj"] == cost.energy_pj > 0
    assert is_drawn("figures/cost.png")


@editions("migrating")
@pytest.mark.usefixtures("_no_figures")
def test_migrating(page, monkeypatch):
    for peer in ("spikingjelly", "snntorch"):
        pytest.importorskip(peer)
    monkeypatch.setattr("snn.ops.backend._is_reference", lambda *_: page.edition == "today")
    names = page.run()
    if page.edition == "today":
        assert all(
            0 < spikes.mean() < 1 for spikes in (names["jelly"].features(names["x"]), names["dense"][:3](names["x"]))
        )
        assert all(run.results["test_accuracy"] > 0.2 for run in names["runs"].values())
        assert torch.equal(names["model"](names["x"]), names["runs"]["jelly"].model(names["x"]))
        assert len(Path("runs/report.csv").read_text().splitlines()) == 4
        assert names["cost"].energy_pj > 0
        assert Path("dense.nir").exists()
        return
    (spikes, (gradient,)), _ = names["results"]  # The page compares them, which would also hold for silent neurons.
    assert 0 < spikes.mean() < 1
    assert gradient.any()
    assert 0 < torch.stack(names["spikes"]).mean() < 1


@editions("methods")
def test_learning_delays(page):
    names = page.run()
    assert names["steps"].shape == (32, 12)
    assert {0, 8} <= set(names["steps"].unique().tolist()) <= set(range(9))
    assert all(delay.grad is not None for delay in names["delays"])
    assert torch.nn.functional.cross_entropy(names["net"](names["x"]).mean(0), names["labels"]) < math.log(3)


@editions("tasks")
def test_tasks(page, capsys):
    names = page.run()
    model, run, x = names["model"], names["run"], names["x"]
    assert_close(names["logits"], torch.cat([model(model.preprocess(one)[:, None]) for one in x[:8]]))
    predicted = torch.cat([run.model(run.model.preprocess(one)[:, None]) for one in x[:40]])
    error = (predicted - torch.stack(names["y"][:40])).square().mean()
    assert run.results["test_mse"] == pytest.approx(error.item(), rel=0.02)
    assert abs(names["depth"] - 20) < 10
    if page.edition == "today":
        assert names["predicted_masks"].shape == names["masks"].shape
        counted, tested = names["counted"], snn.data.from_arrays(names["features"], names["counts"]).test
        rates = counted.model(counted.model.preprocess(tested.inputs))[:, 0].exp().detach().numpy()
        assert counted.results["test_mae"] == pytest.approx(abs(rates - tested.y).mean(), rel=0.02)


@editions("ann-baseline")
def test_the_ann_baseline(page):
    ann = page.run()["ann"]
    x = torch.randn(1, 2, 8, 4, 4)
    expected = torch.nn.functional.batch_norm(x[0], None, None, training=True).relu()
    assert_close(ann.neuron1(x)[0], expected, atol=1e-3, rtol=0)


@editions("conversion")
def test_conversion(page):
    names = page.run()
    expected = names["ann"].eval()(names["images"])
    assert (names["logits"] - expected).norm() < 0.2 * expected.norm()
    assert names["steps"].shape == (4, 64, 10)


@editions("transformers")
def test_transformers(page):
    mine = page.run()["mine"]
    with snn.record(mine) as trace:
        assert mine(torch.randn(2, 3, 8, 8)).shape == (2, 10)
    assert max(spikes.max() for spikes in trace.spikes.values()) > 1


@editions("integer-spikes")
def test_the_binary_form(page):
    assert page.run()["binary"].binary_steps == 4


@editions("tutorial-stdp")
def test_each_competing_neuron_finds_one_pattern(page):
    names = page.run()
    winners = names["counts"].argmax(1)
    assert sorted(winners.tolist()) == [0, 1, 2, 3]
    assert torch.cosine_similarity(names["layer"].synapse.weight[winners], names["rates"]).min() > 0.9
    assert names["picture"].shape == (16, 16, 3)


@editions("plotting")
def test_plotting(page):
    names = page.run()
    assert np.array_equal(names["middle"].lines[0].get_ydata(), names["trace"].membranes["0"][:, 0, 0].detach())
    assert is_drawn("plotting.png")


@editions("runs")
def test_loading_a_run(page):
    shutil.copytree(FIRST / "unfinished" / "run", "checkpoints/my-run")
    images = torch.from_numpy(np.load(FIRST / "unfinished" / "images.npz")["x_test"])
    names = page.run(snn=snn, images=images)
    assert not names["model"].training
    assert names["names"] == [str(label) for label in names["logits"].argmax(1).tolist()]


@editions("python")
@pytest.mark.usefixtures("_no_figures")
def test_training_from_python(page):
    optuna = pytest.importorskip("optuna")
    names = page.run()
    study, report = names["study"], names["page"].read_text("utf-8")
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    assert 0 < len(pruned) == report.count("Unfinished: ")
    assert not list(Path("runs/search").glob("*/error.txt"))
    assert f"has the highest validation accuracy, {study.best_value:.2%}" in report
    assert f"{study.best_params['lr']:.3g}" in report
    assert_close(snn.load("mine.pt").state_dict(), names["model"].state_dict())


@editions("export", "export")
def test_running_exports(page, train, monkeypatch):
    for package in ("onnxscript", "nir", "norse", "snntorch", "spikingjelly"):
        pytest.importorskip(package)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    train("experiment=deployable", run_dir="checkpoints/deployable")
    for arguments in page.commands("export"):
        if arguments[0] == "checkpoints/deployable":
            main(["export", *arguments])
    expected, names = snn.load("checkpoints/deployable")(torch.zeros(5, 1, 28, 28)), {}
    assert expected.any()
    for block in page.blocks():
        names = page.run(block, **names)
        assert_close(torch.as_tensor(names.pop("logits")), expected, atol=1e-5, rtol=0)


@editions("tutorial-spoken-digits", "train", "quantize", "export")
@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ("arm-none-eabi-gcc", "qemu-system-arm", "make"))), reason="needs QEMU")
def test_the_firmware_gives_pytorchs_spikes(page):
    """The recipe's network at its full size, so the link also proves that it fits."""
    pytest.importorskip("tests.data.sources.test_spoken_digits").write(Path("data"))
    Path("examples").symlink_to(ROOT / "examples")
    main(["train", *page.commands("train")[0], "trainer.epochs=1", "data.val_fraction=0", "device=cpu"])
    for command in ("quantize", "export"):
        main([command, *page.commands(command)[0]])
    frames, comparison = page.blocks()
    names = page.run(frames)
    subprocess.run(page.blocks("bash")[-1].split(), check=True, timeout=300)
    names = page.run(comparison, **names)  # It compares the spikes.
    model = names["model"]
    assert all(spikes.any() for spikes in names["trace"].spikes.values())
    logits = [model(model.preprocess(torch.from_numpy(frames))[:, None]) for frames in names["recordings"]]
    assert names["predictions"] == [model.classes[each.argmax()] for each in logits]


@editions("data")
def test_your_own_reader(page, train):
    Path("my_data.py").write_text(*page.blocks())
    Path("recordings").mkdir()
    np.save("recordings/readings.npy", np.random.default_rng(0).normal(size=(260, 10, 12)))
    np.save("recordings/activities.npy", np.arange(260) % 3)
    train(*next(arguments for arguments in page.commands("train") if "data.root=recordings" in arguments))
    assert snn.load("run", trust=True).input_shape == (6,)


TIMINGS = {found for page in PAGES for found in re.findall(r'timeit .*?"(.*?)" "(.*?)"', page.text, re.DOTALL)}


def test_timing_the_batches(monkeypatch):
    monkeypatch.setitem(snn.data.DATASETS, "cifar10", snn.data.DATASETS["fashion_sample"])  # no download
    assert TIMINGS
    for blocks in TIMINGS:
        images, labels = TODAY["data"].run(*blocks)["_"]
        assert images.shape == (len(labels), 1, 28, 28)


def block_with(page, text):
    return next(block for block in page.blocks() if text in block)


@editions("extending", "train")
def test_your_own_parts_learn_and_load_only_with_trust(page):
    Path("my_parts.py").write_text(block_with(page, "def two_layers"))
    main(["train", *page.commands("train")[0], "device=cpu"])
    assert json.loads(Path("runs/mine/results.json").read_text())["test_accuracy"] > 0.9
    with pytest.raises(InputError, match="trust=True"):
        snn.load("runs/mine")
    names = page.run(block_with(page, "snn.load"))
    layer = names["model"].body[1]
    assert (type(layer).__name__, layer.curvature, type(layer.surrogate).__name__) == ("Quadratic", 0.2, "Bump")
    assert names["steps"].shape == (2, 5, 2)
    assert names["trace"].membranes["body.1"].shape == (8, 5, 32)


@editions("extending")
def test_your_own_neuron_norm_and_loss(page, monkeypatch):
    names = page.run(*(block for block in page.blocks() if "snn.load" not in block))
    if page.edition != "v0.1.0":
        assert {"gain", "offset"} < names["layer"].state_dict().keys()
        loss = names["even_rates"](torch.zeros(1, 1, 2), torch.tensor([0]), {"layer": torch.ones(1, 1, 3)})
        assert loss.item() == pytest.approx(math.log(2) + 0.81)

    monkeypatch.setattr("snn.ops.reference.normalize", lambda *args: pytest.fail("the norm ran outside the kernel"))
    lif = snn.LIF(leak=0.0, norm=names["Gain"](2, 3), backend="cpu")
    lif.norm.weight.data = torch.tensor([[1.0, 3.0], [3.0, 1.0], [3.0, 3.0]])
    first, state = lif.scan(torch.full((1, 1, 2), 0.5))
    rest, _ = lif.scan(torch.full((2, 1, 2), 0.5), state)
    assert torch.cat([first, rest])[:, 0].tolist() == [[0, 1], [1, 0], [1, 1]]
    rest.sum().backward()
    assert lif.norm.weight.grad[1:].all()


def test_the_notebook_is_the_page():
    cells = json.loads((ROOT / "docs" / "tutorial-forecasting.ipynb").read_text("utf-8"))["cells"]
    code = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    assert code == [block.strip() for block in TODAY["tutorial-forecasting"].blocks()]


@editions("tutorial-forecasting")
@pytest.mark.slow
def test_the_forecast_beats_the_linear_model_in_jupyter(page, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(block) for block in page.blocks()])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("JUPYTER_PATH", str(Path(sys.prefix, "share", "jupyter")))  # this environment's kernel
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    _, training, comparison, picture = (cell.outputs for cell in notebook.cells)
    assert re.search(r"epoch 1/10: +0%\|", "".join(output.get("text", "") for output in training))  # the progress bar
    spiking, linear = map(float, re.findall(r"\d\.\d+", comparison[0].text))
    assert spiking < linear / 2
    assert "image/png" in picture[-1].data


@editions("tutorial-ecg")
def test_the_picture_of_an_electrocardiogram(page, train):
    test_qtdb.write(Path("data"), 40)
    train("experiment=ecg", "model=rsnn", "timesteps=40", "trainer.epochs=1", run_dir="checkpoints/ecg")
    assert page.run()["predicted"].shape == (40,)
    assert is_drawn("ecg.png")


@editions("tutorial-events", "train")
def test_the_event_tutorial_bins_as_the_trainer_does(page, train, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    test_nmnist.write(Path("data/N-MNIST"))
    train(*page.commands("train")[0], "model=vgg9_bntt", "trainer.epochs=1", "data.val_fraction=0", run_dir=None)
    frames = page.run()["frames"]
    assert torch.equal(frames[:, 0], snn.data.DATASETS["nmnist"](Path("data"), 10).test.inputs.load()[1].float())
    assert is_drawn("events.png")


REPORTS = editions("reports").args[1]


def table():
    return list(csv.DictReader(Path("checkpoints/paper/report.csv").read_text("utf-8-sig").splitlines()))


@editions("tutorial-neuron", "train", "report", slow=["v0.2.0"])  # That one only adds cell_names=short.
@pytest.mark.usefixtures("_no_figures")
def test_from_a_new_neuron_to_a_table(page):
    neuron, figure = page.blocks()
    Path("my_neuron.py").write_text(neuron)
    Path("conf/neuron").mkdir(parents=True)
    Path("conf/neuron/adaptive.yaml").write_text(*page.blocks("yaml"))
    small = {"seed=0,1,2": "seed=0", "trainer.epochs=3": "trainer.epochs=1"}
    sweep = ["train", *(small.get(word, word) for word in page.commands("train")[0])]
    main([*sweep, "data.train_limit=16", "data.test_limit=8", "data.val_fraction=0", "precision=fp32", "device=cpu"])
    main(["report", *page.commands("report")[0]])

    rows = table()
    assert [(row["name"], row["synops_mean"] != "") for row in rows] == [("Ours", True), ("LIF", True), ("ANN", False)]
    ours, lif, _ = (float(row["parameters_mean"]) for row in rows)
    assert ours - lif == 2 * 8 + 2 * 16 + 3 * 32 + 128  # a gain for each channel
    layer = page.run(figure.replace("+seed-0", ""))["model"].neuron8
    assert layer.backend_for(torch.zeros(4, 1, 128)) == "cpu"
    assert Path("adaptive.pdf").exists()

    for other in REPORTS:  # That page's example is the same table, from Python.
        Path("checkpoints/paper/report.csv").unlink()
        other.run(snn=snn, Mine=type(layer))
        assert [(row["name"], row["parameters_mean"]) for row in table()] == [
            (row["name"], row["parameters_mean"]) for row in rows
        ]
