"""Several labels at once, masks, and real numbers of any shape."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn import metrics
from torch import nn

import snn
from snn.cli import main
from snn.data import Augment, Batches, read_from
from snn.errors import InputError
from snn.losses import BinaryCrossEntropy, CrossEntropy, SquaredError, distillation_loss
from snn.tasks.classification import Classification, PerStep
from snn.tasks.multilabel import Multilabel
from snn.tasks.regression import Regression
from snn.tasks.segmentation import Segmentation
from snn.train.evaluation import Scoring
from tests.tasks import garments

RNG, NONE = np.random.default_rng(0), -100
IMAGES = RNG.integers(256, size=(24, 1, 6, 8), dtype=np.uint8)
MASKS = np.choose(IMAGES[:, 0] // 64, [0, 3, 7, 255]).astype(np.uint8)
SEQUENCES, FRAMES = RNG.normal(size=(24, 5, 3)), RNG.normal(size=(24, 6, 1, 6, 8))
TAGS = SEQUENCES[:, 0] > 0
QUICK = {"trainer.epochs": 1, "timesteps": 2, "data.batch_size": 8, "backend": "reference", "precision": "fp32"}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snn.train.loop.snapshot", lambda *_: ({}, {}))


def read(task, x, y, **keys):
    layout = {3: "NTF", 4: "NCHW", 5: "NTCHW"}[x.ndim]
    return task.read(snn.data.from_arrays(x, y, x, y, layout=layout, **keys))


def with_targets(kind, loss, x, y, **keys):
    """The task of a model that has been told its targets, and the labels."""
    model = snn.models.Network({"body": nn.Identity()}, (1,), 2)
    task = kind(loss, model, **keys)
    train = read(task, x, y).train
    model.targets = task.describe(train)
    return task, train.labels.transpose(0, 1) if train.each_step else train.labels


def scored(task, predictions, targets):
    scoring, axis = Scoring(task), int(task.known(targets) is not None)
    for pair in zip(predictions.split(10, axis), targets.split(10, axis), strict=True):
        scoring.add(*pair, pair[0].shape[axis])
    return scoring.result().means


@pytest.mark.parametrize(
    ("values", "keys", "labels", "classes"),
    [
        ([0, 3, 7, 255], {}, [0, 1, 2, NONE], "0 3 7"),
        ([0, 255, 0, 255], {}, [0, 1, 0, 1], "0 255"),
        ([0, 128, 255, 0], {}, [0, 1, 2, 0], "0 128 255"),
        ([0, 85, 255, 0], {}, [0, 1, 2, 0], "0 85 255"),  # as in data that lacks the class 170
        ([-1, 0, 1, np.nan], {}, [NONE, 0, 1, NONE], "0 1"),
        ([0, 1, 2, 255], {"ignore": 0}, [NONE, 0, 1, 2], "1 2 255"),
        ([True, False, False, True], {}, [1, 0, 0, 1], "0 1"),
    ],
)
def test_the_pixels_of_masks(values, keys, labels, classes):
    for shape in [(1, 2, 2), (1, 1, 2, 2), (1, 2, 2, 1)]:
        dataset = read(Segmentation(None, **keys), IMAGES[:1, :, :2, :2], np.reshape(values, shape))
        assert (dataset.test.labels.flatten().tolist(), dataset.classes) == (labels, tuple(classes.split()))


def test_a_segmentations_loss_and_scores_are_those_of_its_labelled_pixels():
    task = Segmentation(CrossEntropy(0.1))
    targets, steps = task.targets(read(task, IMAGES, MASKS).train.labels), torch.randn(3, 24, 4, 6, 8)
    steps[:, :, 3] = -99  # a class that neither occurs nor is predicted
    logits, lengths = steps.mean(0), torch.arange(24) % 3 + 1
    assert task.loss(steps, targets) == pytest.approx(F.cross_entropy(logits, targets, label_smoothing=0.1))
    own = torch.stack([steps[:length, sample].mean(0) for sample, length in enumerate(lengths)])
    assert task.loss(steps, targets, lengths) == pytest.approx(F.cross_entropy(own, targets, label_smoothing=0.1))
    pair = targets[targets >= 0], logits.argmax(1)[targets >= 0]
    expected = {
        "miou": metrics.jaccard_score(*pair, average="macro"),
        "f1": metrics.f1_score(*pair, average="macro"),
        "accuracy": metrics.accuracy_score(*pair),
        "loss": F.cross_entropy(logits, targets).item(),
    }
    assert scored(task, logits, targets) == pytest.approx(expected)


@pytest.mark.parametrize("y", [TAGS, np.where(SEQUENCES > 1.5, np.nan, SEQUENCES > 0)], ids=["samples", "steps"])
def test_the_loss_and_the_scores_of_several_labels(y):
    task, targets = with_targets(Multilabel, BinaryCrossEntropy(), SEQUENCES, y)
    steps, known = torch.randn(5, 24, 3), ~targets.isnan().any(-1)
    held, logits = targets[known], task.read_out(steps)[known]
    expected = {
        "f1": metrics.f1_score(held, logits > 0, average="macro"),
        "micro_f1": metrics.f1_score(held, logits > 0, average="micro"),
        "accuracy": metrics.accuracy_score(held, logits > 0),
        "auc": metrics.roc_auc_score(held, logits),
        "loss": F.binary_cross_entropy(logits.sigmoid(), held).item(),
    }
    assert scored(task, task.read_out(steps), targets) == pytest.approx(expected, rel=1e-5)
    assert task.loss(steps, targets) == pytest.approx(expected["loss"], rel=1e-5)
    assert (set(held.unique().tolist()), task._model.targets.mean) == ({0, 1}, ())


@pytest.mark.parametrize(
    ("x", "shape", "keys", "labels", "outputs"),
    [
        (SEQUENCES, (4, 2), {}, (24, 4, 2), 8),
        (SEQUENCES, (5, 2), {"per_step": False}, (24, 5, 2), 10),
        (SEQUENCES, (5, 4, 2), {}, (5, 24, 4, 2), 8),
        (IMAGES, (4, 2), {}, (24, 4, 2), 8),
        (IMAGES, (6, 8), {}, (24, 1, 6, 8), 1),
        (IMAGES, (12, 16), {}, (24, 1, 12, 16), 1),
        (IMAGES, (6, 8, 3), {}, (24, 3, 6, 8), 3),
        (FRAMES, (6, 8), {}, (24, 1, 6, 8), 1),  # It has as many rows as there are steps.
        (FRAMES, (6, 2, 6, 8), {}, (6, 24, 2, 6, 8), 2),
    ],
)
def test_a_regression_of_any_shape(x, shape, keys, labels, outputs):
    y = 50 + RNG.normal(size=(24, *shape)) * (1 + np.arange(shape[-1]))
    if maps := outputs < 8:
        y[y > 55] = np.nan
    task, targets = with_targets(Regression, SquaredError(), x, y, **keys)
    assert (targets.shape, len(task._model.targets.mean)) == (labels, outputs)
    steps = 50 + torch.randn(*[3] * (labels[0] == 24), *labels)
    held, said = (
        (each.movedim(-3, -1) if maps else each).reshape(-1, outputs) for each in (targets, task.read_out(steps))
    )
    held, said = held[~held.isnan().any(1)], said[~held.isnan().any(1)]
    loss = ((held - said) / held.std(0, correction=0)).square().mean().item()
    expected = {"mse": metrics.mean_squared_error(held, said), "r2": metrics.r2_score(held, said), "loss": loss}
    assert scored(task, task.read_out(steps), targets) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert task.loss(steps, targets) == pytest.approx(loss * held.numel() / targets.numel(), rel=1e-3)


@pytest.mark.parametrize("weights", ["balanced", (1, 5, 0.5)])
def test_the_weights_of_labels_are_pytorchs_pos_weight(weights):
    y = np.where(SEQUENCES > 1.5, np.nan, SEQUENCES > 0.5)
    targets, steps = with_targets(Multilabel, None, SEQUENCES, y)[1], torch.randn(5, 24, 3)
    held, logits = (each[~targets.isnan().any(-1)] for each in (targets, steps))
    numbers = BinaryCrossEntropy(class_weights=weights).weights_for(targets, 3)
    task = with_targets(Multilabel, BinaryCrossEntropy(class_weights=numbers), SEQUENCES, y)[0]
    wanted = (1 - held).sum(0) / held.sum(0) if weights == "balanced" else torch.tensor(weights)
    expected = F.binary_cross_entropy_with_logits(logits, held, pos_weight=wanted).item()
    assert task.loss(steps, targets) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(InputError, match="one for each of 3 labels"):
        BinaryCrossEntropy(class_weights=(1, 2)).weights_for(targets, 3)


@pytest.mark.parametrize(
    ("kind", "shape", "names", "each_step"),
    [
        (Regression, (5, 2), 0, True),
        (Regression, (5, 2), 2, True),
        (Regression, (5, 2), 10, False),
        (Regression, (5,), 5, False),
        (Multilabel, (5,), 0, False),
        (Multilabel, (5,), 1, True),
    ],
)
def test_names_tell_what_a_y_as_long_as_its_sequences_is(kind, shape, names, each_step):
    y = RNG.integers(2, size=(24, *shape)).astype(float)
    dataset = read(kind(None, None), SEQUENCES, y, classes=[f"n{index}" for index in range(names)] or None)
    assert (dataset.train.each_step, "read as a target for each step" in dataset.note) == (each_step, each_step)


@pytest.mark.parametrize("task", [Segmentation(None), Regression(None, None)], ids=["mask", "image"])
def test_a_map_moves_with_its_image(task):
    images = IMAGES % 3 + 1
    dataset = read(task, images, images[:, 0])
    batches = Batches(dataset.train, dataset.preprocess, batch_size=24, device="cpu")
    ((x, y),) = batches.train(0, 0, Augment(crop_padding=2, flip=True))
    pixels = ((x * dataset.preprocess.std[0] + dataset.preprocess.mean[0]) * 255).round()
    shades = y.nan_to_num() if y.is_floating_point() else (y[:, None] + 1).clamp_min(0)
    assert torch.equal(pixels, shades.float())
    assert (pixels == 0).any()


@pytest.mark.parametrize(
    ("shape", "key"), [((6, 8), "randaugment"), ((12, 16), "crop_padding"), ((4, 2), "flip"), ((4, 2), "crop_padding")]
)
def test_what_would_move_an_image_alone_is_refused(shape, key):
    dataset = read(Regression(None, None), IMAGES, RNG.normal(size=(24, *shape)))
    with pytest.raises(InputError, match="away from its target"):
        Augment(**{key: 1}).check(dataset.train, dataset.preprocess)


@pytest.mark.parametrize(
    ("task", "x", "y", "named"),
    [
        (Classification(None), IMAGES, MASKS, "segmentation"),
        (Classification(None), IMAGES, TAGS, "multilabel"),
        (Classification(None), SEQUENCES, SEQUENCES > 0, "multilabel"),
        (PerStep(None), IMAGES, MASKS, "segmentation"),
        (Multilabel(None, None), IMAGES, np.arange(24) % 3, "classification"),
        (Multilabel(None, None), IMAGES, ["cat", "dog"] * 12, "classification"),
        (Multilabel(None, None), IMAGES, MASKS > 0, "segmentation"),
        (Multilabel(None, None), IMAGES, SEQUENCES[:, 0], "regression"),
        (Segmentation(None), IMAGES, IMAGES / 255, "regression"),
        (Segmentation(None), IMAGES, TAGS, "multilabel"),
        (Segmentation(None), IMAGES, np.arange(24) % 3, "classification"),
    ],
)
def test_the_targets_of_another_task_name_it(task, x, y, named):
    with pytest.raises(InputError, match=f"task={named}"):
        read(task, x, y)


def test_a_regression_on_labels_says_so():
    notes = [read(Regression(None, None), IMAGES, y).note for y in (MASKS, TAGS, IMAGES[:, 0])]
    assert [("segmentation" in note, "multilabel" in note) for note in notes] == [(1, 0), (0, 1), (0, 0)]


@pytest.mark.parametrize("masks", [False, True])
def test_a_drawn_test_split_has_every_label_of_sorted_samples(masks):
    classes = np.arange(24) // 8
    y = (MASKS > 3) * (classes[:, None, None] + 1) if masks else np.c_[np.eye(3)[classes], np.ones(24)]
    data = snn.data.from_arrays(IMAGES, y, test_fraction=0.25)
    assert np.bincount(classes[data.test.origin.places]).tolist() == [2, 2, 2]


def test_a_dataset_of_pictures_has_its_masks_resized_and_may_not_move_them():
    pairs = [(Image.fromarray(x[0]), Image.fromarray(y)) for x, y in zip(IMAGES, MASKS, strict=True)]
    larger = snn.data.from_samples(pairs, pairs, image_size=(12, 16))
    np.testing.assert_array_equal(larger.test.y, MASKS.repeat(2, 1).repeat(2, 2))
    pairs[0][1].save("mask.png")
    files = [(pairs[0][0], "mask.png"), (pairs[0][0], Path("mask.png"))]
    np.testing.assert_array_equal(snn.data.from_samples(files, files).test.y, MASKS[[0, 0]])
    tagged = [(x, y) for (x, _), y in zip(pairs, TAGS, strict=True)]
    np.testing.assert_array_equal(Multilabel(None, None).read(snn.data.from_samples(tagged, tagged)).test.labels, TAGS)

    class Turned(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            angle = 180 * int(torch.randint(2, ()))
            return tuple(picture.rotate(angle) for picture in pairs[index])

    with pytest.raises(InputError, match="another mask each time"):
        read_from(".", lambda root: Turned())


def test_distillation_compares_each_label_and_each_pixel():
    steps, taught = torch.randn(2, 3, 4, 5, 6), torch.randn(3, 4, 5, 6)
    found = distillation_loss(*map(Segmentation(None).distilled, (steps, taught)), temperature=1)
    expected = F.kl_div(steps.mean(0).log_softmax(1), taught.softmax(1), reduction="none").sum(1).mean()
    assert found == pytest.approx(expected)
    steps, taught, coin = steps[..., 0, 0], taught[..., 0, 0], torch.distributions.Bernoulli
    found = distillation_loss(*map(Multilabel(None, None).distilled, (steps, taught)), temperature=1, per_step=True)
    expected = torch.distributions.kl_divergence(coin(logits=taught.expand_as(steps)), coin(logits=steps))
    assert found == pytest.approx(expected.mean())


def command(*options, **arrays):
    np.savez("data.npz", **arrays)
    main(["train", "data=arrays", "data.root=data.npz", "run_dir=run", *options])
    return snn.load("run"), json.loads(Path("run/results.json").read_text())


def quick(*options, x, y):
    options = (*(f"{key}={value}" for key, value in QUICK.items() if key != "timesteps" or x.ndim == 4), *options)
    return command("model.width=0.125", *options, x_train=x[:16], y_train=y[:16], x_test=x[16:], y_test=y[16:])


def test_masks_from_a_file_to_scores_and_pictures(refusal):
    model, results = quick("task=segmentation", "model.depth=1", "data.flip=true", x=IMAGES, y=MASKS)
    masks = np.array([0, 3, 7])[model(model.preprocess(torch.from_numpy(IMAGES[16:]))).argmax(1)]
    known = MASKS[16:] != 255
    assert results["test_miou"] == pytest.approx(
        metrics.jaccard_score(MASKS[16:][known], masks[known], average="macro")
    )
    main(["eval", "run", "--json", "scores.json"])
    assert json.loads(Path("scores.json").read_text())["test_miou"] == results["test_miou"]
    np.save("x.npy", IMAGES[16:18])
    Image.fromarray(IMAGES[16, 0]).resize((16, 12)).save("photo.png")
    main(["predict", "run", "x.npy", "photo.png"])
    np.testing.assert_array_equal([Image.open(f"run/predictions/x-{row}.png") for row in (0, 1)], masks[:2])
    assert Image.open("run/predictions/photo.png").size == (16, 12)
    assert "an input of this command" in refusal(main, ["predict", "run", "photo.png", "--output", ".", "--force"])
    np.savez("other.npz", x=IMAGES, y=MASKS[:, ::2])
    assert "the model gives [6, 8]" in refusal(main, ["eval", "run", "data.root=other.npz"])


def test_an_image_of_another_size_is_predicted_as_numbers_and_as_a_picture():
    y = IMAGES[:, 0].repeat(2, 1).repeat(2, 2)
    model, results = quick("task=regression", "model.depth=1", x=IMAGES, y=y)
    predicted = model(model.preprocess(torch.from_numpy(IMAGES[16:])))[:, 0].detach().numpy()
    assert results["test_mse"] == pytest.approx(np.square(predicted - y[16:]).mean())
    np.save("x.npy", IMAGES[16])
    main(["predict", "run", "x.npy", "--output", "out"])
    np.testing.assert_allclose(np.load("out/x.npy")[0], predicted[0], rtol=1e-5)
    np.testing.assert_allclose(Image.open("out/x.png"), predicted[0].clip(0, 255), atol=1.5)


def test_several_labels_from_a_tables_columns():
    rows = [f"{row},{x[0]:.3f},{int(a)},{int(b)}" for row, (a, b, _) in enumerate(TAGS) for x in SEQUENCES[row]]
    Path("table.csv").write_text("\n".join(["id,x,wet,hot", *rows]))
    table = "data=csv data.root=table.csv data.sequence=id data.target=[wet,hot] task=multilabel"
    table += " loss.class_weights=balanced"
    main(["train", *table.split(), "model.width=0.1", "trainer.epochs=1", "backend=reference", "run_dir=run"])
    main(["predict", "run", "table.csv", "--json", "out.json"])
    model, first = snn.load("run"), json.loads(Path("out.json").read_text())[0]
    wet, hot = model(model.preprocess(torch.tensor(SEQUENCES[0, :, None, :1].round(3))))[0].sigmoid().tolist()
    assert first["probabilities"] == pytest.approx({"wet": wet, "hot": hot}, abs=1e-3)
    assert set(first["labels"]) == {name for name, value in (("wet", wet), ("hot", hot)) if value > 0.5}


def test_a_users_model_gives_the_targets_shape_or_is_refused():
    def fit(task, x, y, *layers, **keys):
        config = QUICK | {"task": task, "backend": "auto", "timesteps": 2 if x.ndim == 4 else 5} | keys
        return snn.fit(config, model=snn.OverTime(*layers), data=(torch.as_tensor(x), torch.as_tensor(y)))

    run = fit("segmentation", IMAGES, MASKS, nn.Conv2d(1, 3, 1))
    assert snn.load(run.folder)(torch.zeros(2, 1, 6, 8)).shape == (2, 3, 6, 8)
    y, rows = SEQUENCES[:, :4, :2], {"data.layout": "NTF"}
    run = fit("regression", SEQUENCES, y, nn.Linear(3, 8), nn.Unflatten(1, (4, 2)), **rows)
    snn.save(run.model, "again.pt")
    assert snn.load("again.pt").targets == run.model.targets
    with pytest.raises(InputError, match=r"map of \[2, 4\].*\[T, B, 4, 2\]"):
        fit("regression", SEQUENCES, y, nn.Linear(3, 8), nn.Unflatten(1, (2, 4)), **rows)
    with pytest.raises(InputError, match="Give model=unet"):
        fit("segmentation", IMAGES, MASKS, nn.Flatten(), nn.Linear(48, 3))
    with pytest.raises(InputError, match="give task=segmentation"):
        fit("classification", IMAGES, np.arange(24) % 3, nn.Conv2d(1, 3, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "metric", "least"),
    [
        ("multilabel", "task=multilabel model.width=0.25", "f1", 0.5),  # Saying yes to all gives 0.32.
        ("segmentation", "task=segmentation", "miou", 0.3),  # The background alone gives 0.05.
        ("image", "task=regression", "r2", 0.8),  # The noisy input itself gives 0.7.
        ("horizons", "task=regression data.layout=NTF", "r2", 0.3),
    ],
)
def test_it_learns_from_garments_and_is_reported_exported_and_distilled(kind, options, metric, least):
    arrays = garments.arrays(kind, snn.data.DATASETS["fashion_sample"](Path()), tested=200)
    model, results = command(*options.split(), "trainer.epochs=4", "precision=fp32", **arrays)
    assert results[f"test_{metric}"] > least
    main(["report", "run"])
    assert f"test_{metric}_mean" in Path("run/report.csv").read_text()
    snn.export("run", "model.pt2")
    x = model.preprocess(torch.from_numpy(arrays["x_test"][:4]))
    x = x.transpose(0, 1) if model.sequence else x
    model.use_reference()
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), model(x))
    student = "data=arrays data.root=data.npz teacher=run run_dir=student trainer.epochs=1 data.train_limit=64"
    main(["train", *student.split(), *options.split()])
    assert snn.load("student").targets.task == model.targets.task
