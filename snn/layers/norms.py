"""Norms for sequences. Each comes down to a scale and a shift of shape ``[T, C]``, which a neuron's kernel applies."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_positive, check_range
from snn.layers.checks import check_sequence
from snn.layers.padding import valid_moments
from snn.layers.passes import this_pass
from snn.layers.state import Carry, Steps, Streaming, count_steps, parameter_or_buffer, step_rows
from snn.ops import reference
from snn.ops.compact import is_unwatched
from snn.ops.reference import Affine, BatchNormTerms, fold_statistics
from snn.ops.rows import moments, standardized
from snn.private import TorchBatchNorm, TorchNorm, in_func_transform
from snn.registry import register
from snn.surrogate import working_dtype

Count = int | Tensor
_SMALL_VECTORS, _SMALL_IMAGES = 1 << 16, range(1 << 13, 1 << 18)  # elements
_MOST_SUMMED = 1 << 14  # values of a channel. Channels-last, PyTorch adds them one by one, and so loses digits.


@register("norm", "none")
class Norm(Streaming):
    """The base class of normalisation layers. By itself it is the identity, which ``norm=none`` selects.

    A norm is a scale and a shift for each time step and channel, which a neuron applies inside its fused kernel.
    For a custom norm, subclass this and override ``scale_and_shift``.

    ```
    y[t, b, c] = scale[t, c] · x[t, b, c] + shift[t, c]
    ```

    Args:
        channels: The number of channels C.
        timesteps: Unused here. Every norm accepts it, so that a model can build any as ``norm(channels, timesteps)``.

    Shape:
        The input and the output are ``[T, B, C, ...]``.

    Example:
        ```python
        class Gain(snn.Norm):
            def __init__(self, channels, timesteps=None):
                super().__init__(channels)
                self.gain = nn.Parameter(torch.ones(channels))

            def scale_and_shift(self, x, steps):
                return self.gain, torch.zeros_like(self.gain)

        spikes = snn.LIF(norm=Gain(16))(torch.randn(4, 8, 16))  # [4, 8, 16]
        ```
    """

    max_steps: int | None = None
    """The number of steps that it has values for, or ``None`` when it serves any number."""
    _span = "own"
    """As in ``BatchNormTerms``. Only Triton's node knows the others."""
    _unmasked = 0
    """How often it has found no mask in training. In a padded pass, that happens only on another thread."""

    def __init__(self, channels: int, timesteps: int | None = None) -> None:
        super().__init__()
        check_count("channels", channels)
        self.channels = channels

    @property
    def distinct_steps(self) -> int | None:
        """The number of steps that have values of their own, or ``None`` when all are treated alike."""
        return self.max_steps

    @property
    def _differs_by_step(self) -> bool:
        return self.distinct_steps is not None

    @property
    def valid_steps(self) -> Tensor | None:
        """While a model trains with ``lengths``: ``[T, B]``, false at the padding, which statistics must leave out."""
        valid = this_pass().valid_steps if self.training else None
        if valid is None and self.training and not torch.compiler.is_compiling():
            vars(self)["_unmasked"] = self._unmasked + 1
        return valid

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, self.channels)
        images = carry is None and is_unwatched(x) and x.dim() == 5 and not this_pass().run_norm
        if images and self._span == "own" and (terms := self._terms(x)) is not None and _suits_pytorch(x, terms):
            return _by_pytorch(x, terms).to(x.dtype)
        passed, affine = self.coefficients(x, "reference", carry)
        if affine is None:
            return x
        normalized = reference.normalize(passed, *affine)
        return normalized.to(x.dtype) if x.is_floating_point() else normalized

    def coefficients(self, x: Tensor, backend: str, carry: Carry | None) -> tuple[Tensor, Affine | None]:
        """The ``x`` to go on with, and the scale and shift that normalise it."""
        check_sequence(self, x, self.channels)
        if isinstance(self, StatisticsNorm) and (instead := this_pass().run_norm) is not None:
            return instead(self, x, backend, carry)
        steps = self._steps(x, count_steps(carry, x.shape[0]))
        joins = backend != "reference" and (carry is None or self.max_steps is None) and is_unwatched(x)
        if joins and self._span == "own" and (terms := self._terms(x)) is not None:
            small = backend == "cpu" and _is_small(x) and _suits_pytorch(x, terms)
            return (_by_pytorch(x, terms), None) if small else standardized(x, terms, backend)
        return self._affine(x, steps, backend)

    def adopt_threshold(self, threshold: float) -> None:
        """Called by the neuron that comes to own this norm, with its initial threshold."""

    def scale_and_shift(self, x: Tensor, steps: Steps) -> Affine | None:
        """Return the scale and the shift, which both broadcast to ``[T, C]``. Override this for a custom norm.

        Args:
            x: The input ``[T, B, C, ...]``.
            steps: A slice or a tensor that indexes these time steps in a table with a row for each step of the whole
                sequence. In a stream it need not start at 0.
        """
        return None

    def _terms(self, x: Tensor) -> BatchNormTerms | None:
        """All that it would do with the whole sequence ``x``, if that is what a plain batch norm does in training."""
        return None

    def _affine(self, x: Tensor, steps: Steps, backend: str) -> tuple[Tensor, Affine | None]:
        if (affine := self.scale_and_shift(x, steps)) is None:
            return x, None
        scale, shift = (value.to(working_dtype(x)).expand(len(x), self.channels) for value in affine)
        return x, (scale, shift)

    def _steps(self, x: Tensor, start: int | Tensor) -> Steps:
        return step_rows(x, start, self.max_steps, type(self).__name__, ", or train with tdBN, which serves any number")

    def extra_repr(self) -> str:
        return f"{self.channels}" + ("" if self.max_steps is None else f", timesteps={self.max_steps}")


