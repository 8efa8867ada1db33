"""Images as pixels: decoding files, their bit depth, datasets of them, and the shape that a model takes.

Training and prediction both come through here, so that they see the same.
"""

import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from snn.data.arrays import label_fields, refuse_packed
from snn.data.dataset import Dataset, Preprocess, Split, Stream, evenly_spaced, materialize
from snn.data.splits import marks
from snn.data.splits.making import SPLITS, assembled, check_test_fraction
from snn.errors import InputError, check_count

DEPTHS = (8, 10, 12, 14, 16)
_DIM = 4  # An image that leaves this many of the upper bits empty keeps 16 levels at most.
MAX_PIXELS = 150_000_000  # above the photos of a 108-megapixel camera
MAX_NATIVE_SIDE = 96  # Larger images are scaled down unless a size is given: a net for photos would not fit in memory.
DEFAULT_SIDE = 64
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")
MODES = {1: "L", 3: "RGB"}
_LUMA = (0.299, 0.587, 0.114)  # ITU-R 601, by which Pillow makes grey of colour

ImageSize = int | tuple[int, int] | None
Depth = tuple[int, bool]
"""The first of ``DEPTHS`` that holds an image's brightest pixel, and whether the image is grey."""


def measure(image: Image.Image) -> Depth | None:
    """None for an image of 8 bits, which is not decoded, and for a blank one."""
    grey = image.mode.startswith("I")
    # Of 16-bit colour, Pillow keeps the upper bytes. Only its plan for decoding tells that there were more.
    if not grey and not re.search(";16[BLN]", str(getattr(image, "tile", ""))):
        return None
    values = np.asarray(image) if grey else np.asarray(image.convert("RGB"), np.uint16) << 8 | 0xFF
    if values.min() < 0 or values.max() > 0xFFFF:
        raise ValueError("its pixels are negative, or need more than 16 bits")
    return (next(bits for bits in DEPTHS if values.max() < 1 << bits), grey) if values.any() else None


def choose_bits(depths: Mapping[str, Depth], trained: int | None = None) -> int | None:
    """One scale for all the grey images, so that a dark one stays dark: a model's own, or else the brightest's."""
    colour = {name: bits for name, (bits, is_grey) in depths.items() if not is_grey}
    if colour and max(colour.values()) <= 16 - _DIM:
        raise InputError(
            f"{next(iter(colour))} has 16-bit colour or alpha, of which only the upper 8 bits can be read, and it "
            f"uses {max(colour.values())} bits at most: save it with 8 bits, or scale it to the full range."
        )
    grey = {name: bits for name, (bits, is_grey) in depths.items() if is_grey}
    if (bits := trained or max(grey.values(), default=None)) is None:
        return None
    if over := [name for name in grey if grey[name] > bits]:
        raise InputError(f"{over[0]} uses {grey[over[0]]} bits, but the model was trained on {bits}: scale it to that.")
    return bits


def refuse_dim(dataset: Dataset) -> None:
    """For a new run. A few dark images are ordinary, but one bright image must not cost most their contrast."""
    if dataset.preprocess.bits is None:
        return
    probes = materialize(dataset.train.inputs[evenly_spaced(len(dataset.train), 64)]).flatten(1).amax(1)
    if (probes < 1 << _DIM).float().mean() > 0.5 and dataset.preprocess.bits > 8:
        raise InputError(
            f"Most images would keep 16 grey levels or fewer. {dataset.note} Scale all to one range, or clip what is "
            "too bright, as hot pixels are, or save them with 8 bits."
        )


def read_image(path: Path, shape: tuple[int, int, int], bits: int | None = None) -> Tensor:
    """One file for a model that was trained on deep images of ``bits``, or on none."""
    depth = depth_of(path)
    return decode(path, shape, choose_bits({str(path): depth} if depth else {}, bits))


def depth_of(path: Path) -> Depth | None:
    if path.suffix.lower() in (".jpg", ".jpeg"):  # Never deep, and a million photos take long to open.
        return None
    with open_image(path) as image:
        return measure(image)


