import random
from collections import Counter
from itertools import chain

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from torchvision.datasets import ImageFolder

from snn.config.matching import read_for
from snn.data import DATASETS, from_arrays
from snn.data.dataset import Dataset, Preprocess, Split
from snn.data.readers import as_dataset
from snn.data.splits.drawing import draw_unordered
from snn.data.splits.making import assembled, make_splits
from snn.data.splits.roles import DataSettings
from snn.errors import InputError


def numbered(samples, first=0):
    """Inputs that say which sample they are."""
    return np.arange(first, first + samples, dtype=np.float32)[:, None] + 0.5


def cut(dataset, published=False, **settings):
    """The numbers of the training, validation and test samples."""
    _, *splits = make_splits(dataset, DataSettings(**settings), published=published)
    return [[] if split is None else split.inputs.flatten(1)[:, 0].int().tolist() for split in splits]


def given(samples=200, classes=2):
    return from_arrays(numbered(samples), np.arange(samples) % classes, numbered(50, 5000), np.arange(50) % classes)


def test_validation_and_training_share_out_the_training_set():
    train, val, test = cut(given(), val_fraction=0.1)
    assert (len(val), sorted(train + val), test) == (20, list(range(200)), list(range(5000, 5050)))
    assert cut(given(), val_fraction=0)[:2] == [list(range(200)), []]


@pytest.mark.parametrize("published", [False, True])
def test_only_the_split_seed_moves_the_validation_split(published):
    torch.manual_seed(1)
    first = cut(given(), published)
    torch.manual_seed(2)
    assert cut(given(), published) == first
    assert cut(given(), published, split_seed=1)[1] != first[1]


@pytest.mark.parametrize(
    ("samples", "classes", "size"), [(1080, 27, 200), (100, 4, 20), (10_000, 10, 500), (4000, 100, 500)]
)
def test_validation_is_stratified_and_large_enough_to_choose_by(samples, classes, size):
    counts = Counter(number % classes for number in cut(given(samples, classes))[1])
    assert (counts.total(), len(counts)) == (size, classes)
    assert max(counts.values()) - min(counts.values()) <= 1


