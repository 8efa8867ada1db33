import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

from snn.data import Augment, Batches
from snn.data.augment import cut_mix, cut_out, rand_augment
from snn.data.dataset import Preprocess, Split
from snn.data.splits.roles import DataSettings
from snn.errors import InputError

IMAGES = torch.randint(1, 256, (24, 3, 8, 10), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PLAIN = Preprocess((0.0,) * 3, (1.0,) * 3)
EVERYTHING = Augment(2, True, randaugment=2, cutout=3, mixup=0.4, cutmix=1.0, num_classes=24)


def epoch(augment, inputs=IMAGES, preprocess=PLAIN, sequence=False, start=0, batch_size=6, **options):
    """The batches, in which each sample's label is its index."""
    split = Split(inputs, torch.arange(len(inputs)), sequence)
    return list(Batches(split, preprocess, batch_size=batch_size, device="cpu", **options).train(0, 0, augment, start))


def joined(steps):
    return [torch.cat(parts) for parts in zip(*steps, strict=True)]


def test_draws_ignore_the_start_the_batch_size_the_processes_and_the_global_generator():
    torch.manual_seed(1)
    whole = epoch(EVERYTHING)
    state = torch.manual_seed(2).get_state()
    torch.testing.assert_close(epoch(EVERYTHING, start=2), whole[2:], rtol=0, atol=0)
    torch.testing.assert_close(joined(epoch(EVERYTHING, batch_size=8)), joined(whole))
    ranks = [epoch(EVERYTHING, rank=rank, world_size=3) for rank in range(3)]
    torch.testing.assert_close([joined(shares) for shares in zip(*ranks, strict=True)], [list(step) for step in whole])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("options", [{"randaugment": 2}, {"cutout": 3}])
def test_identical_images_each_get_their_own_draw(options):
    [(images, _)] = epoch(Augment(**options), IMAGES[:1].expand(24, -1, -1, -1), batch_size=24)
    assert len(images.unique(dim=0)) > 16


def test_randaugment_is_torchvisions():
    for seed, result in enumerate(rand_augment(IMAGES, torch.arange(24), 3, 20)):
        torch.manual_seed(seed)
        assert torch.equal(result, v2.RandAugment(num_ops=3, magnitude=20)(IMAGES[seed]))


def test_each_operation_of_randaugment_is_torchvisions_at_every_magnitude():
    colour = torch.randint(20, 230, (3, 23, 32), dtype=torch.uint8)
    seeds = {}  # For each operation, and for each sign.
    for seed in range(200):
        generator = torch.Generator().manual_seed(seed)
        seeds[int(torch.randint(14, (), generator=generator)), bool(torch.rand((), generator=generator) <= 0.5)] = seed
    for magnitude in range(31):
        image, theirs = colour if magnitude % 3 else colour[:1], v2.RandAugment(1, magnitude)
        chosen = torch.tensor([seeds[operation, magnitude % 2 == 0] for operation in range(14)])
        for seed, result in zip(chosen, rand_augment(image.expand(14, -1, -1, -1), chosen, 1, magnitude), strict=True):
            torch.default_generator.manual_seed(int(seed))
            assert torch.equal(result, theirs(image))


def test_cutout_zeroes_a_square_that_the_edge_clips():
    expected = torch.ones(2, 3, 8, 10)
    expected[0, :, 2:6, 3:7] = expected[1, :, :2, 7:] = 0
    assert torch.equal(cut_out(torch.ones(2, 3, 8, 10), torch.tensor([[0.5, 0.5], [0.0, 0.99]]), 4), expected)


def test_mixup_blends_the_images_as_it_blends_the_labels():
    images, targets = joined(epoch(Augment(mixup=2.0, num_classes=24)))
    assert (targets > 0).sum(1).tolist() == [2] * 24
    assert len(targets.amax(1).unique()) == 24
    torch.testing.assert_close(images, torch.einsum("bn,nchw->bchw", targets, IMAGES / 255))


@pytest.mark.parametrize("name", ["mixup", "cutmix"])
def test_shares_follow_the_beta_distribution(name):
    assert stats.kstest(Augment(**{name: 0.4}).draw(5000, 0, 0)[name], stats.beta(0.4, 0.4).cdf).pvalue > 0.01


@pytest.mark.parametrize("seed", range(5))
def test_cutmix_is_torchvisions_for_the_same_draw(seed):
    torch.manual_seed(seed)
    share = torch.distributions.Beta(torch.tensor([1.0]), torch.tensor([1.0])).sample()
    column, row = torch.randint(10, (1,)), torch.randint(8, (1,))
    torch.manual_seed(seed)
    expected, targets = v2.CutMix(num_classes=2)(IMAGES[:2].float(), torch.arange(2))
    centre = torch.tensor([[(row + 0.5) / 8, (column + 0.5) / 10]])
    mixed, kept = cut_mix(IMAGES[1:2].float(), IMAGES[:1].float(), share, centre)
    torch.testing.assert_close((mixed[0], kept[0]), (expected[1], targets[1, 1]))


def test_with_both_each_sample_is_blended_or_pasted_and_its_label_says_how_much():
    flat = torch.arange(200, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, 8, 10)
    [(images, targets)] = epoch(Augment(mixup=1.0, cutmix=1.0, num_classes=200), flat, batch_size=200)
    torch.testing.assert_close(images.mean((1, 2, 3)), targets @ torch.arange(200.0) / 255)
    pasted = (images.flatten(1).amax(1) > images.flatten(1).amin(1)).sum()
    assert 70 < pasted < 130
    assert (targets.amax(1) < 1).sum() > 170


def test_a_sequence_comes_time_first_with_one_draw_for_all_its_steps():
    scales = torch.arange(1, 5).view(4, 1, 1, 1)
    augment = Augment(2, True, cutout=3, mixup=1.0, cutmix=1.0, num_classes=24)
    frames, _ = epoch(augment, (IMAGES[:, None] * scales).short(), Preprocess.unchanged((3, 8, 10)), sequence=True)[0]
    assert frames.shape == (4, 6, 3, 8, 10)
    torch.testing.assert_close(frames, 255 * epoch(augment)[0][0] * scales[..., None])


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((2, 8, 8), {"randaugment": 1}, "8 bits"),
        ((7,), {"crop_padding": 1}, "vectors of 7"),
        ((7,), {"flip": True}, "vectors of 7"),
        ((7,), {"cutout": 1}, "vectors of 7"),
        ((7,), {"cutmix": 1.0}, "vectors of 7"),
        ((2, 8, 8), {"cutout": 16}, "whole input"),
    ],
)
def test_what_does_not_suit_the_data_is_refused(shape, options, reason):
    with pytest.raises(InputError, match=f"data.{next(iter(options))}.*{reason}"):
        epoch(Augment(**options), torch.ones(6, 4, *shape), Preprocess.unchanged(shape), sequence=True)


@pytest.mark.parametrize("options", [{"mixup": -1}, {"cutmix": float("nan")}, {"randaugment_magnitude": 31}])
def test_a_bad_value_names_its_key(options):
    with pytest.raises(InputError, match=f"data.{next(iter(options))}="):
        DataSettings(**options)