def _is_small(x: Tensor) -> bool:
    """Whether one operation of PyTorch's, with its extra pass, costs less than the calls that fold the norm."""
    images = x.dim() == 5 and x.stride(2) == 1 and x.dtype == torch.float32
    return x.numel() in _SMALL_IMAGES if images else x.dim() == 3 and x.numel() < _SMALL_VECTORS


def _suits_pytorch(x: Tensor, terms: BatchNormTerms) -> bool:
    """Whether PyTorch's batch norm does the same on the CPU, and keeps the layout of images."""
    alike = {tensor.dtype for tensor in (*terms.affine, *terms.running)} == {working_dtype(x)}
    if not (alike and x.is_cpu and x.layout == torch.strided and x.is_floating_point() and x.numel()):
        return False
    last = x.numel() <= _MOST_SUMMED * x.shape[2] and x.movedim(2, -1).is_contiguous()
    return x.dim() == 3 or (terms.affine[0].dim() == 1 and (last or x.is_contiguous()))


def _by_pytorch(x: Tensor, terms: BatchNormTerms) -> Tensor:
    """The whole sequence, in the working type."""
    (steps, batch), apart = x.shape[:2], terms.affine[0].dim() == 2
    # Through .data, since a later pass may update the statistics before this one's backward checks their versions.
    mean, var = [rows.data[:steps].view(-1) if apart else rows.data for rows in terms.running]
    columns = (x.transpose(0, 1).reshape(batch, -1) if apart else x.flatten(0, 1)).to(working_dtype(x))
    weight, bias = [*(value.flatten() for value in terms.affine), None][:2]
    y = nn.functional.batch_norm(columns, mean, var, weight, bias, True, terms.momentum, terms.eps)
    return y.view(batch, steps, -1).transpose(0, 1).contiguous() if apart else y.view(x.shape)


class _NoSuchPart(InputError, AttributeError):
    """``hasattr`` takes it for a no."""


class FoundAsBatchNorm(TorchBatchNorm):
    """A batch norm in type alone: ``update_bn`` then measures it anew, and a tool that would replace it is refused."""

    _version = nn.Module._version
    _load_from_state_dict = nn.Module._load_from_state_dict  # PyTorch's would ask a checkpoint for a count of batches.
    __constants__ = []  # noqa: RUF012

    def __init__(self) -> None:
        super(TorchNorm, self).__init__()

    def __getattr__(self, name: str) -> Any:
        if name in ("num_features", "affine", "track_running_stats"):
            raise _NoSuchPart(
                f"{type(self).__name__} takes sequences [T, B, C, ...], so it has no {name}, and no batch norm of "
                "PyTorch's can replace it. In place of convert_sync_batchnorm, call snn.synchronize_norms(model). "
                "For torch.func, call model.eval()."
            )
        return super().__getattr__(name)

    @property
    def reset_parameters(self) -> Any:
        """Absent, since loops call it on every module that has it, and PyTorch's would not fit."""
        raise AttributeError("reset_parameters")


