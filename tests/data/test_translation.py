import pytest
import torch
from PIL import Image

from snn.data.dataset import Preprocess
from snn.data.images import to_pixels, translation

CPU = torch.device("cpu")


def preprocess(channels, **fields):
    return Preprocess(tuple(torch.rand(channels).tolist()), tuple((0.5 + torch.rand(channels)).tolist()), **fields)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("shape", [(3, 12, 10), (1, 12, 10), (3, 20, 24), (1, 5, 6), (3, 6, 5)])
def test_an_image_becomes_what_pillow_makes_of_it(channels, shape):
    images = torch.randint(256, (4, channels, 12, 10), dtype=torch.uint8)
    given, wanted = preprocess(channels), preprocess(shape[0])
    files = [Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()) for image in images]
    expected = wanted(torch.stack([to_pixels(file, shape) for file in files]))
    rounding = 1e-5 if images.shape[1:] == shape else 1.5 / 255 / min(wanted.std)  # Pillow rounds up to three times.
    torch.testing.assert_close(translation(given, wanted, shape, CPU)(given(images)), expected, atol=rounding, rtol=0)


def test_sequences_are_normalised_anew_and_only_where_the_two_differ():
    x, (given, wanted) = torch.randn(5, 2, 3), (preprocess(3, pixels=False, axes=0) for _ in range(2))
    torch.testing.assert_close(translation(given, wanted, (3,), CPU)(given(x.clone())), wanted(x.clone()))
    assert translation(given, given, (3,), CPU)(x) is x
