"""Targets for every task, derived from Fashion-MNIST."""

import numpy as np


def derive(kind, images, labels):
    """``x`` and ``y``, from uint8 images ``[N, 28, 28]`` and their classes."""
    if kind == "horizons":  # From the upper rows, as a sequence, to the next four.
        return images[:, :16].astype(np.float32), images[:, 16:20]
    if kind == "image":  # Denoising.
        noise = np.random.default_rng(len(images)).normal(0, 60, images.shape)
        return (images + noise).clip(0, 255).astype(np.uint8)[:, None], images
    images, labels = images[: len(images) // 2 * 2], labels[: len(images) // 2 * 2]
    pairs = np.concatenate([images[::2], images[1::2]], 2)[:, None]
    if kind == "multilabel":
        return pairs, np.eye(10, dtype=bool)[labels[::2]] | np.eye(10, dtype=bool)[labels[1::2]]
    # The background is 0, and a garment's faint pixels have no label.
    masks = np.where(images > 24, labels[:, None, None] + 1, np.where(images > 0, 255, 0)).astype(np.uint8)
    return pairs, np.concatenate([masks[::2], masks[1::2]], 2)


def arrays(kind, dataset, count=None, tested=None):
    found = {}
    for name, split, most in (("train", dataset.train, count), ("test", dataset.test, tested)):
        order = np.random.default_rng(0).permutation(len(split))[:most]
        found[f"x_{name}"], found[f"y_{name}"] = derive(
            kind, split.inputs.numpy()[order, 0], split.labels.numpy()[order]
        )
    return found
