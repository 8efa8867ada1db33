"""The adaptive neuron and its recurrent net in JAX: a ``lax.scan``, jitted together with its gradient.

Unrolling the scan made it slower on the CPU. It is spared the optimiser's update.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import Tensor, nn

from benchmarks.networks import CLASSES, DECAY, LEAK

State = tuple[Array, Array, Array]


@jax.custom_jvp
def spike(x: Array) -> Array:
    return (x > 0).astype(x.dtype)


@spike.defjvp
def _surrogate(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (change,) = primals, tangents
    return spike(x), change * (0.3 * jnp.maximum(1 - jnp.abs(x), 0))


def layer(currents: Array, gain: Array, feedback: Array | None) -> Array:
    def step(state: State, x: Array) -> tuple[State, Array]:
        s, u, a = state
        h = LEAK * u + (x if feedback is None else x + s @ feedback.T) - gain * a
        s = spike(h - 1)
        return (s, h - jax.lax.stop_gradient(s), DECAY * a + s), s

    zeros = jnp.zeros_like(currents[0])
    # Without feedback, computing a step again is faster than reading its stored values.
    body = jax.checkpoint(step, prevent_cse=False) if feedback is None else step
    return jax.lax.scan(body, (zeros, zeros, zeros), currents)[1]


def loss(learnt: dict[str, Array], x: Array | None) -> Array:
    if x is None:
        x = layer(learnt["x"], learnt["gain"], None)
    else:
        for n in (0, 2):
            x = layer(x @ learnt[f"{n}.weight"].T, learnt[f"{n + 1}.neuron.gain"], learnt[f"{n + 1}.feedback.weight"])
        x = x @ learnt["4.weight"].T + learnt["4.bias"]
    samples = jnp.arange(x.shape[1])
    return -jax.nn.log_softmax(x.mean(0))[samples, samples % CLASSES].mean()


def in_jax(model: nn.Module, x: Tensor) -> Callable[[], Any]:
    """A function that returns the gradients by name."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The other contenders need the card too.
    device, learnt = jax.devices(x.device.type)[x.device.index or 0], dict(model.named_parameters())
    tensors = (learnt | {"x": x}, None) if x.requires_grad else (learnt, x)
    arguments = jax.tree.map(lambda tensor: jax.device_put(tensor.detach().cpu().numpy(), device), tensors)
    gradients = jax.jit(jax.grad(loss))
    return lambda: jax.block_until_ready(gradients(*arguments))
