"""The adaptive neuron and its recurrent net in JAX: a ``lax.scan``, jitted together with its gradient.

With ``checkpoint``, backward computes each step again in place of reading its stored values, which can be faster.
Unrolling the scan made it slower on the CPU.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import Tensor

from benchmarks.adaptive import DECAY, LEAK
from benchmarks.spike import SCALE

State = tuple[Array, Array, Array]


@jax.custom_jvp
def spike(x: Array) -> Array:
    return (x > 0).astype(x.dtype)


@spike.defjvp
def _surrogate(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (change,) = primals, tangents
    return spike(x), change * (SCALE * jnp.maximum(1 - jnp.abs(x), 0))


def layer(currents: Array, gain: Array, feedback: Array | None, checkpoint: bool) -> Array:
    def step(state: State, x: Array) -> tuple[State, Array]:
        s, u, a = state
        h = LEAK * u + (x if feedback is None else x + s @ feedback.T) - gain * a
        s = spike(h - 1)
        return (s, h - jax.lax.stop_gradient(s), DECAY * a + s), s

    zeros = jnp.zeros_like(currents[0])
    body = jax.checkpoint(step, prevent_cse=False) if checkpoint else step
    return jax.lax.scan(body, (zeros, zeros, zeros), currents)[1]


def forward(learnt: dict[str, Array], x: Array | None, checkpoint: bool) -> Array:
    if x is None:
        return layer(learnt["currents"], learnt["gain"], None, checkpoint)
    for index in range(sum(key.startswith("synapse") for key in learnt)):
        x = layer(x @ learnt[f"synapse{index}"].T, learnt[f"gain{index}"], learnt[f"feedback{index}"], checkpoint)
    return x @ learnt["readout"].T


@partial(jax.jit, static_argnames="checkpoint")
def forward_and_backward(
    learnt: dict[str, Array], upstream: Array, x: Array | None, checkpoint: bool
) -> tuple[Array, dict[str, Array]]:
    output, backward = jax.vjp(lambda values: forward(values, x, checkpoint), learnt)
    return output, backward(upstream)[0]


def in_jax(learnt: dict[str, Tensor], upstream: Tensor, spikes: Tensor | None, checkpoint: bool) -> Callable[[], Any]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other contenders need the card too.
    device = jax.devices(upstream.device.type)[upstream.device.index or 0]
    arguments = jax.tree.map(lambda tensor: jax.device_put(tensor.cpu().numpy(), device), (learnt, upstream, spikes))
    return lambda: jax.block_until_ready(forward_and_backward(*arguments, checkpoint=checkpoint))
