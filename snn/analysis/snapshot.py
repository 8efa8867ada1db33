"""A close look at the neurons on a few samples: rasters and membranes."""

import torch
from torch import Tensor, nn

from snn.analysis.running import fork_rng, is_static
from snn.layers.modes import evaluating
from snn.layers.origin import written_in
from snn.neurons.base import neuron_layers, neuron_parameters
from snn.neurons.firing import kind_of, spikes_in
from snn.neurons.recording import Trace, record

_SAMPLES, _RASTER_NEURONS, _HISTOGRAM_VALUES, _IMAGE_WIDTH = 8, 64, 50_000, 256
_STEPS = 256  # Membranes come from the Python loop, which over a long sequence would outlast a short epoch.


def trace_samples(model: nn.Module, inputs: Tensor, samples: int) -> Trace:
    """Spikes and membranes for a batch's first samples, in eval mode. PyTorch's generator stays where it was."""
    with evaluating(model), fork_rng(inputs.device), record(model, membrane=True) as trace:
        model(inputs[:samples] if is_static(model, inputs) else inputs[:, :samples])
    return trace


def sample_neurons(sequence: Tensor, count: int) -> Tensor:
    """``[T, B, count]``, on the CPU, of a layer's ``[T, B, ...]``: always the same neurons, in their order."""
    flat = sequence.reshape(*sequence.shape[:2], -1)
    # Drawn, since even strides would hit the same pixel of every channel.
    chosen = torch.randperm(flat.shape[2], generator=torch.Generator().manual_seed(0), device="cpu")[:count]
    return flat[..., chosen.sort().values.to(flat.device)].float().cpu()


def snapshot(
    model: nn.Module, inputs: Tensor, lengths: Tensor | None = None, share: float = 1
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Images ``[1, H, W]`` from 0 to 1, and values for histograms, by TensorBoard tag and on the CPU.

    A raster has a row for each neuron and a column for each step: white for no spike, and black for the most that it
    shows at one step. Grey lines part the samples. Of long or padded sequences it has the first steps, which all share.
    Where memory is short, it takes only a ``share`` of its usual samples.
    """
    layers, samples = neuron_layers(model), max(1, int(_SAMPLES * share))
    if not is_static(model, inputs) and _takes_any_length(model):
        inputs = inputs[:_STEPS]
    trace = trace_samples(model, inputs if lengths is None else inputs[: int(lengths[:samples].min())], samples)
    images, histograms = {}, {}
    for name, output in trace.spikes.items():
        spikes = spikes_in(output, kind_of(layers[name]))
        images[f"raster/{name}"] = _raster_image(sample_neurons(spikes, _RASTER_NEURONS))
        histograms[f"neuron_firing_rate/{name}"] = spikes.float().mean((0, 1)).flatten().cpu()
    for name, membranes in trace.membranes.items():
        count = max(1, _HISTOGRAM_VALUES // membranes.shape[:2].numel())
        histograms[f"membrane/{name}"] = sample_neurons(membranes, count).flatten()
    for name, layer in layers.items():
        if (threshold := layer.effective_threshold()) is not None and threshold.numel() > 1:
            histograms[f"channel_threshold/{name}"] = threshold.detach().float().flatten().cpu()
    for name, by_layer in neuron_parameters(model).items():
        several = {layer: values.flatten().cpu() for layer, values in by_layer.items() if values.numel() > 1}
        histograms |= {f"channel_parameter/{name}/{layer}": values for layer, values in several.items()}
    # TensorBoard raises on a histogram with no finite value.
    finite = {tag: values[values.isfinite()] for tag, values in histograms.items()}
    return images, {tag: values for tag, values in finite.items() if len(values)}


def _takes_any_length(model: nn.Module) -> bool:
    """A user's own ``forward`` may count on the number of steps."""
    streams = all(layer.streams for layer in neuron_layers(model).values())
    return streams and all(written_in(type(module).forward, "snn.", "torch.nn.") for module in model.modules())


def _raster_image(spikes: Tensor) -> Tensor:
    cells = (1 - spikes / spikes.amax().clamp_min(1)).permute(2, 1, 0)
    # Enlarged here, since a browser would blur it.
    zoom = max(1, _IMAGE_WIDTH // cells[0].numel())
    cells = cells.repeat_interleave(3, 0).repeat_interleave(zoom, 2)
    return nn.functional.pad(cells, (0, 2), value=0.6).flatten(1)[None, :, :-2]