class StatisticsNorm(Norm, FoundAsBatchNorm):
    """Batch statistics in training and running ones in eval mode, either for each step or over all steps.

    One that ``pools`` the steps, but is trained on pieces, normalises each piece by itself. To do the same in eval
    mode, it then keeps a row of running statistics for each step. The last row serves all later ones.
    """

    running_mean: Tensor
    running_var: Tensor
    gather: Callable[[Tensor], Tensor] | None = None
    """Stacks a tensor from each process, differentiably. With it, statistics cover all their batches."""

    def __init__(self, channels: int, steps: int | None, learn_scale: bool, eps: float, momentum: float) -> None:
        super().__init__(channels)
        check_positive("eps", eps)
        check_range("momentum", momentum, 0, 1)
        self.max_steps, self.pools, self.eps, self.momentum = steps, steps is None, eps, momentum
        shape = (channels,) if steps is None else (steps, channels)
        parameter_or_buffer(self, "weight", torch.ones(shape), learn_scale)
        self.register_buffer("running_mean", torch.zeros(shape))
        self.register_buffer("running_var", torch.ones(shape))
        self._averaged: Counter[int] = Counter()  # the batches behind each row, counted while momentum is None

    def reset_running_stats(self) -> None:
        """Forget all batches. With ``momentum`` set to ``None``, the statistics are then the mean of those to come."""
        self.running_mean.zero_()
        self.running_var.fill_(1)
        self._averaged.clear()

    @property
    def distinct_steps(self) -> int | None:
        return len(self.running_mean) if self.running_mean.dim() == 2 else self.max_steps

    def keep_rows(self, steps: int | None) -> None:
        """From now on keep running statistics for each of so many ``steps``, or with ``None`` for all together."""
        statistics = [torch.atleast_2d(rows) for rows in (self.running_mean, self.running_var)]
        if steps is None and self.running_mean.dim() == 2:
            self.running_mean, self.running_var = pooled(*statistics)
        elif steps is not None:
            served = torch.arange(steps, device=self.running_mean.device).clamp_max(len(statistics[0]) - 1)
            self.running_mean, self.running_var = (rows[served] for rows in statistics)

    def _rows(self, steps: Steps) -> Steps:
        """Those of the running statistics that serve these steps."""
        if self.running_mean.dim() == 1:
            return slice(None)
        if not self.pools:
            return steps
        if isinstance(steps, slice):
            steps = torch.arange(steps.start, steps.stop, device=self.running_mean.device)
        return steps.clamp_max(len(self.running_mean) - 1)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        """The saved statistics say whether they are by step."""
        for name in ("running_mean", "running_var") if self.pools else ():
            own, saved = getattr(self, name), state_dict.get(prefix + name)
            if isinstance(saved, Tensor) and saved.shape[-1:] == own.shape[-1:] and saved.shape != own.shape:
                setattr(self, name, own.new_empty(saved.shape))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _terms(self, x: Tensor) -> BatchNormTerms | None:
        # A subclass may change any part, so only the class that defines ``_weight_and_bias`` counts.
        plain = "_weight_and_bias" in vars(type(self)) and self.gather is None and self.momentum is not None
        if not (plain and self.training) or self.valid_steps is not None:
            return None
        if x.shape[2:3] != (self.channels,) or x.shape[0] > (self.max_steps or math.inf):  # The plain way refuses it.
            return None
        affine, running, steps = self._weight_and_bias(), (self.running_mean, self.running_var), x.shape[0]
        shape = (self.channels,) if self.max_steps is None else (self.max_steps, self.channels)
        shapes = [shape] * len(affine) + [shape[-1:] if self.pools else shape] * 2
        for tensor, expected in zip((*affine, *running), shapes, strict=True):
            if tensor.shape != expected or tensor.device != x.device or not tensor.is_contiguous():
                return None
        if x.numel() == self.channels * (1 if self.pools else steps):  # A single value has no variance.
            return None
        if self.max_steps not in (None, steps):
            affine = tuple(tensor[:steps] for tensor in affine)
        return BatchNormTerms(affine, running, self.eps, self.momentum, span=self._span)  # type: ignore[arg-type]

    def _weight_and_bias(self) -> tuple[Tensor, ...]:
        """What it applies to the standardised input. The bias may be left out."""
        raise NotImplementedError

    def _affine(self, x: Tensor, steps: Steps, backend: str) -> tuple[Tensor, Affine]:
        x, mean, inverse = self._standardize(x, steps, backend)
        return x, self._folded(steps, mean, inverse)

    def _folded(self, steps: Steps, mean: Tensor, inverse: Tensor) -> Affine:
        values = []
        for value in self._weight_and_bias():  # In a comprehension, torch.compile would fix the number of steps.
            values.append(value if value.dim() == 1 else value[steps])
        return fold_statistics(values, mean, inverse)

    def _track(self, steps: Steps, mean: Tensor, var: Tensor) -> None:
        """Move the running statistics of these steps towards a batch's."""
        rows = self._rows(steps)
        weight: Tensor | float
        if self.momentum is not None:
            weight = self.momentum
        else:
            assert isinstance(steps, slice)
            self._averaged.update(numbers := range(steps.start, steps.stop) if self.running_mean.dim() == 2 else [0])
            weight = 1 / mean.new_tensor([self._averaged[number] for number in numbers])[:, None]
        try:
            for running, batch in ((self.running_mean, mean), (self.running_var, var)):
                running[rows] = running[rows].to(batch.dtype).lerp(batch, weight).to(running.dtype)
        except RuntimeError as error:
            if not in_func_transform():
                raise
            raise InputError(
                f"{type(self).__name__} updates its running statistics in training, which torch.func forbids for "
                "a buffer that is no argument. Call eval(), or pass the buffers in, and batch them under vmap."
            ) from error

    def _standardize(
        self, x: Tensor, steps: Steps, backend: str, *, apart: bool = False, tracks: bool = True
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The ``x`` to go on with, its mean and the inverse of its deviation, as ``[T, C]``.

        With ``apart``, each step is taken as if it came in a call of its own.
        """
        count: Count = x.shape[1] * math.prod(x.shape[3:]) * (len(x) if self.pools and not apart else 1)
        if (valid := self.valid_steps) is not None:
            mean, var = self._of_valid_steps(x, valid, steps)
        # A single value has no variance, so it takes the running statistics.
        elif self.training and (count > 1 or self.gather is not None):
            x, mean, var = moments(x, backend)
            if self.gather is not None:
                everyone = self.gather(torch.stack([mean, var, torch.ones_like(mean) * count]))
                counts = everyone[:, 2, :1, :1].detach().double()
                (mean, var), count = pooled(everyone[:, 0], everyone[:, 1], counts), counts.sum()
            mean, var, correction = (mean, var, count / (count - 1)) if apart else self._cover(mean, var, count)
            with torch.no_grad():
                calls = zip(mean, var, strict=True) if apart and self.running_mean.dim() == 1 else [(mean, var)]
                for own_mean, own_var in calls if tracks else ():
                    self._track(steps, own_mean, own_var * correction)
        else:
            # Copies, since a training step may update the originals before this pass's backward reads them.
            rows = self._rows(steps)
            mean, var = (stat[rows].to(working_dtype(x), copy=True) for stat in (self.running_mean, self.running_var))
        return x, mean.expand(len(x), -1), (var + self.eps).rsqrt().expand(len(x), -1)

    def _of_valid_steps(self, x: Tensor, valid: Tensor, steps: Steps) -> tuple[Tensor, Tensor]:
        """The statistics of a padded batch. Where it has under two values, the running ones serve and stay."""
        mean, var, count = valid_moments(x, valid)
        if self.gather is not None:
            everyone = self.gather(torch.stack([mean, var, count.expand_as(mean)]))
            counts = everyone[:, 2, :, :1].detach()
            (mean, var), count = pooled(everyone[:, 0], everyone[:, 1], counts), counts.sum(0)
        mean, var, count = self._cover_unequal(mean, var, count)
        enough, rows = count > 1, self._rows(steps)
        mean, var = mean.where(enough, self.running_mean[rows]), var.where(enough, self.running_var[rows])
        with torch.no_grad():
            self._track(steps, mean, var * (count / (count - 1)).where(enough, 1))
        return mean, var

    def _cover_unequal(self, mean: Tensor, var: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From each step's statistics and number of values to this norm's."""
        return (*pooled(mean, var, count), count.sum(0)) if self.pools else (mean, var, count)

    def _cover(self, mean: Tensor, var: Tensor, count: Count) -> tuple[Tensor, Tensor, Tensor | float]:
        """From each step's statistics to this norm's, with the factor that makes the variance unbiased."""
        if self.pools:
            mean, var = pooled(mean, var)
        return mean, var, count / (count - 1)


def pooled(mean: Tensor, var: Tensor, counts: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean and variance of groups together, from each one's along the first axis. By default, sizes are equal."""

    def average(values: Tensor) -> Tensor:
        if counts is None:
            return values.mean(0)
        return (values * (counts / counts.mean(0).clamp_min(1e-30)).to(values.dtype)).mean(0)  # A step may be empty.

    overall = average(mean)
    return overall, average(var + (mean - overall).square())
