"""What is prepared in the background equals what is not, and the thread ends with the epoch."""

import os
import signal
import threading

import pytest
import torch
from PIL import Image

from snn.data import Augment, Batches, from_samples
from snn.data.dataset import Preprocess, Split, Stream
from snn.errors import InputError

IMAGES = torch.randint(256, (24, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
AUGMENT = Augment(2, True, randaugment=2, mixup=0.4, num_classes=24)


@pytest.fixture(autouse=True)
def _streamed(monkeypatch):
    monkeypatch.setattr("snn.data.dataset.MEMORY_BYTES", 0)


def batches(read=IMAGES.__getitem__, ahead=True):
    stream = Stream(read, torch.arange(24), (3, 8, 8), torch.uint8, ahead=ahead)
    return Batches(Split(stream, torch.arange(24)), Preprocess((0.5,) * 3, (0.25,) * 3), batch_size=4, device="cpu")


def working():
    return any(thread.name.startswith("snn-prefetch") for thread in threading.enumerate())


def test_later_batches_are_read_while_the_caller_works_but_not_all():
    read = threading.Semaphore(0)
    steps = batches(lambda index: read.release() or IMAGES[index]).evaluate()
    next(steps)
    assert all(read.acquire(timeout=20) for _ in range(12))
    assert not read.acquire(timeout=0.05)
    assert working()
    del steps
    assert not working()


@pytest.mark.parametrize("start", [0, 4, 6])
def test_the_batches_and_the_callers_noise_are_those_without_a_thread(start):
    def epoch(ahead):
        torch.manual_seed(0)
        steps = batches(ahead=ahead).train(0, 0, AUGMENT, start)
        return [(*batch, torch.stack([torch.rand(()) for _ in range(300)])) for batch in steps]

    torch.testing.assert_close(epoch(True), epoch(False), rtol=0, atol=0)
    assert not working()


def test_an_error_comes_as_it_was_raised_and_at_its_own_batch():
    def read(index):
        if index == 9:
            raise InputError("9.png is cut short")
        return IMAGES[index]

    steps = batches(read).evaluate()
    assert [next(steps)[0], next(steps)[0]] == [0, 1]
    with pytest.raises(InputError, match=r"^9\.png is cut short$"):
        next(steps)
    assert not working()


@pytest.mark.parametrize(("kind", "background"), [(list, True), (tuple, False)])
def test_only_a_list_of_images_is_read_on_another_thread(monkeypatch, kind, background):
    dataset, threads = from_samples(kind((Image.new("L", (4, 4), n), n % 2) for n in range(10))), set()
    monkeypatch.setattr(Stream, "load", lambda self, load=Stream.load: threads.add(threading.get_ident()) or load(self))
    list(Batches(dataset.train, dataset.preprocess, batch_size=4, device="cpu").train(0, 0, AUGMENT))
    assert (threads != {threading.get_ident()}) == background


def test_a_signal_leaves_no_thread_and_the_run_goes_on_to_the_bit(train, before_step):
    arguments = ("data.randaugment=2", "trainer.epochs=1")
    whole = train(*arguments, run_dir="whole")
    before_step(2, lambda _: working() and os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143") as stop:
        train(*arguments)
    assert stop.traceback  # It holds the loop's frames, as a notebook would.
    assert not working()
    assert train(*arguments)["test_loss"] == whole["test_loss"]
