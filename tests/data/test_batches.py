from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from snn.data import Augment, Batches
from snn.data.dataset import Preprocess, Split, Stream
from snn.errors import InputError

IMAGES = torch.randint(1, 256, (50, 2, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PREPROCESS = Preprocess(mean=(0.5, 0.25), std=(0.5, 0.125))
NORMALISED = torch.stack([(IMAGES[:, 0] / 255 - 0.5) / 0.5, (IMAGES[:, 1] / 255 - 0.25) / 0.125], 1)
AUGMENT = Augment(crop_padding=2, flip=True)
MIXED = replace(AUGMENT, cutout=3, mixup=0.4, cutmix=1.0, num_classes=50)


def batches(batch_size=12, images=IMAGES, device="cpu", **options):
    """Each sample's label is its index."""
    return Batches(
        Split(images, torch.arange(len(images))), PREPROCESS, batch_size=batch_size, device=device, **options
    )


def joined(steps):
    return [torch.cat(parts).cpu() for parts in zip(*steps, strict=True)]


def test_an_epoch_has_whole_batches_of_distinct_samples_with_their_labels():
    steps = list(batches().train(0, 0, Augment()))
    images, labels = joined(steps)
    assert [len(labels) for _, labels in steps] == [12] * 4
    assert batches().steps == 4
    assert len(labels.unique()) == 48
    torch.testing.assert_close(images, NORMALISED[labels])


def test_identical_images_each_get_their_own_crop_and_flip():
    [(images, _)] = batches(1000, IMAGES[:1].expand(1000, -1, -1, -1)).train(0, 0, AUGMENT)
    assert len(images.unique(dim=0)) == 5 * 5 * 2
    assert images[:, 0].min() == -1  # black before normalising; no pixel of IMAGES is


@pytest.mark.parametrize(("seed", "epoch"), [(0, 1), (1, 0)])
def test_seed_and_epoch_each_change_both_order_and_augmentation(seed, epoch):
    same = batches(images=IMAGES[:1].expand(50, -1, -1, -1))
    for first, second in zip(joined(same.train(0, 0, AUGMENT)), joined(same.train(seed, epoch, AUGMENT)), strict=True):
        assert not torch.equal(first, second)


def test_an_epoch_ignores_batch_size_start_and_the_global_generator():
    torch.manual_seed(1)
    images, labels = joined(batches().train(3, 2, AUGMENT))
    state = torch.manual_seed(2).get_state()
    torch.testing.assert_close(joined(batches(16).train(3, 2, AUGMENT)), [images, labels])
    torch.testing.assert_close(joined(batches().train(3, 2, AUGMENT, start=3)), [images[36:], labels[36:]])
    assert torch.equal(joined(batches().train(3, 2, Augment()))[1], labels)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("world_size", [2, 3])
def test_processes_share_each_batch_equally(world_size):
    ranks = [batches(rank=rank, world_size=world_size).train(0, 0, AUGMENT) for rank in range(world_size)]
    for whole, *shares in zip(batches().train(0, 0, AUGMENT), *ranks, strict=True):
        assert {len(labels) for _, labels in shares} == {12 // world_size}
        torch.testing.assert_close(joined(shares), list(whole))


def test_a_split_smaller_than_a_batch_gives_one_batch():
    [(_, whole)] = batches(images=IMAGES[:7]).train(0, 0, AUGMENT)
    ranks = [batches(images=IMAGES[:7], rank=rank, world_size=2) for rank in range(2)]
    assert sorted(whole.tolist()) == list(range(7))
    assert [rank.steps for rank in ranks] == [1, 1]
    assert [joined(rank.train(0, 0, AUGMENT))[1].tolist() for rank in ranks] == whole[:6].view(2, 3).tolist()


@pytest.mark.parametrize("world_size", [1, 2, 6])
def test_evaluation_gives_the_same_batches_to_any_number_of_processes(world_size):
    seen = []
    for rank in range(world_size):
        for number, images, labels in batches(rank=rank, world_size=world_size).evaluate():
            assert number % world_size == rank
            assert labels.tolist() == list(range(50))[12 * number : 12 * number + 12]
            torch.testing.assert_close(images, NORMALISED[labels])
            seen.append(number)
    assert sorted(seen) == [0, 1, 2, 3, 4]
    assert batches(world_size=world_size).samples == 50


def test_what_cannot_be_shared_names_its_key():
    with pytest.raises(InputError, match=r"data\.batch_size=0"):
        batches(0)
    with pytest.raises(InputError, match=r"data\.batch_size=12 .* 5 processes"):
        batches(world_size=5)
    with pytest.raises(InputError, match=r"data\.train_limit"):
        next(batches(images=IMAGES[:2], world_size=3).train(0, 0, AUGMENT))


@pytest.mark.parametrize("resident", [True, False])
def test_batches_arrive_on_the_device(monkeypatch, resident):
    monkeypatch.setattr("snn.data.batches._fits_on_device", lambda split, device: resident)
    source = batches(device="meta")
    tensors = [*next(source.train(0, 0, AUGMENT)), *next(source.evaluate())[1:]]
    assert [tensor.device.type for tensor in tensors] == ["meta"] * 4


@pytest.fixture(params=["on the card", "on the host", "on disk"])
def placed(request, monkeypatch):
    """Makes the batches of grey images that lie in that place, for the second of two processes."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((request.param == "on the card") << 30, 1 << 30))
    monkeypatch.setattr("snn.data.dataset.MEMORY_BYTES", 0)
    monkeypatch.setattr("snn.data.batches._BLOCK_VALUES", 3 * 4 * 64)  # three or four steps
    images = IMAGES[:, :1]
    if request.param == "on disk":
        images = Stream(images.__getitem__, torch.arange(50), (1, 8, 8), torch.uint8, ahead=True)
    split, preprocess = Split(images, torch.arange(50)), Preprocess((0.5,), (0.25,))
    return lambda device: Batches(split, preprocess, batch_size=6, device=device, rank=1, world_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize("augment", [AUGMENT, MIXED, replace(MIXED, randaugment=2)], ids=["crop", "mixed", "all"])
def test_cuda_gives_the_cpus_batches_and_never_waits(placed, augment):
    def everything(source):
        return [*source.train(0, 0, augment, start=1), *(batch[1:] for batch in source.evaluate())]

    source = placed("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = everything(source)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda for batch in found for tensor in batch)
    torch.testing.assert_close(found, everything(placed("cpu")), check_device=False)


@pytest.mark.gpu
def test_a_split_that_is_given_on_the_card_takes_randaugment():
    images, labels = torch.randint(256, (8, 1, 8, 8), dtype=torch.uint8), torch.arange(8)
    preprocess, augment = Preprocess((0.5,), (0.2,)), Augment(flip=True, randaugment=2)
    sources = (
        Batches(Split(images.to(to), labels.to(to)), preprocess, batch_size=4, device=to) for to in ("cuda", "cpu")
    )
    torch.testing.assert_close(*(list(source.train(0, 0, augment)) for source in sources), check_device=False)


@pytest.mark.gpu
def test_steps_on_the_card_share_their_launches():
    launches = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            launches.append(not operation.is_view and getattr(result, "is_cuda", False))
            return result

    source = batches(2, device="cuda")
    with Count():
        steps = list(source.train(0, 0, AUGMENT))
    assert len(steps) == 25
    assert 25 <= sum(launches) <= 2 * 25
    assert all(images.untyped_storage().nbytes() == images.nbytes for images, _ in steps)
