"""The adaptive neuron and its recurrent net in JAX: a ``lax.scan``, jitted together with its gradient."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import Tensor

from benchmarks.adaptive import DECAY, LEAK
from benchmarks.spike import SCALE

UNROLL = 1


@jax.custom_jvp
def spike(x: Array) -> Array:
    return (x > 0).astype(x.dtype)


@spike.defjvp
def _surrogate(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (change,) = primals, tangents
    return spike(x), change * (SCALE * jnp.maximum(1 - jnp.abs(x), 0))


def layer(currents: Array, gain: Array, feedback: Array | None = None) -> Array:
    def step(state: tuple[Array, ...], x: Array) -> tuple[tuple[Array, ...], Array]:
        s, u, a = state
        h = LEAK * u + (x if feedback is None else x + s @ feedback.T) - gain * a
        s = spike(h - 1)
        return (s, h - jax.lax.stop_gradient(s), DECAY * a + s), s

    zeros = jnp.zeros_like(currents[0])
    return jax.lax.scan(step, (zeros, zeros, zeros), currents, unroll=UNROLL)[1]


def forward(learnt: dict[str, Array], x: Array | None) -> Array:
    if x is None:
        return layer(learnt["currents"], learnt["gain"])
    for index in range(sum(key.startswith("synapse") for key in learnt)):
        x = layer(x @ learnt[f"synapse{index}"].T, learnt[f"gain{index}"], learnt[f"feedback{index}"])
    return x @ learnt["readout"].T


@jax.jit
def forward_and_backward(learnt: dict[str, Array], upstream: Array, x: Array | None) -> tuple[Array, dict[str, Array]]:
    output, backward = jax.vjp(lambda values: forward(values, x), learnt)
    return output, backward(upstream)[0]


def in_jax(learnt: dict[str, Tensor], upstream: Tensor, spikes: Tensor | None) -> Callable[[], Any]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other contenders need the card too.
    device = jax.devices(upstream.device.type)[upstream.device.index or 0]
    arguments = jax.tree.map(lambda tensor: jax.device_put(tensor.cpu().numpy(), device), (learnt, upstream, spikes))
    return lambda: jax.block_until_ready(forward_and_backward(*arguments))
