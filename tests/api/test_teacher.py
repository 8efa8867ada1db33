"""``teacher=RUN``, from the config to the student's weights."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn
from snn.cli import main
from snn.errors import InputError
from snn.train.teacher import Teacher
from tests.tasks import signals

# One update, on all samples.
WHOLE = {"data__val_fraction": 0, "data__batch_size": 128, "trainer__epochs": 1}
SEQUENCES = {"norm": "bn", "timesteps": 9}


def descent(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def one_update(fit, model, run_dir, **keys):
    """The logged loss, and the gradient that the update followed."""
    trained = copy.deepcopy(model)
    run = fit(run_dir, model=trained, optimizer=descent, scheduler="constant", **WHOLE, **keys)
    return run, [old - new for old, new in zip(model.parameters(), trained.parameters(), strict=True)]


def assert_follows(run, gradients, model, loss):
    assert run.history[0]["train_loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(loss, model.parameters())), atol=1e-5, rtol=1e-4)


def student(features, outputs):
    return nn.Sequential(nn.Linear(features, 8), snn.LIF(threshold=0.3), nn.Linear(8, outputs))


def divergence(logits, taught, temperature):
    softened = (logits / temperature).log_softmax(-1), (taught / temperature).softmax(-1)
    return temperature**2 * F.kl_div(*softened, reduction="none").sum(-1)


@pytest.mark.parametrize(("per_step", "kind"), [(False, {"neuron": "relu"}), (True, {"timesteps": 3})])
def test_an_update_is_that_of_plain_pytorch(fit, arrays, per_step, kind):
    (x, y), (x_test, y_test) = arrays
    # The teacher has another normalisation, number of steps, and order of the classes.
    theirs = snn.data.from_arrays(2 * x + 1, (y + 1) % 3, x_test, (y_test + 1) % 3, classes=["c", "a", "b"])
    teacher, model = fit("teacher", data=theirs, **kind).model, student(6, 3)
    ours = snn.data.from_arrays(x, y, x_test, y_test, classes=["a", "b", "c"])
    distill = {"weight": 0.7, "temperature": 2.0, "per_step": per_step}
    run, gradients = one_update(
        fit, model, "run", data=ours, teacher=Path("teacher"), distill=distill, loss__label_smoothing=0
    )
    steps, taught = model(run.model.preprocess(x.clone()).expand(4, -1, -1)), teacher(teacher.preprocess(x.clone()))
    soft = divergence(steps if per_step else steps.mean(0), taught.detach()[:, [1, 2, 0]], 2).mean()
    assert soft > 0.01
    assert_follows(run, gradients, model, F.cross_entropy(steps.mean(0), y) + 0.7 * soft)


@pytest.mark.parametrize("kind", ["class", "classes", "number", "numbers"])
def test_each_task_on_padded_sequences_with_each_run_alone(fit, kind):
    task = {"class": "classification", "classes": "per_step"}.get(kind, "regression")
    other = snn.data.from_arrays(*signals.split(kind, 30), *signals.split(kind, 21))
    teacher = fit("teacher", data=other, task=task, model__hidden=[8], **WHOLE, **SEQUENCES).model
    x, y = signals.split(kind, 24)
    keys = {"data": snn.data.from_arrays(x, y, *signals.split(kind, 21)), "task": task, "timesteps": 9}
    model = student(3, 2)
    (alone, plain), (run, gradients) = (
        one_update(fit, model, name, **keys, teacher=source) for name, source in (("alone", None), ("run", "teacher"))
    )
    terms, targets = [], run.model.targets
    for sequence, labels in zip(map(torch.from_numpy, x), y, strict=True):
        steps = model(run.model.preprocess(sequence.clone())[:, None])[:, 0]
        taught = teacher(teacher.preprocess(sequence.clone())[:, None], per_step=True)[:, 0].detach()
        if task == "regression":
            taught = (taught - torch.tensor(targets.mean)) / torch.tensor(targets.std)
        if targets.each_step:
            known = torch.from_numpy(labels >= 0 if kind == "classes" else ~np.isnan(labels[:, 0]))
            steps, taught = steps[known], taught[known]
        else:
            steps, taught = steps.mean(0, keepdim=True), taught.mean(0, keepdim=True)
        terms.append((steps - taught).square().mean(1) if task == "regression" else divergence(steps, taught, 3))
    soft = torch.cat(terms).mean()
    assert run.history[0]["train_loss"] - alone.history[0]["train_loss"] == pytest.approx(soft.item(), rel=1e-3)
    added = [both - one for both, one in zip(gradients, plain, strict=True)]
    torch.testing.assert_close(added, list(torch.autograd.grad(soft, model.parameters())), atol=2e-5, rtol=1e-3)


class StepByStep:
    def __call__(self, learner, inputs, targets):
        state, pieces = None, []
        for start in range(len(inputs)):
            steps, state = learner.scan(inputs[start : start + 1], state)
            pieces.append(learner.loss(steps, targets[start : start + 1], start))
        learner.backward(sum(pieces) / len(pieces))
        return learner.forward(inputs)


def test_a_rule_that_takes_windows_gets_the_teachers_steps_of_each(fit):
    x = torch.randn(30, 4, 3)
    keys = {"data": snn.data.from_arrays(x, x[..., 0] > 0, x, x[..., 0] > 0, layout="NTF"), "task": "per_step"}
    fit("teacher", **keys)
    model = snn.Sequential(snn.OverTime(nn.Linear(3, 8)), snn.LIF(threshold=0.3), snn.OverTime(nn.Linear(8, 2)))
    (whole, expected), (pieces, found) = (
        one_update(fit, model, name, teacher="teacher", rule=rule, **keys)
        for name, rule in (("whole", "bptt"), ("pieces", StepByStep))
    )
    assert pieces.history[0]["train_loss"] == pytest.approx(whole.history[0]["train_loss"], rel=1e-5)
    torch.testing.assert_close(found, expected)


def test_the_teacher_sees_the_augmented_batch_under_its_own_preprocessing(fit, monkeypatch):
    images, y = torch.randint(256, (40, 3, 8, 8), dtype=torch.uint8), torch.arange(40) % 2
    theirs = snn.data.from_arrays(images[:, :1] // 2, y, images[:, :1], y)
    teacher, seen, shown = fit("teacher", data=theirs, image_shape=[1, 4, 4], trainer__epochs=1).model, [], []

    def loss(steps, labels, inputs):
        seen.append(inputs)
        return F.cross_entropy(steps.mean(0), labels)

    def try_out(self, *_):
        self._model.register_forward_pre_hook(lambda model, args: shown.append((args[0], model.training)))

    monkeypatch.setattr(Teacher, "_try_out", try_out)
    augment = {"data__mixup": 1.0, "data__crop_padding": 2, "data__flip": True, "data__cutout": 2}
    own = fit(data=((images, y), (images, y)), teacher="teacher", loss=loss, **augment).model.preprocess
    assert len(seen) == 4
    for inputs, (found, training) in zip(seen, shown, strict=True):
        red, green, blue = (inputs[:, c : c + 1] * own.std[c] + own.mean[c] for c in range(3))
        grey = F.interpolate(0.299 * red + 0.587 * green + 0.114 * blue, 4, mode="bilinear", antialias=True)
        torch.testing.assert_close(found, (grey - teacher.preprocess.mean[0]) / teacher.preprocess.std[0])
        assert not training


NOISY = {"encoder": "poisson", "model__dropout": 0.3}


def test_a_poisson_teacher_leaves_the_students_draws_alone(fit, folder):
    fit("teacher", **NOISY)
    fit("alone", **NOISY)
    # The second weight is 0 in float32, but has the teacher run.
    for name, weight in (("zero", 0), ("tiny", 1e-60)):
        fit(name, **NOISY, teacher="teacher", distill__weight=weight)
        folder(name).assert_same_as("alone")


class InterruptionError(Exception):
    pass


def interrupt(_):
    raise InterruptionError


def test_resuming_is_exact_and_needs_the_same_teacher(fit, folder):
    keys = NOISY | {"teacher": "teacher", "trainer__accumulate": 2}
    fit("teacher", **NOISY)
    fit("other", **NOISY, seed=1)
    fit("whole", **keys)
    with pytest.raises(InterruptionError):
        fit(**keys, on_epoch=interrupt)
    shutil.move("teacher", "kept")
    with pytest.raises(InputError, match="teacher=teacher is gone, and run_dir=run needs it"):
        fit(**keys)
    fit("whole", **keys)  # A finished run needs none.
    shutil.move("other", "teacher")
    with pytest.raises(InputError, match="run_dir=run began with another version of teacher=teacher"):
        fit(**keys)
    with pytest.raises(InputError, match="whole was made from another version of teacher=teacher"):
        fit("whole", **keys)
    shutil.copy("kept/best.pt", "teacher/best.pt")
    with pytest.raises(InputError, match=r"differs in distill.weight \(1.0 there, 2.0 here\)"):
        fit(**keys, distill__weight=2)
    fit(**keys)
    folder("run").assert_same_as("whole")


def test_the_student_stands_alone(fit, folder):
    fit("teacher", model__hidden=[32])
    alone, run = fit("alone"), fit(teacher="teacher/best.pt", distill__per_step=True)
    assert run.history[0]["train_loss"] > alone.history[0]["train_loss"]
    assert Path("run/last.pt").stat().st_size < Path("alone/last.pt").stat().st_size + 500
    shutil.rmtree("teacher")
    assert snn.load("run").state_dict().keys() == alone.model.state_dict().keys()
    fit("tuned", finetune="run")
    config = folder("tuned").checkpoint()["config"]
    assert (config["teacher"], config["distill"]["per_step"]) == (None, False)


def test_a_teacher_that_does_not_fit_is_refused(fit, arrays):
    (x, y), _ = arrays
    fit("teacher")
    steps = x[:, None].expand(-1, 4, -1)
    cases = {
        "does not know the data's classes 3": {"data": ((x + 1, y + 1), (x + 2, y + 1))},
        "trained for task=classification, but this run has task=regression": {"task": "regression"},
        r"shape \[6\], but the data has static numbers of the shape \[5\]": {"data": ((x[:, :5], y), (x[:, :5], y))},
        "but the data has sequences": {"data": snn.data.from_arrays(steps, y, steps, y, layout="NTF")},
        "distill.temperature softens logits": {"task": "regression", "distill__temperature": 2},
        "distill.temperature=0.0 is out of range": {"distill__temperature": 0},
        "distill.weight=-1.0 is out of range": {"distill__weight": -1},
        "Did you mean distill.weight": {"distill__wieght": 1},
        "teacher=nowhere does not exist": {"teacher": "nowhere"},
    }
    for message, keys in cases.items():
        with pytest.raises(InputError, match=message):
            fit(**{"teacher": "teacher"} | keys)
    fit("short", data=snn.data.from_arrays(steps[:, :2], y, steps[:, :2], y, layout="NTF"), timesteps=2, norm="bntt")
    with pytest.raises(InputError, match=r"teacher=short cannot run on the student's batches.* values for 2 steps"):
        fit(data=snn.data.from_arrays(steps, y, steps, y, layout="NTF"), teacher="short")
    fit("built", model=type("Own", (nn.Sequential,), {})(student(6, 3)))
    with pytest.raises(InputError, match="teacher=built was trained as a module with code of its own"):
        fit(model=student(6, 3), teacher="built")


def frames(timesteps, bin_by: str = "time"):
    x, y = torch.rand(20, timesteps, 3, generator=torch.Generator().manual_seed(0)), torch.arange(20) % 2
    return snn.data.from_arrays(x, y, x, y, layout="NTF")


def test_sequences_that_were_read_otherwise(fit):
    keys = {"data": None, "data._target_": f"{__name__}.frames", "norm": "bn", "trainer__epochs": 1}
    fit("teacher", **keys)
    with pytest.raises(InputError, match="events in 4 frames, and would get this run's 2"):
        fit(**keys, teacher="teacher", timesteps=2)
    with pytest.raises(InputError, match=r"another data\.bin_by \(time there, count here\)"):
        fit(**keys, teacher="teacher", data__bin_by="count")


def test_a_teacher_of_unknown_inputs_serves_only_a_run_of_the_release(fit):
    snn.save(snn.models.mlp(6, (), num_classes=3, timesteps=2, hidden=[8]), "teacher.pt", preprocess=(0, 1))
    torch.save(torch.load("teacher.pt") | {"unknown": ["classes", "preprocess"]}, "teacher.pt")  # as 0.2.0 could
    with pytest.raises(InputError, match=r"does not say how its inputs were normalised\. To say it"):
        fit("new", teacher="teacher.pt", trainer__epochs=1)
    snn.save(snn.load("teacher.pt"), "told.pt", preprocess=(0, 1))
    fit("new", teacher="told.pt", trainer__epochs=1)
    fit(teacher="teacher.pt", trainer__epochs=1, data__split_at_random=True)  # as the release's runs have it
    assert "does not say how its inputs were normalised" in Path("run/train.log").read_text()


class Imported(snn.LIF):
    pass


def test_a_teacher_with_a_users_code_needs_trust_unless_the_student_names_it_too(fit):
    class Local(snn.LIF):
        pass

    fit("imported", neuron=Imported)
    with pytest.raises(InputError, match=r"Imported would import and run code.*trust=True"):
        fit(teacher="imported")
    fit(teacher="imported", trust=True)
    fit("same", teacher="imported", neuron=Imported)
    fit("local", neuron=Local)
    with pytest.raises(InputError, match=r"its neuron, <object>\.Local, was an object"):
        fit("absent", teacher="local", trust=True)
    fit("given", teacher="local", neuron=Local)


def test_a_sweep_over_teachers_and_none(train, tiny):
    options = ("trainer.epochs=1", "data.train_limit=20")
    train(*options, "neuron=relu", run_dir="my teacher")
    main(["train", "-m", *tiny(*options), "teacher=null,my teacher,my teacher/last.pt", "sweep_dir=sweep"])
    cells = [json.loads(path.read_text())["provenance"]["code"] for path in Path("sweep").glob("*/results.json")]
    assert sorted(map(list, cells)) == [[], ["teacher=my teacher"], ["teacher=my teacher/last.pt"]]
