import re

import numpy as np
import pytest

from snn.data.sources.csv import load_csv
from snn.errors import InputError

CLEAN = """id,t,a,b é,y,part
p,1,0.5,-1,up,train
p,0,1.25,2,up,train
q,0,3,1e-1,,train
r,5,-0.75,1500,down,test
q,1,4,0,down,train
p,2,2,7,down,train
"""
KEYS = {"sequence": "id", "time": "t", "target": "y", "split": "part"}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def write(root):
    """For ``data.sequence=id data.target=label``. Returns the file."""
    rng, rows = np.random.default_rng(0), ["id,a,b,label"]
    for number in range(20):
        for a, b in rng.normal(size=(3 + number % 4, 2)):
            rows.append(f"s{number},{a + number % 2:.2f},{b:.2f},{['rest', 'walk'][number % 2]}")
    (root / "train.csv").write_text("\n".join(rows))
    return root / "train.csv"


@pytest.fixture
def load(tmp_path):
    def loaded(text, timesteps=3, **keys):
        (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_csv(tmp_path / "a.csv", timesteps, **keys)

    return loaded


def unpadded(split):
    pairs = zip(split.inputs, split.y, split.lengths, strict=True)
    return [(x[:length].double().round(decimals=4).tolist(), y[:length].squeeze(1).tolist()) for x, y, length in pairs]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        SEMICOLONS,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("test\n", "test,,\n"),
        CLEAN.replace("\n", ",,\n\n,,,,,,,\n"),
        'Trials, of "May";;;\n\ny\n' + SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        "".join('"' + line.replace(";", '","') + '"\n' for line in SEMICOLONS.splitlines()),
        "".join(f"{number or ''},{line}\n" for number, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("id,t", "ID,T").replace("é", "e\u0301").replace("-0", "\u22120"),
        CLEAN.replace("q,1", CLEAN.splitlines()[0] + "\nq,1"),
        re.sub(r"(?m)^(\w),(\d),", r"\1,2024-02-0\2 13:00,", CLEAN).replace("02-00", "01-31"),
    ],
)
def test_a_file_as_spreadsheets_save_it(load, text):
    dataset = load(text, **KEYS)
    assert unpadded(dataset.train) == [
        ([[1.25, 2], [0.5, -1], [2, 7]], ["up", "up", "down"]),
        ([[3, 0.1], [4, 0]], ["", "down"]),
    ]
    assert unpadded(dataset.test) == [([[-0.75, 1500]], ["down"])]
    assert "The features are a, b é." in dataset.note


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (CLEAN, {"target": None}, "data.target must name.*has the columns id, t, a"),
        (CLEAN, {"features": ("a", "b_ é")}, "no column 'b_ é'.*Did you mean b é"),
        (CLEAN, {"timesteps": 2}, "id p from line 2, has 3 rows.*timesteps=3"),
        (CLEAN, {"sequence": None, "features": "a"}, "line 4: t is '0', as on line 3.*data.sequence"),
        (CLEAN.encode("cp1252"), {}, "not text in utf-8, at line 1.*data.encoding=cp1252"),
        (CLEAN.encode("utf-16"), {"encoding": "latin-1"}, "not text in latin-1, since it holds zero bytes"),
        (CLEAN, {"encoding": "latin-99"}, "is no encoding"),
        ("\n  \n", {}, "is empty"),
        (CLEAN.replace("\n", ",\n"), {"features": ("a", "")}, "no column ''"),
        (CLEAN.splitlines()[0], {}, "no rows under its header"),
        (CLEAN.replace("0.5", "0,5"), {}, "line 2 has 7 cell"),
        (CLEAN.replace("1e-1,", ""), {}, "line 4 has 5 cell"),
        (CLEAN.replace("1e-1", ""), {}, "line 4: b é is empty, but every step needs a number"),
        (CLEAN.replace("1e-1", "#DIV/0!"), {}, "line 4: b é is '#DIV/0!', which is no number"),
        (CLEAN.replace("1e-1", "1e99"), {}, "line 4: .*too large"),
        (CLEAN.replace("1500", '"1,500"'), {}, "line 5: b é is '1,500', but the decimal mark"),
        (SEMICOLONS.replace("1500", "1.500"), {}, "line 5: b é is '1.500', but the decimal mark"),
        (CLEAN.replace("q,0", ",0"), {}, "line 4: id is empty"),
        (
            re.sub(r"(?m)^(\w),(\d),", r"\1,01/02/202\2,", CLEAN),
            {},
            "line 2: t is '01/02/2021'.*may be the month.*leave data.time out",
        ),
        (CLEAN.replace("p,1", "p,2024-01-31"), {}, "line 3: t is '0', which is no date like that on line 2"),
        (CLEAN.replace("p,1", "p,noon"), {}, "line 2: t is 'noon', which is no number, and no date"),
        (CLEAN.replace("1e-1", "inf"), {}, "line 4: b é is 'inf', which is no number"),
        (CLEAN.replace("test", "dev"), {}, "line 5: part is 'dev', but must be train, val or test"),
        (CLEAN.replace("test", "train"), {}, "no row whose part is test"),
        (CLEAN.replace("b é", "a"), {}, "several columns called 'a'"),
        (CLEAN.replace("test", '"test'), {}, "line 5 cannot be read.*quote"),
        (CLEAN + "Total,9,10,1508.1,,train", {}, "line 8 begins with 'Total'"),
        (CLEAN.replace("0.5", "?"), {"target": "a", "features": "t"}, r"line 2: a is '\?', which is no number"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, text, keys, message):
    with pytest.raises(InputError, match=message):
        load(text, **KEYS | keys)


