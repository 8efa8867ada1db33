"""MNIST (LeCun et al., 1998)."""

from pathlib import Path

from snn.data.dataset import Dataset, Preprocess
from snn.data.io.idx import find_folder, read_folder
from snn.registry import register

URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
MD5 = {  # of each file's .gz
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
PREPROCESS = Preprocess(mean=(0.1307,), std=(0.3081,))


@register("data", "mnist")
def load_mnist(root: Path) -> Dataset:
    return read_folder(find_folder(root, "MNIST", "mnist", URL, MD5), tuple("0123456789"), PREPROCESS)
