"""Labels are random here, so a held-out score above chance can only come from samples that were learnt from."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from scipy.stats import binom
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import snn
from snn.cli import main
from snn.errors import InputError
from snn.runs.checkpoint import read_checkpoint

MEMORISE = {"model": "mlp", "model.hidden": [256], "neuron": "relu", "norm": "none", "optimizer": "adamw"}
MEMORISE |= {"optimizer.lr": 0.02, "trainer.epochs": 6, "data.batch_size": 16, "precision": "fp32", "device": "cpu"}
SEED = 20


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("snn.train.loop.snapshot", lambda *_: ({}, {}))


def noise(count):
    """The last ``count`` of one list, so that a longer one begins with new samples and moves all the others."""
    rng = np.random.default_rng(SEED)
    return rng.normal(size=(300, 64))[-count:], rng.integers(2, size=300)[-count:]


def arrays(x, y, root):
    np.savez(f"{root}.npz", x=x, y=y)
    return {"data": "arrays", "data.root": f"{root}.npz"}


def table(x, y, root):
    rows = [
        ",".join(map(str, [number, label, *sample])) for number, (sample, label) in enumerate(zip(x, y, strict=True))
    ]
    Path(f"{root}.csv").write_text("\n".join([",".join(["s", "y", *(f"x{n}" for n in range(64))]), *rows]))
    return {"data": "csv", "data.root": f"{root}.csv", "data.sequence": "s", "data.target": "y"}


def series(x, y, root):
    keys = table(x, y, root) | {"data.sequence": None, "data.time": "s"}
    return keys | {"task": "per_step", "timesteps": 2}


def files(x, y, root, suffix):
    for number, (sample, label) in enumerate(zip(x, y, strict=True)):
        Path(root, str(label)).mkdir(parents=True, exist_ok=True)
        yield sample, Path(root, str(label), f"{number:03}{suffix}")


def images(x, y, root):
    for sample, path in files(x, y, root, ".png"):
        Image.fromarray((128 + 30 * sample).astype(np.uint8).reshape(8, 8)).save(path)
    return {"data": "folder", "data.root": root}


def sounds(x, y, root):
    for sample, path in files(x, y, root, ".wav"):
        soundfile.write(path, 0.2 * np.fft.irfft(np.exp(sample).repeat(4), 400), 16000, "FLOAT")
    return {"data": "audio", "data.root": root, "data.hop_ms": 25, "data.mels": 60}


def events(x, y, root):
    """Its test split is the user's word, and in the longer list it has samples of the shorter one's training split."""
    for split, rows in (("Train", slice(-40)), ("Test", slice(-40, None))):
        for sample, path in files(x[rows], y[rows], f"{root}/{split}", ".bin"):
            path.write_bytes(b"".join(bytes([n % 8, n // 8, 0, 0, n]) for n in np.flatnonzero(sample > 0)))
    return {
        "data": "nmnist",
        "data.root": root,
        "timesteps": 1,
        "data.crop_padding": 0,
        "optimizer.lr": 0.01,
        "trainer.epochs": 12,
    }


def loaders(x, y, root):
    whole = TensorDataset(torch.tensor(x).float(), torch.tensor(y))
    parts = range(len(x) - 40), range(len(x) - 40, len(x))
    return {"data": tuple(DataLoader(whole, sampler=SubsetRandomSampler(part)) for part in parts)}


def copies(x, y, root):
    return {"data": TensorDataset(torch.tensor(x).float().repeat(2, 1), torch.tensor(y).repeat(2))}


def at_chance(accuracy, samples):
    return samples >= 10 and accuracy * samples <= binom.ppf(0.999, samples, 0.5) + 1e-6


def check(run, scale=1):
    """``scale`` is the number of independent labels in a sample."""
    roles = read_checkpoint(run.folder).spec.learnt.roles
    assert at_chance(run.results["test_accuracy"], round(scale * run.results["test_samples"]))
    assert all(at_chance(row["val_accuracy"], round(scale * int((roles == 2).sum()))) for row in run.history)


SOURCES = (arrays, table, series, images, sounds, events, loaders, copies)
WAYS = ("finetune", "init_from", "teacher", "model")


@pytest.mark.parametrize("every_way", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("source", SOURCES)
def test_with_random_labels_no_held_out_score_is_above_chance(source, every_way):
    scale = {series: 2, copies: 0.5}.get(source, 1)
    x, y = noise(161)
    first = snn.fit(MEMORISE | source(x[1:], y[1:], "old") | {"run_dir": "first"})
    assert first.history[-1]["train_accuracy"] > 0.85  # So a leak would show.
    check(first, scale)
    # It gains a sample, and the others move: half of the test split is now from the old training split.
    order = np.roll(np.arange(161), 20)
    new = source(x[order], y[order], "new")
    if "data.root" in new:
        main(["eval", "first/last.pt", f"data.root={new['data.root']}", "--json", "scores.json"])
        scores = json.loads(Path("scores.json").read_text())
        assert at_chance(scores["test_accuracy"], round(scale * scores["test_samples"]))
    for way in WAYS if every_way else [WAYS[SOURCES.index(source) % len(WAYS)]]:
        keys = MEMORISE | new | {"run_dir": way, "data.split_seed": 1, way: "first/last.pt"}
        if way == "model":
            keys = {key: value for key, value in keys.items() if not key.startswith(("model", "neuron", "norm"))}
            keys["model"] = snn.load("first/last.pt")
        check(snn.fit(keys | ({} if way == "teacher" else {"trainer.epochs": 1, "optimizer.lr": 1e-5})), scale)


def roles(folder):
    return read_checkpoint(folder).spec.learnt.roles.tolist()


def test_on_the_same_data_a_run_takes_the_splits_of_its_source_and_hands_them_on(capsys):
    keys = MEMORISE | arrays(*noise(100), "a") | {"trainer.epochs": 1}
    snn.fit(keys | {"run_dir": "first"})
    other = {"data.split_seed": 1, "data.val_fraction": 0.4}
    snn.fit(keys | other | {"run_dir": "alone"})
    second = snn.fit(keys | other | {"teacher": "first", "run_dir": "second"})
    snn.fit(keys | other | {"init_from": "second", "run_dir": "third"})
    assert roles("first") == roles("second") == roles("third") != roles("alone")
    shutil.rmtree("first")
    Path("a.npz").touch()
    assert snn.fit(keys | other | {"teacher": "first", "run_dir": "second"}).results == second.results
    main(["eval", "second", "data.test_fraction=0.5"])
    text = capsys.readouterr()
    assert "on 20 samples" in text.out
    assert "has seen 80 of these 100 samples" in text.out


def test_where_no_unseen_sample_is_left_the_run_is_refused():
    keys = MEMORISE | arrays(*noise(60), "a") | {"trainer.epochs": 1, "data.folds": 3, "data.fold": 0}
    snn.fit(keys | {"run_dir": "first", "data.val_fraction": 0})
    with pytest.raises(InputError, match=r"init_from=first has learnt .* validation split.*data\.val_fraction=0"):
        snn.fit(keys | {"init_from": "first"})
    with pytest.raises(InputError, match=r"finetune=first has learnt .* test split"):
        snn.fit({"finetune": "first", "data.fold": 1})


def test_a_saved_model_keeps_the_record_and_an_export_has_none():
    model = snn.fit(MEMORISE | arrays(*noise(60), "a") | {"trainer.epochs": 1, "run_dir": "run"}).model
    snn.save(model, "saved.pt")
    assert roles("saved.pt") == roles("run")
    snn.export(model, "model.onnx")
    marks = [mark for mark in model.spec.learnt.trained.numpy() if mark]
    assert len(marks) == 38
    assert not any(form in Path("model.onnx").read_bytes() for m in marks for form in (m.tobytes(), str(m).encode()))


def as_format_1(folder, path, **config):
    contents = torch.load(f"{folder}/best.pt", weights_only=True)
    del contents["learnt"], contents["config"]["data"]["split_at_random"]
    torch.save(contents | {"format": 1, "config": contents["config"] | config}, path)


def test_the_record_of_a_format_1_run_is_rebuilt_from_its_config(refusal):
    x, y = noise(101)
    old = MEMORISE | table(x[1:], y[1:], "old") | {"trainer.epochs": 1, "data.split_at_random": True}
    snn.fit(old | {"run_dir": "run"})
    as_format_1("run", "old.pt")
    tuned = snn.fit({"finetune": "old.pt", "data.root": table(x, y, "new")["data.root"], "trainer.epochs": 1})
    assert tuned.model.spec.config["data"]["split_at_random"] is False
    assert not [pair for pair in zip(roles("run"), roles(tuned.folder)[1:], strict=True) if pair[0] == 1 < pair[1]]
    table(x, y, "old")
    assert "could be on samples that it learnt from" in refusal(main, ["eval", "old.pt"])


def test_a_format_1_run_hands_on_what_its_source_learnt():
    old = MEMORISE | arrays(*noise(200), "a") | {"trainer.epochs": 1, "data.split_at_random": True}
    for seed, name in enumerate(("first", "second")):
        snn.fit(old | {"run_dir": name, "data.split_seed": seed, "data.val_fraction": 0.4})
        as_format_1(name, f"{name}.pt", init_from="first.pt")  # The first names itself, as a renamed run may.
    tuned = roles(snn.fit({"finetune": "second.pt", "trainer.epochs": 1}).folder)
    before = zip(roles("first"), roles("second"), strict=True)
    assert [role == 2 for role in tuned] == [pair == (2, 2) for pair in before]


def test_copies_that_a_source_has_parted_at_random_are_not_held_out_again():
    x, y = noise(150)
    twice = np.arange(200) % 150
    old = MEMORISE | arrays(x[twice], y[twice], "a") | {"trainer.epochs": 1, "data.split_at_random": True}
    snn.fit(old | {"run_dir": "first"})
    as_format_1("first", "first.pt")
    tuned = np.array(roles(snn.fit({"finetune": "first.pt", "trainer.epochs": 1}).folder))
    first = np.array(roles("first"))
    assert np.isin(twice[first > 1], twice[first == 1]).any()
    assert not np.isin(twice[tuned > 1], twice[first == 1]).any()


@pytest.mark.parametrize(("source", "size"), [(arrays, 1), (table, 1), (series, 4)])
def test_eval_says_which_part_of_new_data_it_scores_and_can_score_all(capsys, refusal, source, size):
    (x, y), steps = noise(200), {"timesteps": size}
    snn.fit(MEMORISE | source(x[:100], y[:100], "old") | {"trainer.epochs": 1, "run_dir": "run"} | steps)
    assert "nothing to train on" in refusal(main, ["train", "finetune=run", "data.test_fraction=1"])
    one = f"data.root={source(x[-size:], y[-size:], 'one')['data.root']}"
    new = f"data.root={source(x[100:], y[100:], 'new')['data.root']}"
    for keys, texts in (
        ([new], [f"{20 // size} of its {100 // size}", "data.test_fraction=1"]),
        ([new, "data.test_fraction=1"], [f"on {100 // size} samples"]),
        ([one, "data.test_fraction=1"], ["on 1 sample"]),
        (["data.test_fraction=1"], [f"on {20 // size} samples"]),
        (["data.test_fraction=0.8"], [f"on {20 // size} samples"]),
    ):
        capsys.readouterr()
        main(["eval", "run", *keys])
        out = capsys.readouterr().out
        assert all(text in out for text in texts), out


def reader(root, fold: int = 2):
    x, y = noise(40)
    return (x[10:], y[10:]), (x[:fold], y[:fold])


@pytest.mark.parametrize(("keys", "tested"), [((), 2), (("data.fold=5",), 5)])
def test_a_reader_with_folds_of_its_own_keeps_that_key(train, keys, tested):
    assert train(f"+data._target_={__name__}.reader", "trainer.epochs=1", *keys)["test_samples"] == tested
    assert snn.load("run", trust=True).spec.config["data"]["fold"] == tested