def test_limits_keep_every_class_of_sorted_data():
    labels = np.arange(200) // 20
    dataset = from_arrays(numbered(200), labels, numbered(200, 1000), labels)
    train, val, test = cut(dataset, val_fraction=0.25, train_limit=40, test_limit=20)
    counts = [Counter(number % 1000 // 20 for number in split) for split in (train, val, test)]
    assert counts == [dict.fromkeys(range(10), each) for each in (3, 1, 2)]
    assert cut(dataset, train_limit=10**6, test_limit=10**6) == cut(dataset)
    assert [len(split) for split in cut(dataset, val_fraction=0.1, train_limit=3)[:2]] == [2, 1]


@pytest.mark.parametrize("options", [{"train_limit": 2}, {"train_limit": 1, "val_fraction": 0}])
def test_too_few_samples_to_train_on_are_refused(options):
    with pytest.raises(InputError, match=r"data\.train_limit="):
        cut(given(), **options)


def test_the_test_split_is_the_last_block_of_each_class():
    dataset = from_arrays(numbered(51), ["a"] * 40 + ["b"] * 10 + ["c"])
    train, val, test = cut(dataset, val_fraction=0)
    assert (test, 50 in train, val) == ([*range(32, 40), 48, 49], True, [])
    with pytest.raises(InputError, match="one sample a class"):
        from_arrays(numbered(2), ["a", "b"])


def test_samples_that_are_sorted_by_a_real_target_are_not_tested_on_its_extremes():
    test = cut(from_arrays(numbered(100), np.linspace(0, 1, 100)))[2]
    assert min(test) < 25 < 75 < max(test)


def test_every_class_stays_in_training():
    rng = random.Random(0)
    for _ in range(20):
        y = np.array([rng.choices("abcdefghijkl", k=3) for _ in range(15)])
        x = numbered(15)[:, None].repeat(3, 1)
        train, _, test = cut(from_arrays(x, y, layout="NTF", test_fraction=0.6))
        assert 0 < len(test) <= 9
        assert {*y[train].flat} == {*y.flat}


def test_copies_stay_on_one_side_and_common_values_are_no_copies():
    originals = np.random.default_rng(0).permutation(np.arange(300) % 100)
    train, val, test = map(set, cut(from_arrays(numbered(100)[originals], originals % 2)))
    assert (len(train), len(val), len(test)) == (64, 16, 20)
    table = np.arange(400) % 4  # as of XOR
    assert [{*split} for split in cut(from_arrays(numbered(4)[table], table // 2 ^ table % 2))] == [{0, 1, 2, 3}] * 3


@pytest.mark.parametrize("shape", [(30,), (30, 1), (1, 1, 30)])
@pytest.mark.parametrize("labels", [np.arange(400) // 200, np.arange(400) % 2])
def test_no_training_window_overlaps_a_held_out_one(shape, labels):
    windows = torch.arange(1300.0).unfold(0, 30, 3)[:400].reshape(400, *shape)
    dataset = as_dataset(TensorDataset(windows, torch.tensor(labels)), None, {1: "NF", 2: "NTF", 3: "NCHW"}[len(shape)])
    train, val, test = ({step for first in split for step in range(first, first + 30)} for split in cut(dataset))
    assert len(train | val | test) == len(train) + len(val) + len(test)
    assert len(train) > 500


SHUFFLED = np.random.default_rng(0).permutation(400)
WAYS = {
    "shuffled": lambda x, y: as_dataset((x[SHUFFLED], y[SHUFFLED]), None, "NCT"),
    "part of a random split": lambda x, y: as_dataset(Subset(TensorDataset(x, y), SHUFFLED[:320]), None, "NTF"),
    "channels joined": lambda x, y: from_arrays(x.flatten(1), y),
    "one cut short": lambda x, y: from_arrays([*x.mT[:-1], x.mT[-1, :9]], y),
}


@pytest.mark.parametrize("way", WAYS)
def test_windows_are_known_in_any_order_and_form(way):
    signal = torch.arange(1300.0)[:, None] + torch.tensor([0, 0.5])
    train, val, test = (
        {step for first in split for step in range(first, first + 30)}
        for split in cut(WAYS[way](signal.unfold(0, 30, 3)[:400], torch.arange(400) // 100 % 2))
    )
    assert len(train | val | test) == len(train) + len(val) + len(test)
    assert len(train) > 500


def test_a_test_split_of_the_users_stands_and_its_overlap_is_counted():
    x, y = torch.arange(300.0).unfold(0, 10, 1), torch.arange(291) % 2
    for first, count in ((190, "19 of its 101"), (209, "")):
        dataset, *_, test = make_splits(
            from_arrays(x[:200], y[:200], x[first:], y[first:]), DataSettings(val_fraction=0)
        )
        assert len(test) == 291 - first
        assert (f"though {count}" in dataset.note) == bool(count)


def test_a_sample_has_one_mark_whatever_lies_beside_it():
    x = np.arange(400, dtype=np.float32).reshape(100, 4)
    few, every = (from_arrays(x[:count], np.arange(count) % 2).train.origin.marks for count in (50, 100))
    assert few[0] == every[0]


def test_a_list_of_pairs_is_one_dataset():
    x, y = numbered(50), np.arange(50) % 2
    assert cut(as_dataset(list(zip(x, y, strict=True)), None)) == cut(from_arrays(x, y))


@pytest.mark.parametrize(("bits", "samples"), [(8, 256), (12, 40), (20, 300)])
def test_rows_of_bits_are_not_taken_for_windows(bits, samples):
    rows = np.random.default_rng(0).choice(2**bits, samples, replace=False)
    dataset = from_arrays(rows[:, None] >> np.arange(bits) & 1, rows % 2)
    assert sum(map(len, cut(dataset))) == samples


@pytest.mark.parametrize(
    "values", [np.random.default_rng(0).integers(2, size=4000), np.arange(4000) % 40], ids=["bits", "periodic"]
)
def test_a_series_loses_no_window_to_stretches_that_recur(tmp_path, values):
    pd.DataFrame({"x": values, "y": np.arange(4000) + 0.5}).to_csv(tmp_path / "a.csv", index=False)
    dataset = make_splits(DATASETS["csv"](tmp_path / "a.csv", 25, target="y"), DataSettings())[0]
    assert dataset.learnt.roles.bincount().tolist() == [0, 102, 26, 32]


def test_no_group_lies_in_two_splits_and_folds_test_each_sample_once():
    rng = np.random.default_rng(0)
    groups, labels = rng.integers(9, size=300), rng.integers(3, size=300)
    for grouped in (groups, None):
        dataset = from_arrays(numbered(300), labels, groups=grouped)
        folds = [cut(dataset, folds=4, fold=fold) for fold in range(4)]
        assert sorted(number for *_, test in folds for number in test) == list(range(300))
        for splits in [cut(dataset), *folds]:
            assert sorted(chain(*splits)) == list(range(300))
            assert all({*labels[split]} == {0, 1, 2} for split in splits)
            assert grouped is None or sum(len({*groups[split]}) for split in splits) == 9
    with pytest.raises(InputError, match="more than the data's 9 groups"):
        cut(from_arrays(numbered(300), labels, groups=groups), folds=10, fold=0)


def test_the_users_test_split_stands_and_a_published_one_gives_way():
    folds = [cut(given(), folds=2, fold=fold) for fold in range(2)]
    assert sorted(folds[0][1] + folds[1][1]) == list(range(200))
    assert folds[0][2] == folds[1][2] == list(range(5000, 5050))
    assert sum(len(cut(given(), True, folds=2, fold=fold)[2]) for fold in range(2)) == 250
    mixed = from_arrays(numbered(80), np.arange(80) % 2, numbered(20, 80), np.arange(20) % 2, groups=np.arange(100) % 5)
    with pytest.raises(InputError, match="The group '0' lies in two"):
        cut(mixed)
    assert len({number % 5 for number in cut(mixed, True)[2]}) == 1


def test_the_normalisation_is_measured_without_the_fold():
    dataset, train, _, _ = make_splits(
        from_arrays(numbered(100), np.arange(100) % 2), DataSettings(folds=2, fold=0, val_fraction=0)
    )
    assert dataset.preprocess.mean == (train.inputs.mean().item(),) == (75,)


def test_groups_by_a_column_an_attribute_or_an_array_follow_their_samples():
    groups, y = np.arange(60) // 10, np.arange(60) % 2
    whole = TensorDataset(torch.tensor(numbered(60)), torch.tensor(y))
    whole.subject = groups
    halves = Subset(whole, range(59, 19, -1)), Subset(whole, range(20))
    table = pd.DataFrame({"x": numbered(60)[:, 0], "subject": groups})
    for data, group in [((table, y), "subject"), (whole, "subject"), (halves, "subject"), (halves, groups)]:
        dataset = as_dataset(data, None, group=group)
        assert dataset.input_shape == (1,)
        assert all(len(split) and len(split) == 10 * len({*groups[split]}) for split in cut(dataset))


PARTS = {"train": range(8), "val": range(8, 12), "test": range(12, 18)}


def test_a_validation_split_of_the_users_is_taken_in_every_form(tmp_path):
    arrays = {name: (numbered(len(rows), rows[0]), np.array(rows) % 2) for name, rows in PARTS.items()}
    named = {f"{key}_{name}": array for name, pair in arrays.items() for key, array in zip("xy", pair, strict=True)}
    np.savez(tmp_path / "a.npz", **named)
    rows = [f"{number},{number}.5,{'ab'[number % 2]},{name}" for name, own in PARTS.items() for number in own]
    (tmp_path / "a.csv").write_text("\n".join(["s,x,y,part", *rows]))
    for name, own in PARTS.items():
        for number in own:
            (folder := tmp_path / "images" / name / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("L", (2, 2), number).save(folder / f"{number}.png")
    datasets = [
        as_dataset(tuple(arrays.values()), None),
        as_dataset(named, None),
        as_dataset([TensorDataset(*map(torch.tensor, pair)) for pair in arrays.values()], None),
        DATASETS["arrays"](tmp_path / "a.npz", 4),
        DATASETS["csv"](tmp_path / "a.csv", 4, sequence="s", features="x", target="y", split="part"),
    ]
    assert [cut(dataset) for dataset in datasets] == [[list(rows) for rows in PARTS.values()]] * 5
    _, *splits = make_splits(DATASETS["folder"](tmp_path / "images"), DataSettings())
    assert [sorted(split.inputs.load()[:, 0, 0, 0].tolist()) for split in splits] == [*map(list, PARTS.values())]


def test_the_samplers_of_data_loaders_are_the_splits():
    whole = TensorDataset(torch.tensor(numbered(18)), torch.arange(18) % 2)
    loaders = (
        DataLoader(whole, 3, sampler=WeightedRandomSampler([1] * 8 + [0] * 10, 5)),
        DataLoader(whole, batch_sampler=BatchSampler(range(8, 12), 3, drop_last=True)),
        DataLoader(whole, 4, sampler=SubsetRandomSampler(range(12, 18))),
    )
    assert cut(as_dataset(loaders, None)) == [list(rows) for rows in PARTS.values()]

    class Fickle:
        def __iter__(self):
            return iter(torch.randperm(18)[:9].tolist())

    with pytest.raises(InputError, match="Fickle gives other samples"):
        as_dataset(DataLoader(whole, sampler=Fickle()), None)


def test_a_dataset_that_reuses_its_buffer_gives_each_sample():
    class Reusing(torch.utils.data.Dataset):
        buffer = torch.zeros(1)

        def __len__(self):
            return 10

        def __getitem__(self, index):
            return self.buffer.fill_(index), index % 2

    assert sorted(chain(*cut(as_dataset(Reusing(), None)))) == list(range(10))


def test_two_image_folders_are_matched_by_the_names_of_their_classes(tmp_path):
    for split, classes in (("one", "abc"), ("two", "bc"), ("odd", "bd")):
        for name in classes:
            (tmp_path / split / name).mkdir(parents=True)
            Image.new("L", (2, 2), ord(name)).save(tmp_path / split / name / "0.png")
    one, two, odd = (ImageFolder(tmp_path / name) for name in ("one", "two", "odd"))
    dataset = as_dataset((one, Subset(two, [1, 0])), None)
    assert (dataset.classes, dataset.test.labels.tolist()) == (("a", "b", "c"), [2, 1])
    with pytest.raises(InputError, match="the class 'd', which the training split lacks"):
        as_dataset((one, odd), None)


def test_speech_commands_has_its_own_splits_and_its_noise_is_no_class(tmp_path):
    for number, word in enumerate(["no"] * 4 + ["yes"] * 4 + ["_background_noise_"]):
        (tmp_path / word).mkdir(exist_ok=True)
        soundfile.write(tmp_path / word / f"s{number % 4}_nohash_0.wav", np.full(160 * (number + 1), 0.1), 16000)
    (tmp_path / "testing_list.txt").write_text("no/s0_nohash_0.wav\r\nyes/s0_nohash_0.wav\r\nup/s0_nohash_0.wav\r\n")
    (tmp_path / "validation_list.txt").write_text("no/s2_nohash_0.wav\nyes/s2_nohash_0.wav\n")
    dataset, *splits = make_splits(DATASETS["audio"](tmp_path, 10, group="/(.+?)_"), DataSettings())
    assert (dataset.classes, [split.lengths.tolist() for split in splits]) == (
        ("no", "yes"),
        [[2, 4, 6, 8], [3, 7], [1, 5]],
    )


@pytest.mark.parametrize("folds", [{}, {"folds": 3, "fold": 1}])
def test_a_series_trains_on_overlapping_windows_that_hold_no_held_out_row(tmp_path, folds):
    (tmp_path / "a.csv").write_text("\n".join(["x,y", *(f"{row * 7 % 4001},{row + 0.5}" for row in range(4000))]))
    _, *splits = make_splits(DATASETS["csv"](tmp_path / "a.csv", 100, target="y"), DataSettings(**folds))
    train, val, test = (split.y[split.valid_steps()].astype(int).ravel().tolist() for split in splits)
    assert len(splits[0]) > 400
    assert (np.diff(splits[0].y, axis=1) == 1).all()
    assert (splits[0].inputs == torch.tensor(splits[0].y.astype(int) * 7 % 4001)).all()
    assert len({*train} | {*val} | {*test}) == len({*train}) + len(val) + len(test) > 3980
    assert folds or (max(train) < min(val), max(val) < min(test), test) == (True, True, list(range(3200, 4000)))


def test_splitting_at_random_holds_out_the_samples_that_released_runs_were_tested_on():
    labels = np.array([0] * 13 + [1] * 7 + [2] * 3 + [3] * 2 + [4])

    def tested(y, fraction, each_class=False):
        split = Split(torch.tensor(numbered(26)), torch.zeros(26, dtype=torch.long), y=y)
        placed = assembled({"train": split, "test": split}, ()).train
        return np.flatnonzero(draw_unordered([placed], np.ones(26, bool), fraction, each_class=each_class)).tolist()

    assert tested(labels, 0.2, each_class=True) == [1, 3, 5, 17, 21, 23]
    assert tested(labels, 0.2) == [1, 3, 5, 17, 21]
    assert tested(np.stack([labels, np.arange(26) % 3], 1), 0.4) == [0, 1, 3, 4, 5, 10, 16, 17, 19, 21]
    assert tested(labels + 0.5, 0.2) == [5, 17, 19, 21, 25]
    plain = (Split(torch.tensor(numbered(size)), torch.arange(size) % 2) for size in (200, 50))
    dataset = Dataset(*plain, ("a", "b"), Preprocess((0.0,), (1.0,)))
    assert cut(dataset, split_at_random=True, test_limit=7)[2] == list(range(7))


def test_a_table_that_is_all_to_be_scored_may_have_its_columns_in_any_order():
    table = pd.DataFrame(numbered(20) + np.array([0, 100]), columns=["b", "a"])
    dataset = read_for(from_arrays(table, np.arange(20) % 2, test_fraction=1), None)
    assert make_splits(dataset, DataSettings(), trains=False)[3].inputs.tolist() == table.to_numpy().tolist()


def test_a_sketch_ignores_rounding_but_not_one_sample_or_label():
    x, y = torch.randn(300, 20, 40) * 3 - 8, torch.arange(300) % 10

    def alike(inputs, labels=y):
        return np.allclose(Split(inputs, labels, True).sketch(), Split(x, y, True).sketch(), 1e-3, 0)

    assert alike(x + 1e-3 * torch.randn_like(x))
    assert not alike(x.index_copy(0, torch.tensor([151]), x[:1]))
    assert not alike(x.flip(-1))
    assert not alike(x, y.index_fill(0, torch.tensor([151]), 2))


def test_a_dataset_that_draws_its_own_transforms_has_one_sketch():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return Image.new("L", (8, 8), random.randrange(256)), index % 2

    first, second = (as_dataset((Noisy(), Noisy()), 4).train for _ in range(2))
    assert first.fingerprint() != second.fingerprint()
    assert first.sketch().tolist() == second.sketch().tolist() == [0, 1] * 10
