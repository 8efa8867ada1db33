import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import snn
from snn.cli import main
from snn.cli.predict import _channels_first
from snn.data.sources.audio import load_audio
from tests.data.sources import test_csv

QUICK = ("backend=reference", "trainer.epochs=1", "norm=bn", "data.batch_size=4", "optimizer=adamw")


@pytest.fixture
def predict(capsys):
    def answers(*arguments, run="run"):
        capsys.readouterr()
        main(["predict", run, *arguments, "--json", "out.json"])
        return json.loads(Path("out.json").read_text()), capsys.readouterr().out.splitlines()

    return answers


def outputs(sequence):
    model = snn.load("run")
    return model(model.preprocess(torch.as_tensor(sequence).float())[:, None]).squeeze(-2).detach()


def test_sound_files_are_heard_as_in_training(train, predict, refusal):
    from tests.data.sources.test_audio import soundfile, write

    write(Path("sounds/train"))
    write(Path("sounds/test"), 2)
    train("data=audio", "data.root=sounds", "data.mels=12", "data.hop_ms=20", "timesteps=8", *QUICK)
    test = load_audio(Path("sounds"), 8, mels=12, hop_ms=20).test
    np.save("frames.npy", frames := test.inputs[3, : test.lengths[3]])
    soundfile.write("long.flac", np.zeros((44100, 2)), 44100)
    (heard, given, _), lines = predict("sounds/test/low/1.wav", "frames.npy", "long.flac")
    expected = outputs(frames).softmax(0).tolist()
    assert [heard["probabilities"][name] for name in ("high", "low")] == pytest.approx(expected, abs=1e-6)
    assert given == heard | {"input": "frames.npy"}
    assert lines[0].startswith(f"sounds/test/low/1.wav: {heard['class']} ")
    assert "config.yaml is damaged, or is not WAV" in refusal(main, ["predict", "run", "run/config.yaml"])


def test_a_label_for_each_step_of_a_table(train, predict, refusal):
    file = test_csv.write(Path())
    train("data=csv", f"data.root={file}", "data.sequence=id", "data.target=label", "task=per_step", *QUICK)
    x = np.random.default_rng(0).normal(0, 3, (9, 2)).round(2)
    Path("new.csv").write_text("b;id;a\n" + "".join(f"{b};{'pq'[row > 6]};{a}\n" for row, (a, b) in enumerate(x)))
    (p, q), lines = predict("new.csv")
    assert (p["input"], q["lines"]) == ("new.csv, id p", [9, 10])
    assert p["probabilities"]["walk"] == pytest.approx(outputs(x[:7]).softmax(1)[:, 1].tolist(), abs=1e-6)
    assert p["classes"] == [("rest", "walk")[label] for label in outputs(x[:7]).argmax(1)]
    runs = re.findall(r"(\w+) \(steps? (\d+)-?(\d*)\)", lines[0])
    assert [label for label, first, last in runs for _ in range(int(first), int(last or first) + 1)] == p["classes"]

    Path("one.csv").write_text("id;a;b\np;1,250;2\n")
    assert "--decimal=comma" in refusal(main, ["predict", "run", "one.csv"])
    [one], _ = predict("one.csv", "--decimal=comma")
    assert one["probabilities"]["walk"] == pytest.approx(outputs([[1.25, 2]]).softmax(1)[:, 1].tolist(), abs=1e-6)
    rows = [line.split(",") for line in file.read_text().splitlines()]
    Path("swapped.csv").write_text("\n".join(",".join([row[0], row[2], row[1], row[3]]) for row in rows))
    main(["eval", "run", "data.root=swapped.csv", "--json", "scores.json"])
    scores, results = (json.loads(Path(name).read_text()) for name in ("scores.json", "run/results.json"))
    assert scores["test_loss"] == results["test_loss"]
    assert "lacks the model's columns b" in refusal(main, ["eval", "run", "data.features=[a]"])
    file.unlink()
    assert predict("new.csv")[0] == [p, q]  # The checkpoint names the features.


def test_values_at_each_step_of_a_long_series(train, predict):
    x = np.random.default_rng(0).normal(size=100).round(2)
    Path("a.csv").write_text("x,price\n" + "".join(f"{value},{1000 + 10 * value:.1f}\n" for value in x))
    keys = "data=csv data.root=a.csv data.features=[x] data.target=price timesteps=8 task=regression loss=squared_error"
    train(*keys.split(), *QUICK)
    np.save("x.npy", x[8:16])
    (_, second, *_, last, given), lines = predict("a.csv", "x.npy")
    assert (second["input"], len(last["predicted"]["price"])) == ("a.csv, lines 10 to 17", 4)
    assert second["predicted"] == given["predicted"] == {"price": pytest.approx(outputs(x[8:16, None])[:, 0].tolist())}
    assert 900 < second["predicted"]["price"][0] < 1100
    assert lines[-1].startswith(f"x.npy: price [{given['predicted']['price'][0]:.6g} ")


def test_arrays_of_one_sample_or_several(train, predict, refusal):
    x = np.random.default_rng(0).normal(size=(20, 3))
    np.savez("a.npz", x_train=x, y_train=x[:, :2] + 50, x_test=x, y_test=x[:, :2] + 50)
    train("data=arrays", "data.root=a.npz", "task=regression", "loss=squared_error", *QUICK)
    np.save("one.npy", x[1])
    np.save("four.npy", x[:4])
    (one, *four), lines = predict("one.npy", "four.npy")
    model = snn.load("run")
    expected = model(model.preprocess(torch.from_numpy(x[:4]))).detach()
    np.testing.assert_allclose([[each["predicted"][name] for name in model.classes] for each in four], expected, 1e-6)
    assert one | {"input": "four.npy[1]"} == four[1]
    assert lines[0] == "one.npy: " + ", ".join(f"{name} {value:.6g}" for name, value in one["predicted"].items())

    contents = torch.load("run/best.pt", weights_only=True)
    torch.save({key: value for key, value in contents.items() if key != "sequence"} | {"format": 1}, "older.pt")
    assert predict("four.npy", run="older.pt")[0] == four
    for array, cause in (
        (x[:, :2], "has the shape [20, 2]: give [3], or [N, 3]"),
        (x[None], "has the shape [1, 20, 3]"),
        (x * np.nan, "holds NaN"),
        (np.array([{}]), "pickled"),
    ):
        np.save("bad.npy", array)
        assert cause in refusal(main, ["predict", "run", "bad.npy"])


def test_channels_may_come_last_or_be_left_out():
    x = np.arange(120).reshape(2, 4, 5, 3)
    assert np.array_equal(_channels_first(x, (3, 4, 5), False), x.transpose(0, 3, 1, 2))
    assert np.array_equal(_channels_first(x[..., 0], (1, 4, 5), False), x[:, None, ..., 0])
    cube = x[0, :3, :3]
    assert np.array_equal(_channels_first(cube, (3, 3, 3), False), cube)
    assert np.array_equal(_channels_first(cube, (3, 3, 3), True), cube.transpose(2, 0, 1))