def decode(path: Path, shape: tuple[int, int, int], bits: int | None) -> Tensor:
    """uint8 ``[C, H, W]``: upright, grey or RGB, and stretched to ``shape`` if it has another size."""
    with open_image(path) as image:
        side = 4 * max(shape[1:])
        image.draft(None, (side, side))  # A large JPEG decodes far faster at a fraction of its size.
        return to_pixels(image, shape, bits)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """The file with only its header read. What goes wrong while it is decoded names the file too."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F":
                raise InputError(f"{path} has floating-point pixels, of no known range: save it with 8 or 16 bits.")
            yield image
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit: scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not a JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF or PPM image: convert it.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:  # Pillow's decoders raise all of these
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the image {path} ({cause}): give a whole copy, or leave it out.") from None


def to_pixels(image: Image.Image, shape: tuple[int, int, int], bits: int | None = None) -> Tensor:
    channels, height, width = shape
    if channels not in MODES:
        raise InputError(f"An image has 1 or 3 channels, so it cannot become an input of shape {list(shape)}.")
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):  # Pillow's own conversion would clip deep grey at 255, and so turn it white.
        bits = bits or (depth[0] if (depth := measure(image)) else 8)
        image = Image.fromarray((np.asarray(image) >> bits - 8).astype(np.uint8))
    if image.has_transparency_data:  # The colour under a transparent pixel is arbitrary; a viewer shows white.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(MODES[channels]).resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image).reshape(height, width, channels)).permute(2, 0, 1).contiguous()


def from_samples(
    train: Any,
    test: Any = None,
    *,
    val: Any = None,
    groups: Any = None,
    classes: Sequence[str] | None = None,
    image_size: ImageSize = None,
    channels: int | None = None,
    test_fraction: float = 0.2,
) -> Dataset:
    """Build an image dataset for ``snn.fit`` from lists, or PyTorch datasets, of ``(image, label)`` pairs.

    Args:
        train: The training pairs. An image is a file's path or a PIL image, and a label is a class or the
            task's target. A mask or an image as the target is a path or a PIL image, and is resized with its input.
        test: The test pairs. Without them, ``test_fraction`` of each class is held out from ``train``.
        val: The validation pairs. Without them, ``data.val_fraction`` of ``train`` is held out.
        groups: For each sample its subject, scene or the like, as for ``from_arrays``.
        classes: The names of the labels 0, 1, 2 and so on.
        image_size: The side, or ``(H, W)``, to which images are resized. The default is their commonest size, or 64 if
            that has a side over 96 pixels.
        channels: 1 for grey, or 3 for colour. By default it follows the images.
        test_fraction: The fraction that is held out when there is no ``test``.

    Example:
        ```python
        from PIL import Image

        pairs = [(Image.new("L", (8, 8), shade), "dark" if shade < 128 else "light") for shade in range(0, 250, 10)]
        data = snn.data.from_samples(pairs, test_fraction=0.2)
        ```
    """
    check_test_fraction(test_fraction)
    sources = {name: source for name, source in zip(SPLITS, (train, val, test), strict=True) if source is not None}
    shape = cache(partial(_choose_shape, train, image_size, channels))  # once a sample is known to be an image
    scans = {name: _scan(source, name, shape) for name, source in sources.items()}
    labels, names = label_fields({name: scan.labels for name, scan in scans.items()}, classes)
    known_by = np.array([[mark] for scan in scans.values() for mark in scan.marks], np.int64)
    depths = {name: depth for scan in scans.values() for name, depth in scan.depths.items()}

    def read_at(bits: int | None) -> Dataset:
        parts = {
            name: Split(_stream(sources[name], shape(), scans[name].identity, bits), **labels[name]) for name in sources
        }
        deepest = max(depths, key=depths.__getitem__, default="")
        deep = f", and those of over 8 bits as {bits}-bit; {deepest} uses {depths[deepest][0]} bits" if bits else ""
        note = f"Images are read as {' x '.join(map(str, shape()))} (channels, height, width){deep}."
        dataset = assembled(parts, names, test_fraction, groups, known_by).measured(pixels=True, bits=bits)
        return dataset.noted(note, names=None if parts["train"].y is None else classes)

    dataset = read_at(choose_bits(depths))
    if dataset.preprocess.bits is None:
        return dataset
    return replace(dataset, reread=lambda trained: read_at(choose_bits(depths, trained.bits)))


def pairs(source: Any) -> Iterator[tuple[Any, Any]]:
    refuse_packed("A split", source)
    if hasattr(source, "columns"):
        raise InputError("A split is a table with no labels beside it: give (x_train, y_train), (x_test, y_test).")
    if not hasattr(source, "__len__") or not hasattr(source, "__getitem__") or len(source) == 0:
        raise InputError(f"A split is an empty or unindexed {type(source).__name__}: give a list or a PyTorch dataset.")
    for index in range(len(source)):
        item = source[index]
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise InputError(f"Sample {index} is a {type(item).__name__}: give each as a pair, or splits as (x, y).")
        yield item[0], item[1]


class _Scan(NamedTuple):
    labels: list[Any]
    marks: list[int]
    identity: int
    """A checksum of the files' names and sizes."""
    depths: dict[str, Depth]
    """Of the images that have over 8 bits."""


