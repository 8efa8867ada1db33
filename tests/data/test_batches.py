import pytest
import torch

from snn.data import Augment, Batches, Preprocess, Split
from snn.errors import InputError

IMAGES = torch.randint(1, 256, (50, 2, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PREPROCESS = Preprocess(mean=(0.5, 0.25), std=(0.5, 0.125))
NORMALISED = torch.stack([(IMAGES[:, 0] / 255 - 0.5) / 0.5, (IMAGES[:, 1] / 255 - 0.25) / 0.125], 1)
AUGMENT = Augment(crop_padding=2, flip=True)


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


@pytest.mark.gpu
@pytest.mark.parametrize("free_memory", [0, 1 << 30])
def test_cuda_gives_the_cpus_batches(monkeypatch, free_memory):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_memory, 1 << 30))
    expected = joined(batches().train(0, 0, AUGMENT))
    torch.testing.assert_close(joined(batches(device="cuda").train(0, 0, AUGMENT)), expected)


@pytest.mark.gpu
def test_resident_data_never_waits_for_cuda():
    source = batches(device="cuda")
    epoch = source.train(0, 0, AUGMENT)
    next(epoch)  # copies the epoch's draws
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert (len(list(epoch)), len(list(source.evaluate()))) == (3, 5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