def test_an_encoding_can_be_named(load):
    assert "b é" in load(CLEAN.encode("cp1252"), encoding="cp1252", **KEYS).note


@pytest.mark.parametrize(("mark", "name"), [(",", "comma"), (".", "point")])
def test_a_mark_that_may_part_thousands_is_not_guessed(load, mark, name):
    text = f"x;y\n1{mark}250;1\n2{mark}500;2\n800;3\n"
    with pytest.raises(InputError, match=f"line 2: x is '1{mark}250'.*data.decimal={name}"):
        load(text, target="y")
    assert load(text, target="y", decimal=name).train.inputs.flatten().tolist() == [1.25, 2.5]


def test_amounts_with_units_are_no_classes(load):
    with pytest.raises(InputError, match=r"line 2: y is '\$0.50', which is no number"):
        load("x,y\n" + "".join(f"{row},${row}.50\n" for row in range(9)), target="y")
    assert load("x,y\n" + "".join(f"{row},{row % 2}.5 Hz\n" for row in range(9)), target="y").test.y[0, 0] == "1.5 Hz"


def test_one_long_series_is_cut_into_windows_and_its_end_is_the_test_split(load):
    text = "x,u,v\n" + "".join(f"{row},{row / 2},{'NA' if row == 1 else -row}\n" for row in range(10))
    dataset = load(text, target=("v", "u"), test_fraction=0.3)
    assert (dataset.train.lengths.tolist(), dataset.columns) == ([3, 3, 1], ["v", "u"])
    assert dataset.train.inputs[..., 0].tolist() == [[0, 1, 2], [3, 4, 5], [6, 0, 0]]
    np.testing.assert_equal(dataset.train.y[0], [[0, 0], [np.nan, 0.5], [-2, 1]])
    assert dataset.test.inputs[..., 0].tolist() == [[7, 8, 9]]


@pytest.mark.parametrize("target", [lambda n: n % 2 if n else 7, lambda n: n / 7, lambda n: 100 + n])
def test_whole_sequences_are_held_out_for_any_task(load, target):
    text = "id,x,y\n" + "".join(f"{n},{n},{target(n)}\n" for _ in range(2) for n in range(10))
    dataset = load(text, sequence="id", target="y", test_fraction=0.5)
    train, test = (split.inputs[..., 0].tolist() for split in (dataset.train, dataset.test))
    assert (sorted(train + test), len(test)) == ([[n, n] for n in range(10)], 5)
    if target(0) == 7:
        assert set(dataset.train.y.flat) == {0, 1, 7}


def test_a_folder_with_two_files_whose_columns_differ_in_order(tmp_path):
    write(tmp_path)
    (tmp_path / "Test.csv").write_text("label;b;id;note;a\nwalk;0,5;s0;windy;2\n")
    dataset = load_csv(tmp_path, 100, "id", target="label")
    assert (len(dataset.train), unpadded(dataset.test)) == (20, [([[2, 0.5]], ["walk"])])
    with pytest.raises(InputError, match=r"no folder with a train\.csv"):
        load_csv(tmp_path / "none", 100, target="label")


def test_gaps_among_names_are_no_class_and_columns_may_be_numbered(load):
    rows = [f"{index // 3},{index},{['run', 'NA', 'walk'][index % 3]}" for index in range(15)]
    dataset = load("\n".join(["id,1,0", *rows]), sequence="id", features=[1], target=0)
    assert dataset.test.y[..., 0].tolist() == [["run", "", "walk"]]


def features(dataset):
    """Of one series, row by row."""
    return [row for split in (dataset.train, dataset.test) for row in split.inputs[split.valid_steps()].tolist()]


