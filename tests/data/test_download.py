import hashlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from torchvision import datasets

from snn.data import DATASETS, read_from
from snn.data import download as module
from snn.data.download import RemoteFile, download
from snn.data.sources.cifar import CIFAR10, CIFAR100
from snn.data.sources.mnist import FASHION_MD5
from snn.errors import InputError

CONTENT = bytes(range(256)) * 1000


@pytest.fixture
def remote(server):
    server.files["set.gz"] = CONTENT
    return RemoteFile(f"{server.url}/set.gz", hashlib.md5(CONTENT).hexdigest())


def names(folder):
    return {path.name for path in folder.iterdir()} - {".download.lock"}


def test_checksums_are_torchvisions():
    assert CIFAR10.remote.md5 == datasets.CIFAR10.tgz_md5
    assert CIFAR100.remote.md5 == datasets.CIFAR100.tgz_md5
    assert [(f"{name}.gz", md5) for name, md5 in FASHION_MD5.items()] == datasets.FashionMNIST.resources


@pytest.mark.parametrize(
    ("name", "urls", "folder"),
    [
        ("cifar10", [datasets.CIFAR10.url], ""),
        ("cifar100", [datasets.CIFAR100.url], ""),
        (
            "fashion_mnist",
            [datasets.FashionMNIST.mirrors[0] + file for file, _ in datasets.FashionMNIST.resources],
            "FashionMNIST/raw",
        ),
    ],
)
def test_no_files_and_no_network_says_which_from_where_and_to_where(tmp_path, name, urls, folder):
    with pytest.raises(InputError) as error:
        read_from(tmp_path, DATASETS[name])
    assert str(error.value).endswith(f"into {tmp_path / folder}:\n  " + "\n  ".join(urls))


def test_a_server_that_never_answers_is_given_up(tmp_path, server, remote, monkeypatch):
    server.gate.clear()
    monkeypatch.setattr(module, "STALL_SECONDS", 0.05)
    start = time.monotonic()
    with pytest.raises(InputError, match="timed out"):
        download([remote], tmp_path)
    assert time.monotonic() - start < 5
    assert names(tmp_path) == set()


def test_a_download_that_stalls_is_given_up(tmp_path, server, remote, monkeypatch):
    server.cut = 100_000
    server.hang_up.clear()
    monkeypatch.setattr(module, "STALL_SECONDS", 0.05)
    with pytest.raises(InputError, match="timed out"):
        download([remote], tmp_path)
    assert not (tmp_path / "set.gz").exists()


def test_a_download_that_breaks_three_times_ends_whole_with_no_byte_fetched_twice(tmp_path, server, remote):
    server.breaks = [70_001, 13, 173_000]
    download([remote], tmp_path)
    assert (tmp_path / "set.gz").read_bytes() == CONTENT
    assert server.sent == [(0, 70_001), (70_001, 70_014), (70_014, 243_014), (243_014, 256_000)]
    assert names(tmp_path) == {"set.gz"}


@pytest.mark.parametrize(
    "trouble",
    [{"breaks": [20_000] * 12}, {"breaks": [0, 0], "statuses": [503, 429]}, {"breaks": [90, 50], "ranges": False}],
    ids=["many breaks", "busy", "no ranges"],
)
def test_a_poor_server_is_asked_again(tmp_path, server, remote, trouble):
    vars(server).update(trouble)
    download([remote], tmp_path)
    assert (tmp_path / "set.gz").read_bytes() == CONTENT


def test_the_next_call_goes_on_where_one_gave_up_and_shows_the_time_left(tmp_path, server, remote, capsys):
    server.cut = 100_000
    with pytest.raises(InputError, match="156000 more expected"):
        download([remote], tmp_path)
    assert not (tmp_path / "set.gz").exists()

    server.cut, server.ranges, server.files = None, False, {"set.gz": b"<html>Log in</html>"}
    with pytest.raises(InputError, match="sent 19 bytes"):
        download([remote], tmp_path)

    server.ranges, server.files, server.sent = True, {"set.gz": CONTENT}, []
    capsys.readouterr()
    download([remote], tmp_path)
    assert (tmp_path / "set.gz").read_bytes() == CONTENT
    assert server.sent == [(100_000, 256_000)]
    assert re.search(r"100k/256k.*256k/256k \[\d\d:\d\d<00:00", capsys.readouterr().err, re.DOTALL)


def test_a_run_that_is_stopped_after_the_last_byte_fetches_nothing_again(tmp_path, server, remote):
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        download([remote], tmp_path)
    download([remote], tmp_path)
    assert (tmp_path / "set.gz").read_bytes() == CONTENT
    assert server.sent == [(0, 256_000)]


def test_each_slow_redirect_has_its_own_time(tmp_path, server, remote, monkeypatch):
    monkeypatch.setattr(module, "CONNECT_SECONDS", 0.25)
    server.delay, server.breaks = 0.1, [1000]
    download([RemoteFile(f"{server.url}/hop/hop/hop/set.gz", remote.md5)], tmp_path)
    assert server.sent == [(0, 1000), (1000, 256_000)]


def test_a_mirror_comes_first_and_the_publisher_gives_what_it_lacks(tmp_path, server, remote, monkeypatch):
    server.files["copy/Set/raw/one.gz"] = CONTENT
    monkeypatch.setenv("SNN_DATA_MIRROR", f"{server.url}/copy/")
    download([RemoteFile(f"{server.url}/one.gz", remote.md5, "Set/raw/one.gz"), remote], tmp_path)
    assert server.requests == ["copy/Set/raw/one.gz", "copy/set.gz", "set.gz"]
    assert names(tmp_path) == {"one.gz", "set.gz"}


@pytest.mark.parametrize(("files", "cause"), [({"set.gz": b"<html>Log in</html>"}, "MD5"), ({}, "404")])
def test_a_wrong_answer_is_not_kept(tmp_path, server, remote, files, cause):
    server.files = files
    with pytest.raises(InputError, match=cause):
        download([remote], tmp_path)
    assert names(tmp_path) == set()


def test_two_runs_at_once_fetch_the_file_once(tmp_path, server, remote):
    def run():
        download([remote], tmp_path)
        return (tmp_path / "set.gz").read_bytes()

    server.gate.clear()
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(run), pool.submit(run)]
        assert server.asked.wait(10)
        time.sleep(0.1)  # lets the second run reach the lock while the first holds it
        server.gate.set()
    assert [run.result() for run in runs] == [CONTENT, CONTENT]
    assert server.requests == ["set.gz"]


@pytest.mark.parametrize("name", ["cifar10", "fashion_mnist"])
def test_a_root_that_is_a_file_is_named(tmp_path, name):
    (tmp_path / "set.gz").touch()
    with pytest.raises(InputError, match=r"set\.gz is a file, and data\.root must be a folder"):
        read_from(tmp_path / "set.gz", DATASETS[name])
