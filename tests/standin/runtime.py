"""Making ``torch.cuda`` answer for the stand-in. There is no way back, so it takes a process of its own."""

import functools
import importlib
import os
from types import SimpleNamespace
from typing import Any

import torch

from tests.standin import kernels
from tests.standin.card import Card
from tests.standin.generators import Generator
from tests.standin.graphs import graphs
from tests.standin.library import build, current_device, exchange_device
from tests.standin.streams import index_of, streams

_MEMORY = 16 << 30


@functools.cache
def install() -> Card:
    """Call it before snn is imported. It raises ``Unavailable`` where the stand-in cannot be built."""
    library, compiles = build(), os.environ.get("STANDIN_COMPILE") == "1"
    os.environ["TRITON_INTERPRET"] = "0" if compiles else "1"  # Triton reads it as it defines its own functions.
    importlib.import_module("torch._dynamo")  # before CUDA seems to be there
    torch.ops.load_library(library)
    card = Card()
    basics = {"_lazy_init": lambda: None, "device_count": lambda: 2, "current_device": current_device}
    vars(torch.cuda.random).update(basics)
    vars(torch.cuda).update(basics | _devices(card) | streams(card) | graphs(card))
    vars(torch.cuda).update(_standin_kernels=kernels.register(card))  # They last as long as this reference.
    vars(torch).update(Generator=Generator)
    for name in ("synchronize", "current_stream"):  # Dynamo refuses one function under two names.
        setattr(torch.accelerator, name, functools.partial(getattr(torch.cuda, name)))
    torch.UntypedStorage.clone = _clone  # type: ignore[method-assign, assignment]
    importlib.import_module("tests.standin.interpreter").interpret_triton(card, compiles)
    return card


def _devices(card: Card) -> dict[str, Any]:
    major, minor = map(int, os.environ.get("STANDIN_SM", "9.0").split("."))
    properties = SimpleNamespace(name="Stand-in", major=major, minor=minor, total_memory=_MEMORY)
    return {
        "_initialized": True,
        "is_available": lambda: True,
        "set_device": lambda device: exchange_device(index_of(device)),
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": functools.partial(exchange_device),
        "get_device_properties": lambda device=None: properties,
        "default_generators": (Generator("cuda:0"), Generator("cuda:1")),
        "mem_get_info": lambda device=None: (int(os.environ.get("STANDIN_FREE", _MEMORY)), _MEMORY),
        "reset_peak_memory_stats": lambda device=None: None,
        "memory_allocated": lambda device=None: 0,  # It keeps no account of memory.
        "memory_reserved": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: card.sync(f"synchronize cuda:{index_of(device)}"),
        "get_sync_debug_mode": lambda: "error" if card.refuses_syncs else "default",
        "set_sync_debug_mode": lambda mode: setattr(card, "refuses_syncs", mode == "error"),
    }


def _clone(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """For ``copy.deepcopy``, which would ask CUDA's own allocator."""
    flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, [storage.nbytes()], [1])
    return flat.clone().untyped_storage()
