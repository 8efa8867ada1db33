"""Spike-timing-dependent plasticity: for the user's own loop, and as a learning rule beside gradients."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from snn.errors import InputError, check_positive, check_range
from snn.layers.integrator import LatestSpike, LeakyIntegrator
from snn.layers.introspection import evaluating
from snn.layers.padding import Lengths, masked, mean_over_steps, valid_steps
from snn.layers.passes import is_recomputing
from snn.layers.synapses import PlainSynapse, synapses
from snn.learning.base import Learner, LearningRule
from snn.models import Network
from snn.neurons.base import neuron_layers
from snn.neurons.calls import Calls, module_name
from snn.neurons.recording import kind_of
from snn.neurons.recurrent import Recurrent
from snn.registry import register
from snn.surrogate import working_dtype

_log = logging.getLogger(__name__)


@dataclass(kw_only=True)
class STDP:
    """Spike-timing-dependent plasticity (STDP), with the weights fixed through a sequence. It holds no state.

    ```
    x[t] = exp(-1 / tau_pre) · x[t-1] + pre[t]        y[t] = exp(-1 / tau_post) · y[t-1] + post[t]
    ΔW[t] = (a_plus + triplet_plus · y') · post[t] · x[t]ᵀ - y[t] · ((a_minus + triplet_minus · x') · pre[t])ᵀ
    ```

    Args:
        a_plus: The potentiation by one pair of spikes at the same step, which also depresses by ``a_minus``.
        tau_pre: The time constant of the presynaptic trace, in steps, and ``tau_post`` that of the postsynaptic one.
        triplet_plus: With ``triplet_minus``, the amplitudes of the triplet rule (Pfister and Gerstner, 2006). ``x'``
            and ``y'`` are traces of ``tau_pre_slow`` and ``tau_post_slow``, before the step's spikes are added.
        nearest: Whether a spike sets its traces, so that only the nearest spike counts. Otherwise it adds to them.
        bounds: ``(low, high)``, to which ``apply`` clips the weights. By default there are none.
        mu: Soft bounds: potentiation is scaled by ``(high - w)^mu``, and depression by ``(w - low)^mu``. 0 is additive.
        tau_eligibility: If given, a reward multiplies the trace ``e[t] = exp(-1 / τ) · e[t-1] + ΔW[t]``, not ``ΔW[t]``.

    Example:
        ```python
        synapse, neuron, stdp = nn.Linear(20, 16), snn.LIF(), snn.STDP(bounds=(-1, 1))
        pre = torch.rand(50, 8, 20).round()
        change = stdp.change(synapse, pre, neuron(synapse(pre)))  # [16, 20]
        stdp.apply(synapse, change / 8)
        ```
    """

    a_plus: float = 0.001
    a_minus: float = 0.001
    tau_pre: float = 20.0
    tau_post: float = 20.0
    triplet_plus: float = 0.0
    triplet_minus: float = 0.0
    tau_pre_slow: float = 100.0
    tau_post_slow: float = 100.0
    nearest: bool = False
    bounds: tuple[float, float] | None = None
    mu: float = 0.0
    tau_eligibility: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.startswith(("tau", "a_", "triplet")) and (name, value) != ("tau_eligibility", None):
                (check_positive if name.startswith("tau") else check_range)(name, value)
        check_range("mu", self.mu, 0)
        low, high = self.bounds if isinstance(self.bounds, Sequence) and len(self.bounds) == 2 else (0, 0)
        if (self.mu or self.bounds is not None) and not (low < high and (high - low < math.inf or not self.mu)):
            raise InputError(f"bounds={self.bounds} with mu={self.mu}: give a low and a high one, such as [-1,1].")

    def change(
        self, synapse: nn.Module, pre: Tensor, post: Tensor, *,
        reward: Tensor | float | None = None, lengths: Lengths | None = None, traces: dict[str, Tensor] | None = None,
    ) -> Tensor:  # fmt: skip
        """Return the change of the weights: the sum of ``ΔW`` over the steps, the samples and a filter's places.

        Args:
            synapse: An ``nn.Linear``, a convolution, or an ``snn.Recurrent``, whose feedback gets ``pre`` a step later.
            pre: Its input ``[T, B, ...]``. A value other than 0 and 1 counts as that many spikes.
            post: The spikes of the neurons that it feeds, in the shape of its output.
            reward: A factor on each step's change: a number, ``[B]`` or ``[T, B]``.
            lengths: The lengths ``[B]`` of sequences that are padded at their ends.
            traces: For a sequence in pieces: a dict, empty at first, in which each call leaves them for the next.
        """
        layer, state = _weighted(synapse), {} if traces is None else traces
        weight = layer.weight.detach().to(working_dtype(layer.weight))
        pre, post = pre.detach().to(weight.dtype), post.detach().to(weight.dtype)
        if isinstance(synapse, Recurrent):
            pre, state["fired"] = torch.cat([state.get("fired", 0 * pre[:1]), pre[:-1]]), pre[-1:].clone()
            pre, post = (x.movedim(2, -1) if isinstance(layer, nn.Linear) else x for x in (pre, post))
        pre, gain = _padded(layer, pre, post), torch.as_tensor(1 if reward is None else reward, dtype=pre.dtype)
        if gain.shape not in ((), pre.shape[1:2], pre.shape[:2]) or (reward is None and self.tau_eligibility):
            found = "missing, and tau_eligibility needs it" if reward is None else list(gain.shape)
            raise InputError(f"reward is {found}: give a number, [B] or [T, B] = {list(pre.shape[:2])}.")
        gain = gain.detach().to(pre.device).expand(pre.shape[:2])
        if lengths is not None:
            valid = valid_steps(torch.as_tensor(lengths, device=pre.device), len(pre))
            pre, post, gain = masked(pre, valid), masked(post, valid), masked(gain, valid)
        x, y = self._trace("tau_pre", pre, state), self._trace("tau_post", post, state)
        post = self._with_triplets(post, self.a_plus, self.triplet_plus, "tau_post_slow", state)
        pre = self._with_triplets(pre, self.a_minus, self.triplet_minus, "tau_pre_slow", state)
        low, high = self.bounds or (0, 0)
        up, down = (room.clamp_min(0) ** self.mu for room in (high - weight, weight - low)) if self.mu else (1, 1)

        def total(gain: Tensor | None, rows: slice = slice(None)) -> Tensor:
            q, z = (t[:, rows] if gain is None else _times(gain, t[:, rows]) for t in (post, y))
            return up * _correlate(layer, x[:, rows], q) - down * _correlate(layer, pre[:, rows], z)

        if self.tau_eligibility is None:
            return total(None if reward is None else gain)
        # A step's change earns all later rewards, so only a stream needs each sample's eligibility of each weight.
        decay = math.exp(-1 / self.tau_eligibility)
        change = total(gain := LeakyIntegrator(decay)(gain.flip(0)).flip(0))
        if traces is not None:
            before = decay * traces.get("eligibility", weight.new_zeros(pre.shape[1], *weight.shape))
            left = decay ** torch.arange(len(pre)).to(weight).flip(0)[:, None]
            added = torch.stack([total(left, slice(n, n + 1)) for n in range(len(before))])
            change, traces["eligibility"] = change + _times(gain[0], before).sum(0), left[0] * before + added
        return change

    def apply(self, synapse: nn.Module, change: Tensor) -> None:
        """Add ``change`` to the weights in place, and clip them to the bounds."""
        if not isinstance(weight := _weighted(synapse).weight, nn.Parameter):
            raise InputError("STDP cannot change a weight that is computed: remove its pruning or parametrisation.")
        weight.detach().add_(change).clamp_(*(self.bounds or (-math.inf, math.inf)))

    def _trace(self, tau: str, spikes: Tensor, state: dict[str, Tensor]) -> Tensor:
        integrator = (LatestSpike if self.nearest else LeakyIntegrator)(math.exp(-1 / getattr(self, tau)))
        steps, state[tau] = integrator.scan(spikes, state.get(tau))
        return steps

    def _with_triplets(self, spikes: Tensor, pair: float, triplet: float, tau: str, state: dict[str, Tensor]) -> Tensor:
        if not triplet:
            return pair * spikes
        earlier = torch.cat([state.get(tau, 0 * spikes[0])[None], self._trace(tau, spikes, state)[:-1]])
        return (pair + triplet * math.exp(-1 / getattr(self, tau)) * earlier) * spikes


def _weighted(synapse: nn.Module) -> Any:
    if not isinstance(layer := synapse.feedback if isinstance(synapse, Recurrent) else synapse, PlainSynapse):
        raise InputError(f"STDP cannot train a {type(layer).__name__}: give an nn.Linear or a convolution itself.")
    return layer


def _times(factors: Tensor, x: Tensor) -> Tensor:
    return factors.view(*factors.shape, *[1] * (x.dim() - factors.dim())) * x


def _padded(layer: Any, pre: Tensor, post: Tensor) -> Tensor:
    """``pre`` with a convolution's padding, if ``post`` has the shape of the output."""
    given, outputs, weight = list(pre.shape), None, layer.weight
    if isinstance(layer, nn.Linear) and pre.dim() > 2 and given[-1] == weight.shape[1]:
        outputs = [*given[:-1], len(weight)]
    elif not isinstance(layer, nn.Linear) and pre.dim() == weight.dim() + 1 and given[2] == layer.in_channels:
        spans = [gap * (size - 1) for gap, size in zip(layer.dilation, layer.kernel_size, strict=True)]
        extra = {"same": spans, "valid": [0] * len(spans)}.get(layer.padding) or [2 * n for n in layer.padding]
        sides, mode = [side for n in extra[::-1] for side in (n // 2, n - n // 2)], layer.padding_mode
        pre = nn.functional.pad(pre.flatten(0, 1), sides, mode.replace("zeros", "constant")).unflatten(0, given[:2])
        sizes = [(n - span - 1) // step + 1 for n, span, step in zip(pre.shape[3:], spans, layer.stride, strict=True)]
        outputs = [*given[:2], len(weight), *sizes]
    if outputs != list(post.shape):
        raise InputError(f"pre is {given}, and post {[*post.shape]}: give the input and output [T, B, ...] of {layer}.")
    return pre


def _correlate(layer: Any, inputs: Tensor, outputs: Tensor) -> Tensor:
    """For each weight, the sum of its input times its output."""
    with torch.autocast(inputs.device.type, enabled=False):
        if isinstance(layer, nn.Linear):
            return outputs.flatten(0, -2).T @ inputs.flatten(0, -2)
        given = inputs.flatten(0, 1), layer.weight.shape, outputs.flatten(0, 1), layer.stride, 0
        return (conv1d_weight, conv2d_weight, conv3d_weight)[inputs.dim() - 4](*given, layer.dilation, layer.groups)


class _Link(NamedTuple):
    """From a synapse to one layer of neurons, which is one call of their module."""

    synapse: Any
    gets_spikes: bool = True
    batch_first: bool = False

    def sequence(self, x: Tensor, spikes: Tensor) -> Tensor:
        """The synapse's input or output, with the first two axes of its neurons' ``spikes``."""
        steps, batch, *rest = spikes.shape
        rest = [*rest[:-1], -1] if isinstance(self.synapse, nn.Linear) else [*x.shape[1:]]
        return x.reshape(batch, steps, *rest).transpose(0, 1) if self.batch_first else x.reshape(steps, batch, *rest)


def _find_links(model: Network) -> dict[tuple[str, str], _Link]:
    """By the names of synapse and layer, where each output has a spiking neuron. A trial's gradients show that."""
    links, latest = dict[tuple[str, str], _Link](), dict[str, tuple[Tensor, Any, bool]]()
    calls, fired, unlinked, unfit = Calls(), set[str](), set[str](), set[str]()

    def cut(name: str, synapse: nn.Module, args: Any, output: Tensor) -> Tensor:
        (unfit if name in unlinked else unlinked).add(name)  # Training keeps only its latest input.
        latest[name] = output.detach().requires_grad_(), synapse, bool(fired) or not args[0].frac().any()
        return latest[name][0].clone()

    def join(place: str, neuron: Any, args: Any, spikes: Tensor) -> Tensor:
        x, spiking, layer = args[0], kind_of(neuron) != "activations", calls.latest(place)
        noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        noise = noise * (noise.abs() > 0.7)  # Half of the places get none, whatever a norm spreads.
        for name, (output, synapse, gets_spikes) in latest.items() if x.requires_grad and spiking else ():
            (grad,) = torch.autograd.grad(x, output, noise, retain_graph=True, allow_unused=True)
            axes = slice(1 - synapse.weight.dim(), None)
            if grad is not None and grad.numel() == x.numel() and grad.shape[axes] == x.shape[axes]:
                for link in (_Link(synapse, gets_spikes, swapped) for swapped in (True, False)):
                    if link.sequence(grad, x)[noise == 0].norm() <= 0.4 * grad.norm():
                        links[name, layer] = link
                        unlinked.discard(name)
        if isinstance(neuron, Recurrent) and isinstance(neuron.feedback, PlainSynapse):
            links[f"{place}.feedback", layer] = _Link(neuron)
        fired.add(place)
        return spikes.detach()

    with ExitStack() as hooks, evaluating(model), torch.enable_grad(), calls.one_pass():
        for name, synapse in synapses(model).items():
            if isinstance(synapse, PlainSynapse):
                hooks.enter_context(synapse.register_forward_hook(partial(cut, name)))
        for name, neuron in neuron_layers(model).items():
            hooks.enter_context(calls.hook(name, neuron, lambda *_: None))
            hooks.enter_context(neuron.register_forward_hook(partial(join, name)))
        trial = torch.rand(*[model.timesteps] * bool(model.sequence), 2, *model.input_shape)
        model(trial.to(next(model.parameters(), trial)))
    return {key: link for key, link in links.items() if key[0] not in unfit or isinstance(link.synapse, Recurrent)}


@register("rule", "stdp")
@dataclass(kw_only=True)
class STDPRule(STDP, LearningRule):
    """STDP on ``layers``, by default on the last synapse from spikes to neurons, and BPTT on all other parameters.

    An update is the mean change of a step, a sample and a place. With ``reward``, a wrong answer reverses its sample's.
    """

    layers: Sequence[str] = ()
    reward: bool = False
    writes = True

    def prepare(self, model: Network) -> None:
        links, every = _find_links(model), synapses(model)
        found = {name: link for (name, _), link in links.items()}
        names = [name for name, link in found.items() if link.gets_spikes and every[name].weight.requires_grad]
        named = (found if p == "all" else [n for n in every if f".{p}." in f".{n}."] or [p] for p in self.layers)
        names = [name for each in named for name in each] or names[-1:]
        if (wrong := names - found.keys()) or not names:
            cause = "no synapse that is not frozen leads from spikes straight to spiking neurons"
            cause = f"{min(wrong)} is no synapse with a spiking neuron for each of its outputs" if wrong else cause
            cure = f"rule.layers among [{','.join(found)}]" if found else "rule=bptt"
            raise InputError(f"{cause}. Give {cure}, or call the neurons after each use, before any pool.")
        if model.targets.task != "classification" if self.reward else self.tau_eligibility:
            raise InputError("a reward, which tau_eligibility needs, takes rule.reward=true and task=classification.")
        self._links = {key: link for key, link in links.items() if key[0] in names}
        self._sums = {every[name]: torch.zeros_like(every[name].weight) for name in names}
        self._frozen, self._batches = ExitStack(), 0
        for synapse, zeros in self._sums.items():
            self.apply(synapse, zeros)
            self._frozen.callback(synapse.weight.requires_grad_, synapse.weight.requires_grad)
            synapse.weight.requires_grad_(False)
        _log.info("STDP trains %s, and gradients train whatever else is not frozen.", ", ".join(dict.fromkeys(names)))

    def attached(self, model: Network, seed: int) -> ExitStack:
        return self._frozen  # The weights thaw at its end, so that a new rule finds them again.

    def __call__(self, learner: Learner, inputs: Tensor, targets: Tensor) -> Tensor:
        calls, latest = Calls(), dict[nn.Module, Tensor]()
        pres, posts = defaultdict[tuple[str, str], list[Tensor]](list), defaultdict[str, list[Tensor]](list)

        def keep(synapse: nn.Module, args: Any, output: Tensor) -> None:
            latest[synapse] = args[0].detach().clone()

        def see(layer: str, neuron: nn.Module, options: Any, output: Tensor) -> None:
            if is_recomputing():
                return
            posts[layer].append(post := output.detach().clone())
            for key, link in self._links.items():
                if key[1] == layer and (link.synapse is neuron or link.synapse in latest):
                    pres[key].append(post if link.synapse is neuron else link.sequence(latest[link.synapse], post))

        with ExitStack() as hooks, calls.one_pass():  # also around backward: hooks decide what a checkpoint fuses
            for synapse in {link.synapse for link in self._links.values()} & self._sums.keys():
                hooks.enter_context(synapse.register_forward_hook(keep))
            for name in {module_name(layer) for _, layer in self._links}:
                hooks.enter_context(calls.hook(name, learner.model.get_submodule(name), see))
            steps, lengths = learner.forward(inputs), learner.lengths
            learner.backward(learner.loss(steps, targets))
        truth = targets.argmax(1) if self.reward and targets.dim() > 1 else targets  # of a mixed image
        reward = 2 * (mean_over_steps(steps, lengths).argmax(1) == truth) - 1 if self.reward else 1
        length = len(inputs) if learner.model.sequence else learner.model.timesteps
        for (name, layer), pieces in pres.items():  # A user's forward may go step by step, and skip the first ones.
            synapse, pre, post = self._links[name, layer].synapse, torch.cat(pieces), torch.cat(posts[layer])
            if len(post) == 1 < length:
                raise InputError(f"STDP sees one of {length} steps in {layer}. Give scan the state that it returned.")
            pre = torch.cat([pre.new_zeros(len(post) - len(pre), *pre.shape[1:]), pre])
            total = self._sums[_weighted(synapse)]
            gain = reward / (len(post) if lengths is None else lengths) * len(total) / post[0].numel()
            total += self.change(synapse, pre, post, reward=gain, lengths=lengths)
        self._batches += 1
        return steps

    def update(self, learner: Learner, factor: float) -> None:
        learner.average(self._sums.values())
        for synapse, total in self._sums.items():
            self.apply(synapse, total * factor / self._batches)
            total.zero_()
        self._batches = 0