def _scan(source: Any, split: str, shape: Callable[[], tuple[int, int, int]]) -> _Scan:
    labels, known_by, identity, depths = [], [], 0, {}
    for index, (image, label) in enumerate(pairs(source)):
        if isinstance(image, str | os.PathLike):
            identity = zlib.crc32(ascii((Path(image).name, Path(image).stat().st_size)).encode(), identity)
            name, depth, mark = str(image), depth_of(Path(image)), marks.of_file(image)
        elif isinstance(image, Image.Image):
            pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)  # so that an array of them has the same mark
            name, depth, mark = f"{split} image {index}", measure(image), marks.mark(pixels)
        else:
            raise InputError(f"An input is a {type(image).__name__}, not a path or a PIL image: use from_arrays.")
        if depth:
            depths[name] = depth
        labels.append(_target(label, shape()))
        known_by.append(mark)
    again = zip(labels[: 32 * (np.ndim(labels[0]) > 1)], pairs(source), strict=False)
    if any(not np.array_equal(own, _target(other, shape()), equal_nan=True) for own, (_, other) in again):
        raise InputError(
            "The dataset gives another mask each time that a sample is read, but masks are read only once. Remove its "
            "random transforms, and augment with data.crop_padding and data.flip, which move a mask with its image."
        )
    return _Scan(labels, known_by, identity, depths)


def _target(label: Any, shape: tuple[int, int, int]) -> Any:
    """One that is a picture gets the inputs' size. Its values may be classes, so none are blended."""
    names_a_file = isinstance(label, str) and re.search(r"(?i)\.(png|jpe?g|tiff?|bmp|gif)$", label)
    if not (isinstance(label, Image.Image | os.PathLike) or (names_a_file and Path(label).is_file())):
        return label
    with nullcontext(label) if isinstance(label, Image.Image) else open_image(Path(label)) as image:
        return np.asarray((ImageOps.exif_transpose(image) or image).resize(shape[:0:-1], Image.Resampling.NEAREST))


def _stream(source: Any, shape: tuple[int, int, int], identity: int, bits: int | None) -> Stream:
    def read(index: int) -> Tensor:
        image = source[index][0]
        return to_pixels(image, shape, bits) if isinstance(image, Image.Image) else decode(Path(image), shape, bits)

    ids, listed = torch.arange(len(source), device="cpu"), isinstance(source, list)
    return Stream(read, ids, shape, torch.uint8, identity, threaded=listed, ahead=listed)


