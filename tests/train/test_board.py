"""What TensorBoard makes of runs, by its own readers and back ends."""

import io
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.custom_scalar.custom_scalars_plugin import CustomScalarsPlugin
from tensorboard.plugins.hparams import api_pb2, backend_context, get_experiment, list_session_groups

import snn
from snn.config.schema import flatten
from snn.runs.folder import read_config
from snn.train.board import RasterImages

SMALL = {"model": "mlp", "model.hidden": [6, 6], "trainer.epochs": 1, "data.val_fraction": 0.25, "device": "cpu"}
CELLS = {
    "a": {"neuron": "relu", "trainer.clip_grad_norm": 10.0},
    "b": {"neuron": "lif", "optimizer": "sgd", "model.bias": True},
    "c": {"neuron": "alif", "trainer.clip_grad_norm": 2.0},
}
DRAW = RasterImages.draw


def fit(folder, keys, y):
    x = torch.randn(16, 5, generator=torch.Generator().manual_seed(0))
    return snn.fit(SMALL | {"backend": "reference", "run_dir": str(folder)} | keys, data=((x, y), (x, y)))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Each cell is made with no knowledge of the others, as those are that come later or run in parallel."""
    folder = tmp_path_factory.mktemp("sweep")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RasterImages, "draw", DRAW)
        for name, keys in CELLS.items():
            fit(folder / name, keys, torch.arange(16) % 2)
    return folder


def tensorboard(folder):
    events = EventMultiplexer().AddRunsFromDirectory(str(folder))
    events.Reload()
    context = TBContext(data_provider=MultiplexerDataProvider(events, str(folder)))
    runs = events.Runs()
    tags = sorted({tag for run in runs.values() for tag in run["tensors"] if not tag.startswith(("_", "custom_"))})
    layout = json.loads(CustomScalarsPlugin(context).layout_impl(RequestContext(), ""))
    charts = {
        chart["title"]: [tag for tag in tags if any(re.match(pattern, tag) for pattern in chart["multiline"]["tag"])]
        for category in layout["category"]
        for chart in category["chart"]
    }
    return SimpleNamespace(runs=list(runs), tags=tags, charts=charts, hparams=backend_context.Context(context))


def test_it_opens_on_loss_and_accuracy_and_a_run_stays_one_run(sweep, folder):
    board = tensorboard(sweep)
    assert sorted(board.runs) == list(CELLS)
    # The charts begin with the first group that has no space in it, and HParams shows the first five tags.
    best = ["Accuracy (best epoch)/test", "Accuracy (best epoch)/val"]
    assert board.tags[:6] == [*best, "Accuracy/train", "Accuracy/val", "Loss/train", "Loss/val"]
    curves = folder(sweep / "b").curves()
    for split in ("train", "val"):
        assert curves[f"Loss/{split}"] == curves[f"{split}/loss"]
        assert curves[f"Accuracy/{split}"] == curves[f"{split}/accuracy"]
    assert [curves[tag] for tag in best] == [curves["final/test_accuracy"], curves["final/val_accuracy"]]


def test_training_and_validation_share_a_chart_and_so_do_the_layers(sweep):
    assert tensorboard(sweep).charts == {
        "Loss": ["train/loss", "val/loss"],
        "Accuracy": ["train/accuracy", "val/accuracy"],
        "Threshold": ["threshold/neuron1", "threshold/neuron2"],
        "Firing rate": ["firing_rate/neuron1", "firing_rate/neuron2"],
    }
    assert "Threshold" not in tensorboard(sweep / "a").charts


def test_a_regression_opens_on_its_own_score(tmp_path):
    fit(tmp_path, {"task": "regression"}, torch.linspace(0, 1, 16)[:, None])
    board = tensorboard(tmp_path)
    assert board.tags[:5] == ["Loss/train", "Loss/val", "MSE (best epoch)/test", "MSE (best epoch)/val", "MSE/train"]
    assert (board.charts["MSE"], board.charts["R2"]) == (["train/mse", "val/mse"], ["train/r2", "val/r2"])


def test_hparams_has_every_key_of_every_cell_and_those_that_differ_first(sweep):
    request = api_pb2.GetExperimentRequest()
    columns = get_experiment.Handler(RequestContext(), tensorboard(sweep).hparams, "", request).run().hparam_infos
    keys = [{key for key, _ in flatten(read_config(sweep / name))} for name in CELLS]
    assert all(own < set.union(*keys) for own in keys)
    first = {"Data", "Model", "Neuron", "Norm", "Optimizer"}
    hidden = {"run_dir", "sweep_dir", "data._target_", *(f"{name.lower()}.name" for name in first)}
    assert {column.name for column in columns} == set.union(*keys) - hidden | first
    assert [column.name for column in columns if not column.differs][:3] == ["Data", "Model", "Norm"]
    differing = {column.name for column in columns if column.differs}
    assert {"Neuron", "Optimizer", "trainer.clip_grad_norm", "model.bias"} <= differing
    assert "trainer.ema_decay" not in differing  # null in all


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("trainer.clip_grad_norm", [("c", 2), ("a", 10), ("b", None)]),
        ("model.bias", [("b", 1), ("a", None), ("c", None)]),
    ],
)
def test_hparams_sorts_a_key_that_is_sometimes_null(sweep, key, expected):
    request = api_pb2.ListSessionGroupsRequest(
        col_params=[api_pb2.ColParams(hparam=key, order=api_pb2.ORDER_ASC)],
        allowed_statuses=[api_pb2.STATUS_SUCCESS],
        slice_size=10,
    )
    rows = list_session_groups.Handler(RequestContext(), tensorboard(sweep).hparams, "", request).run().session_groups
    assert [(row.name, row.hparams[key].number_value if key in row.hparams else None) for row in rows] == expected


def test_a_run_logs_rasters_and_its_weights(sweep, folder):
    run = folder(sweep / "b")
    values = {value.tag: value for _, value in run.summaries()}
    pixels = np.array(Image.open(io.BytesIO(values["raster/neuron1"].image.encoded_image_string)))
    for margin in (pixels[:, :20], pixels[-20:]):  # The axes' labels.
        assert margin.min() < 100
    key, weight = next((key, value) for key, value in run.weights().items() if value.shape == (6, 5))
    histogram = values[f"weight/{key}"].histo
    assert (histogram.num, histogram.min, histogram.max) == (30, weight.min().item(), weight.max().item())


def test_a_raster_image_has_its_own_spikes_in_their_places_and_none_of_the_last_ones():
    images, silent = RasterImages(), torch.zeros(2, 2, 4)
    empty = DRAW(images, silent)

    def place(*index):
        spikes = silent.clone()
        spikes[index] = 1
        return np.argwhere((DRAW(images, spikes) != empty).any(2)).mean(0)

    origin = place(0, 0, 0)
    step, sample, neuron = place(1, 0, 0) - origin, place(0, 1, 0) - origin, place(0, 0, 1) - origin
    assert step[1] > 20
    assert list(sample) == pytest.approx([0, 2 * step[1]], abs=2)
    assert neuron[0] < -20
    assert np.array_equal(DRAW(images, silent), empty)


@pytest.mark.parametrize(("steps", "value"), [(1, 4), (2, -1), (300, 1)])
def test_a_raster_image_shows_integer_signed_and_long_trains(steps, value):
    images, spikes = RasterImages(), torch.zeros(steps, 8, 4)
    empty = DRAW(images, spikes)
    spikes[-1, 0, 0] = value
    assert not np.array_equal(DRAW(images, spikes), empty)
    assert np.array_equal(DRAW(images, 0 * spikes), empty)
