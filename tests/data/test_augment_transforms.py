import pytest
import torch
import torchvision.transforms.functional as TF

from snn.data import Augment
from snn.data.dataset import Preprocess
from snn.errors import InputError

IMAGES = torch.randint(256, (40, 3, 6, 9), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
PREPROCESS = Preprocess(mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))


@pytest.mark.parametrize(("padding", "flip"), [(0, False), (0, True), (2, False), (4, True)])
def test_augmentation_equals_torchvisions_pad_crop_and_flip(padding, flip):
    augment = Augment(padding, flip)
    draws = augment.draw(len(IMAGES), 0, 0)
    results, _ = augment.apply(IMAGES, None, draws, lambda images: images)
    for image, result, (top, left, flipped) in zip(IMAGES, results, draws["crop"].tolist(), strict=True):
        expected = TF.crop(TF.pad(image, padding), top, left, 6, 9)
        assert torch.equal(result, TF.hflip(expected) if flipped else expected)


@pytest.mark.parametrize(("padding", "flip", "outcomes"), [(2, True, 50), (2, False, 25), (0, True, 2), (0, False, 1)])
def test_every_crop_and_flip_is_equally_likely(padding, flip, outcomes):
    draws = Augment(padding, flip).draw(1000 * outcomes, 0, 0)["crop"]
    assert draws.min() == 0
    assert draws.unique(dim=0, return_counts=True)[1].tolist() == pytest.approx([1000] * outcomes, rel=0.15)


@pytest.mark.parametrize("padding", [-1, 1.5, True])
def test_bad_padding_names_its_key(padding):
    with pytest.raises(InputError, match=r"data\.crop_padding"):
        Augment(padding)


@pytest.mark.parametrize("images", [IMAGES[0], IMAGES, IMAGES.unflatten(0, (4, 10))])
def test_preprocessing_equals_torchvisions(images):
    expected = TF.normalize(TF.convert_image_dtype(images), PREPROCESS.mean, PREPROCESS.std)
    torch.testing.assert_close(PREPROCESS(images), expected)


@pytest.mark.parametrize("images", [IMAGES / 255, IMAGES[:, :1], IMAGES[0, 0]])
def test_preprocessing_refuses_floats_and_other_channel_counts(images):
    with pytest.raises(InputError, match=r"uint8 .* \[\.\.\., 3, H, W\]"):
        PREPROCESS(images)