def _choose_shape(source: Any, image_size: ImageSize, channels: int | None) -> tuple[int, int, int]:
    """What was given, or else what 64 of the images suggest: their commonest size, and grey if all of them are."""
    if channels not in (None, 1, 3):
        raise InputError(f"data.channels={channels} is out of range: give 1 for grey or 3 for colour.")
    sizes: Counter[tuple[int, int]] = Counter()
    coloured = False
    for index in evenly_spaced(len(source), 64).tolist() if image_size is None or channels is None else ():
        item = source[index][0]
        with nullcontext(item) if isinstance(item, Image.Image) else open_image(Path(item)) as image:
            upright = ImageOps.exif_transpose(image) or image
            sizes[upright.height, upright.width] += 1
            pixels = to_pixels(upright, (3, DEFAULT_SIDE, DEFAULT_SIDE))
            coloured |= bool((pixels != pixels[0]).any())
    if image_size is None:
        [(common, _)] = sizes.most_common(1)
        image_size = common if max(common) <= MAX_NATIVE_SIDE else DEFAULT_SIDE
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    for side in (height, width):
        check_count("data.image_size", side)
    return channels or (3 if coloured else 1), height, width


def with_image_shape(dataset: Dataset, shape: tuple[int, int, int]) -> Dataset:
    """Each image becomes what ``snn predict`` would make of it as a file."""
    if all(map(_is_of_to_tensor, dataset.splits)):
        dataset = dataset.map(lambda split: replace(split, inputs=(materialize(split.inputs) * 255).round().byte()))
        dataset = dataset.noted("Its numbers from 0 to 1 are read as 8-bit pixels.").measured(pixels=True)
    if dataset.input_shape == shape:
        return dataset
    if not dataset.preprocess.pixels or not {dataset.input_shape[0], shape[0]} <= MODES.keys():
        raise InputError(
            f"The samples are {list(dataset.input_shape)}, and cannot be brought to image_shape={list(shape)}: that "
            "takes 8-bit images, grey or in colour. Give data of that shape, or as uint8, or from 0 to 1."
        )
    before, after = (" x ".join(map(str, sizes)) for sizes in (dataset.input_shape, shape))
    note = f"The images are brought from {before} to {after} (channels, height, width)."
    return dataset.map(lambda split: _resized(split, shape)).noted(note).measured()


def _is_of_to_tensor(split: Split) -> bool:
    """Whether it holds images as torchvision's ``ToTensor`` leaves them."""
    x, shape = split.inputs, split.input_shape
    images = not split.sequence and len(shape) == 3 and shape[0] in MODES
    return images and isinstance(x, Tensor) and x.is_floating_point() and bool(x.min() >= 0 and x.max() <= 1)


def _resized(split: Split, shape: tuple[int, int, int]) -> Split:
    source = split.inputs
    if isinstance(source, Tensor):
        source = Stream(source.__getitem__, torch.arange(len(split), device="cpu"), shape, torch.uint8, ahead=True)

    def read(index: int) -> Tensor:
        return to_pixels(Image.fromarray(source.read(index).permute(1, 2, 0).squeeze(2).numpy()), shape)

    return replace(split, inputs=replace(source, read=read, sample_shape=shape))


def translation(
    given: Preprocess, wanted: Preprocess, shape: Sequence[int], device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Undo ``given``, bring images to the channels and the size ``shape``, and normalise them as ``wanted`` does."""
    (mean, std), (new_mean, new_std) = given.constants(device), wanted.constants(device)
    luma = torch.tensor(_LUMA, dtype=torch.float32, device=device).view(3, 1, 1)

    def translate(inputs: Tensor) -> Tensor:
        if given == wanted and inputs.shape[-len(shape) :] == tuple(shape):
            return inputs
        x = inputs * std + mean
        if len(given.mean) > len(wanted.mean):  # The other way round, grey broadcasts to three channels below.
            x = (x * luma).sum(-3, keepdim=True)
        if given.pixels and x.shape[-2:] != tuple(shape[1:]):
            x = F.interpolate(x, tuple(shape[1:]), mode="bilinear", antialias=True)
        return (x - new_mean) / new_std

    return translate
