"""The one neuron that the linear families become in whole numbers."""

from torch import Tensor

from snn.neurons.base import Reset
from snn.neurons.step import StepNeuron
from snn.ops.fixed_point import LARGEST_STATE, decayed, saturated
from snn.ops.reference import Variables
from snn.surrogate import Surrogate, Triangle, spike


class IntegerLIF(StepNeuron):
    """With ``D(v, d) = trunc(v · d / 4096)``, and with ``i``, ``h``, ``u`` and ``w`` saturating at ±2²³:

    ```
    i = D(i, current_decay) + x + late_bias  with no late_bias at the first step
    h = D(u, decay) + i - w                  w counts here if there is a coupling,
    s = 1 if h + head_start - w > θ else 0   and here if there is none
    u = h - θ · s                            or another reset
    w = D(w, adaptation_decay) + D(u, coupling) + jump · s
    ```

    Each value is whole, with the shape ``[]``, ``[C]`` or ``[T, C]``. A term is left out if its value is ``None``.
    ``width`` is that of the surrogate.
    """

    spike_range = (0, 1)

    def __init__(
        self,
        threshold: Tensor,
        decay: Tensor,
        width: Tensor,
        *,
        current_decay: Tensor | None = None,
        adaptation_decay: Tensor | None = None,
        coupling: Tensor | None = None,
        jump: Tensor | None = None,
        head_start: Tensor | None = None,
        late_bias: Tensor | None = None,
        reset: Reset = "soft",
        surrogate: Surrogate = Triangle(),
        detach_reset: bool = True,
        inclusive: bool = False,
    ) -> None:
        steps, channels = (None, None, *threshold.shape)[-2:]
        super().__init__(
            reset=reset,
            learn_threshold=False,
            channels=channels,
            surrogate=surrogate,
            min_threshold=-float(LARGEST_STATE),
            detach_reset=detach_reset,
            inclusive=inclusive,
            threshold_steps=steps,
        )
        self.threshold, self.variables = threshold.clone(), 1 + (current_decay is not None) + (jump is not None)
        self.register_buffer("leak", self.leak, persistent=False)  # The decay stands for it.
        values = {"decay": decay, "current_decay": current_decay, "adaptation_decay": adaptation_decay, "jump": jump}
        values |= {"coupling": coupling, "head_start": head_start, "late_bias": late_bias, "width": width}
        for name, value in values.items():
            if value is not None:
                self.declare(name, value, "TC"[2 - value.dim() :], learn=False)  # type: ignore[arg-type]

    def step(  # type: ignore[override]
        self, x: Tensor, state: Variables, threshold: Tensor, **values: Tensor
    ) -> tuple[Tensor, Tensor, Variables]:
        kept, adaptation, later = decayed(state[0], values["decay"]), state[-1], []
        if "current_decay" in values:
            current = decayed(x := saturated(state[1] + x), values["current_decay"])
            later.append(saturated(current + values["late_bias"]) if "late_bias" in values else current)
        seen = charge = saturated((kept - adaptation if "coupling" in values else kept) + x)
        if "head_start" in values:
            seen = charge + values["head_start"]
        elif "jump" in values and "coupling" not in values:
            seen = charge - adaptation
        distance = seen - threshold
        # The width changes no sign. Without gradients the program is thus free of fractions.
        distance = distance / values["width"] if distance.requires_grad else distance
        spikes = spike(distance, self.surrogate, inclusive=self.inclusive)
        membrane = saturated(self.discharge(charge, spikes, threshold))
        if "jump" in values:
            adaptation = decayed(adaptation, values["adaptation_decay"])
            if "coupling" in values:
                adaptation = adaptation + decayed(membrane, values["coupling"])
            later.append(saturated(adaptation + values["jump"] * spikes))
        return spikes, charge, (membrane, *later)
