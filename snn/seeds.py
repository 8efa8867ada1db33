"""Independent random streams from one seed."""

import hashlib
from contextlib import AbstractContextManager

import torch


def derive_seed(seed: int, *labels: int | str) -> int:
    """The seed of the stream that ``labels`` name, such as ``("order", epoch)``.

    A stream depends on nothing drawn before it, so a resumed run needs no generator state,
    and a change to one stream leaves the others paired across the cells of a sweep.
    """
    digest = hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def seeded_generator(seed: int, *labels: int | str) -> torch.Generator:
    """A generator on the CPU, at the start of the stream that ``labels`` name."""
    return torch.Generator().manual_seed(derive_seed(seed, *labels))


def fork_rng(device: torch.device) -> AbstractContextManager[None]:
    """Rewind PyTorch's generator afterwards, so that the next pass gets the same noise from a random encoder."""
    if device.type == "cpu":
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)
