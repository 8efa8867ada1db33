"""FashionMNIST (Xiao, Rasul and Vollgraf, 2017), and the sample of it that ships in the package."""

from dataclasses import replace
from pathlib import Path

from snn.data.dataset import Dataset, Preprocess
from snn.data.io.idx import find_folder, read_folder
from snn.registry import register

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
MD5 = {  # of each file's .gz
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}
CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
PREPROCESS = Preprocess(mean=(0.2860,), std=(0.3530,))  # of the full training set
SAMPLE = Path(__file__).parents[1] / "fashion_sample"


@register("data", "fashion_sample")
def load_fashion_sample(root: Path) -> Dataset:
    """The sample lies in the package, so ``root`` is ignored."""
    note = "fashion_sample is a sample of FashionMNIST: 3,000 training and 1,000 test images, of 60,000 and 10,000."
    return replace(read_folder(SAMPLE, CLASSES, PREPROCESS), note=note)


@register("data", "fashion_mnist")
def load_fashion_mnist(root: Path) -> Dataset:
    return read_folder(find_folder(root, "FashionMNIST", "fashion-mnist", URL, MD5), CLASSES, PREPROCESS)
