"""What is measured, and who takes part."""

from dataclasses import dataclass, replace
from typing import Literal

Kind = Literal["train", "infer", "alif", "integer", "containers", "adaptive", "recurrent"]
Group = Literal["ours", "PyTorch", "JAX", "saving"]


@dataclass(frozen=True)
class Contender:
    name: str
    group: Group
    """Ours are set against the best of another group. ``saving`` trades time for memory, as ``recompute`` does."""
    package: str = "torch"
    mallocs: tuple[bool, ...] = (False, True)
    """Whether malloc is tuned. Where both are tried, the faster goes on."""


SNN = Contender("snn", "ours", mallocs=(False,))
COMMAND_LINE = Contender("snn, command line", "ours", mallocs=(True,))
RECOMPUTE = Contender("snn, recompute", "ours", mallocs=(False,))
ALIF = Contender("snn, ALIF", "ours", mallocs=(False,))
ALIF_COMMAND_LINE = Contender("snn, ALIF, command line", "ours", mallocs=(True,))
INTEGER = Contender("snn, ILIF at T=1", "ours", mallocs=(False,))
CONTAINERS = tuple(
    Contender(name, "ours", mallocs=(False,))
    for name in ("`snn.Sequential`", "`nn.Sequential`, given to the trainer", "A `forward` of your own")
)
PYTORCH = (
    Contender("plain PyTorch", "PyTorch"),
    Contender("torch.compile", "PyTorch"),
    Contender("SpikingJelly", "PyTorch", "spikingjelly"),
    Contender("snnTorch", "PyTorch", "snntorch"),
    Contender("Norse", "PyTorch", "norse"),
)
FLEXSN = Contender("SpikingJelly, FlexSN", "PyTorch", "spikingjelly")
MEMOPT = Contender("SpikingJelly, memopt", "saving", "spikingjelly")
JAX = Contender("JAX", "JAX", "jax")
JAX_CHECKPOINT = Contender("JAX, checkpoint", "JAX", "jax")


@dataclass(frozen=True)
class Case:
    name: str
    kind: Kind
    timesteps: int
    batch: int
    width: float
    """The factor on VGG9's channels, or the neurons in a layer over a long sequence."""
    rounds: int
    """The turns of each contender that the figures come from."""
    heats: int = 2
    """The turns before those, which choose each peer's malloc and the finalists."""
    finalists: int = len(PYTORCH)
    """The most peers of one group that stay after the heats."""
    precision: str = "fp32"
    device: str = "cpu"

    @property
    def is_vgg(self) -> bool:
        return self.kind not in ("adaptive", "recurrent")

    @property
    def title(self) -> str:
        subject = {
            "train": "VGG9-BNTT training",
            "infer": "VGG9-BNTT inference",
            "alif": "VGG9-BNTT, ALIF against LIF",
            "integer": "VGG9-BNTT, ILIF at T=1 against LIF",
            "containers": "VGG9-BNTT in each container",
            "adaptive": f"A user's adaptive neuron, {self.width:g} wide",
            "recurrent": f"A recurrent adaptive net, 2 layers of {self.width:g}",
        }[self.kind]
        return f"{subject}, T={self.timesteps:,}, batch {self.batch}, {self.precision}"

    @property
    def contenders(self) -> tuple[Contender, ...]:
        flexsn = (FLEXSN,) if self.device != "cpu" else ()  # It has kernels only for CUDA.
        everyone: dict[Kind, tuple[Contender, ...]] = {
            "train": (SNN, COMMAND_LINE, RECOMPUTE, *PYTORCH, MEMOPT),
            "infer": (SNN, COMMAND_LINE, *PYTORCH),
            "alif": (SNN, COMMAND_LINE, ALIF, ALIF_COMMAND_LINE),
            "integer": (SNN, INTEGER),
            "containers": (SNN, *CONTAINERS),
            "adaptive": (SNN, COMMAND_LINE, *PYTORCH, *flexsn, JAX, JAX_CHECKPOINT),
            "recurrent": (SNN, COMMAND_LINE, *PYTORCH, JAX, JAX_CHECKPOINT),
        }
        if self.device == "cpu":
            return everyone[self.kind]
        # On a card, malloc holds no tensors.
        return tuple(replace(one, mallocs=(False,)) for one in everyone[self.kind] if False in one.mallocs)


CASES = (
    Case("adaptive", "adaptive", 250, 64, 256, rounds=12),
    Case("recurrent32", "recurrent", 1000, 64, 32, rounds=10),
    Case("recurrent128", "recurrent", 1000, 64, 128, rounds=10),
    Case("alif", "alif", 4, 64, 1, rounds=10, heats=1),
    Case("train4", "train", 4, 64, 1, rounds=10),
    # A peer's step takes seconds here, and with the tuned malloc it holds gigabytes while it waits.
    Case("train25", "train", 25, 32, 1, rounds=6, heats=1, finalists=2),
    Case("infer", "infer", 4, 64, 1, rounds=12),
)
