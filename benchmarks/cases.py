"""What is measured, and who takes part. It imports no ``snn``, since a worker may get that of another checkout."""

from dataclasses import dataclass

OURS = "snn"
PEERS = ("loop", "compiled", "SpikingJelly", "snnTorch")
OTHER_PEERS = ("compiled-whole", "memopt", "JAX")
PACKAGES = {"SpikingJelly": "spikingjelly", "memopt": "spikingjelly", "snnTorch": "snntorch", "JAX": "jax"}
RULES = ("truncated", "sltt", "ottt", "rate")
VARIANTS = ("recompute", "own-forward", "alif", "ilif", *RULES)
"""Of our VGG9. Like other checkouts, they are timed beside ours and are no peers."""

TITLES = {
    "conv": "Convolutions with biases, `nn.BatchNorm2d` and max pooling, in `snn.Sequential`",
    "own-forward": "The same layers in your own `forward`",
    "events": "Such layers on sparse event frames",
    "dense": "Dense layers on sparse spikes",
    "sew": "`sew_resnet18`",
    "small": "A small network",
    "noise": "A neuron that draws noise in its step",
    "stream": "Inference by `scan`, one step at a time",
    "vgg4": "VGG9-BNTT",
    "vgg25": "VGG9-BNTT",
    "spikformer": "`spikformer`",
    "qkformer": "`qkformer`",
    "spike-driven": "`spike_driven_transformer`",
    "delays": "Learnable delays",
    "conv1d": "1-d convolutions",
    "conv-recurrent": "Convolutional recurrence",
    "adaptive": "A user's adaptive neuron",
    "recurrent": "Recurrent layers of that neuron",
    "long": "A recurrent LIF layer on long sequences",
    **{rule: f"`rule={rule}`" for rule in RULES},
    "eval": "Evaluation of a convolutional network",
    "vgg-eval": "Evaluation of VGG9-BNTT",
}


@dataclass(frozen=True)
class Case:
    kind: str
    seed: int = 0
    precision: str = "fp32"
    device: str = "cpu"
    batch: int | None = None
    """In place of the one that is drawn."""
    tiny: bool = False
    graphs: bool = False
    """Whether each contender's step is replayed as a CUDA graph, so that the card waits for no Python."""

    def takes(self, name: str) -> bool:
        """A library takes part where it has the neuron and can run the rule. Otherwise it would be the loop again."""
        if name in VARIANTS or name == "memopt":
            return self.kind in ("vgg4", "vgg25")
        if name == "JAX":
            return self.kind in ("adaptive", "recurrent") and self.precision == "fp32"
        if name == "compiled-whole":
            return self.kind not in RULES
        return name not in PACKAGES or self.kind not in ("adaptive", "recurrent", "rate")