@pytest.mark.parametrize(
    "times",
    [
        ("2024/01/13", "2024/2/1", "2024/10/01 9:05"),
        ("9:59:59", "12:00:01", "12:00:01.5"),
        ("1950-02", "1950-11", "1951-01"),
        ("02.2020", "11.2020", "01.2021"),
        ("02/01/2024", "13/01/2024", "01/02/2024"),
        ("01/02/2024", "01/13/2024", "02/01/2024"),
        ("2 Jan 2024", "13 Jan 2024", "1 Feb 2024"),
        ("2020-W53-7", "2021-W01", "2021-01-05"),
        ("2024-01-31T13:30+01:00", "2024-01-31T13:00Z", "2024-01-31_13:00:00,5"),
        ("9,5", "10", "1e2"),
    ],
)
def test_rows_are_sorted_by_their_times(load, times):
    text = "t;x;y\n" + "".join(f"{times[row]};{row},5;0\n" for row in (2, 0, 1))
    assert features(load(text, time="t", target="y")) == [[0.5], [1.5], [2.5]]


@pytest.mark.parametrize("cell", ["-2", "1250", "now", "today"])
def test_a_number_or_a_word_among_dates_is_refused(load, cell):
    with pytest.raises(InputError, match=f"line 3: t is '{cell}', which is no date like that on line 2"):
        load(f"t,x,y\n2024-01-02,0,0\n{cell},1,0\n2024-01-03,2,0\n", time="t", target="y")


def test_times_of_day_are_not_sorted_across_midnight(load):
    assert features(load("t,x,y\n01:00,0,0\n23:00,1,0\n", time="t", target="y")) == [[0], [1]]
    with pytest.raises(InputError, match=r"line 4: t is '00:00:00', which may lie beyond midnight"):
        load("t,x,y\n23:59:58,0,0\n23:59:59,1,0\n00:00:00,2,0\n", time="t", target="y")


@pytest.mark.parametrize(
    ("text", "target", "expected"),
    [
        ("0,1,2\n7,2,a\n2,7,b\n5,4,a\n", 2, [[7, 2], [2, 7], [5, 4]]),
        ("0,1,2\n0,1,0\n2,0,NA\n1,2,2\n", 2, [[0, 1], [2, 0], [1, 2]]),
        ("Run 2\n,1,2\n0,2,a\n1,7,b\n", 2, [[2], [7]]),
        ("on,y\nTrue,1\nFALSE,2\ntrue,3\n", "y", [[1], [0], [1]]),
        ("x\ty\n1.250\t1\n2.500\t2\n0\t950\n", "y", [[1.25], [2.5], [0]]),
        ("x\ty\n1.125\t1\n2\t2\n", "y", [[1.125], [2]]),
        ("x,y\n950,1\n1.250,2\n", "y", [[950], [1.25]]),
        ('x,y\n1,"up, and\nthen down"\n2,b\n', "y", [[1], [2]]),
    ],
)
def test_a_table_that_can_be_read_in_one_way_is_read(load, text, target, expected):
    assert features(load(text, target=target)) == expected


def test_true_and_false_as_a_target_are_the_names_of_classes(load):
    assert load("x,y\n1,True\n2,False\n3,True\n", target="y").train.y[0, :, 0].tolist() == ["True", "False"]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("x,y,note\n0,0,\n1,250,10,\n2,20,\n", {}, "line 3 has 4 cell"),
        ('x,note,y\n0,ok,0\n1,",1\n2,",2\n3,b,3\n', {}, "line 3 cannot be read.*quote"),
        ("x\ty\n950\t1\n1.253\t2\n", {}, "line 3: x is '1.253', whose point may mark decimals or thousands"),
        ("x|y\n7|1\n1.250|2\n", {}, "line 3: x is '1.250'.*data.decimal=point"),
        ("x,y\n5,0\n6,1\n7,0\n", {"features": None, "target": 0}, "no column '0'. Its header seems to be line 1"),
    ],
)
def test_a_table_that_would_give_other_numbers_than_it_holds_is_refused(load, text, keys, message):
    with pytest.raises(InputError, match=message):
        load(text, **{"features": "x", "target": "y"} | keys)


def test_a_first_gap_gets_the_mean_of_the_training_rows(tmp_path):
    rows = ["id,a,y,part", "p,,up,train", "p,2,up,train", "q,4,down,train", "r,,up,test", "r,90,up,test"]
    (tmp_path / "a.csv").write_text("\n".join(rows))
    dataset = load_csv(tmp_path / "a.csv", 2, sequence="id", target="y", split="part", missing="NA")
    assert [split.inputs[0, :, 0].tolist() for split in dataset.splits] == [[3, 2], [3, 90]]
