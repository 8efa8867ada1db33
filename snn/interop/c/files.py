"""The source and the header of a network, and what it takes to check them."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn.data.dataset import Preprocess
from snn.errors import InputError
from snn.graph.nodes import Graph
from snn.graph.tracing import trace, untraced
from snn.interop.agreement import FOR_SEQUENCES, MismatchError, Run, tapping
from snn.interop.c.code import TYPES, Code, Value, identifier, place, string
from snn.interop.c.layers import Layers, refusal
from snn.interop.c.native import Native
from snn.layers.encoders import DirectEncoder
from snn.models import Network
from snn.outputs import checksum
from snn.quantization.layers import IntegerNetwork

_HEADER = """\
/* A spiking network in C99, written by snn {version}. It allocates nothing, and needs only the maths library. */
#ifndef SNN_{NET}_H
#define SNN_{NET}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{defines}

/* All of the RAM for one stream. A layer's *_spikes are its outputs at the last step, with the channels last. */
typedef struct {{
{fields}
}} {net}_state;

{declarations}

#ifdef __cplusplus
}}
#endif

#endif
"""
_SOURCE = """\
/* Written by snn {version}. With -ffp-contract=off and without -ffast-math, it rounds as it did when it was checked. */
#include "{header}"

#include <math.h>
#include <string.h>

#if {NET}_CHECKSUM != {checksum}
#error "The header is that of another export."
#endif

{definitions}
"""


class Files(NamedTuple):
    source: bytes
    header: bytes
    constants: int
    """Their bytes."""
    state: np.dtype
    spikes: list[str]


def header_of(source: Path) -> Path:
    if source.suffix != ".c" or re.search(r"""["'\\\x00-\x1f\ud800-\udfff]|\?\?""", source.name):
        raise InputError(f"{source} cannot name C files: end it in .c, and leave out quotes, backslashes and ??.")
    return source.with_suffix(".h")


@torch.no_grad()
def write(model: Network, sequence: bool, metadata: dict[str, str], header_path: Path) -> Files:
    if not sequence and type(model.encoder) is not DirectEncoder:
        raise InputError(f"snn has no C for the encoder {type(model.encoder).__name__}. {FOR_SEQUENCES}")
    if name := untraced(model):
        raise refusal(name, "it has a hook or a forward of its own, which the C would leave out")
    net, graph = identifier(header_path.stem), trace(model, torch.zeros(2, *model.input_shape))
    folded = model.targets.shape if len(graph[-1].shape) == 1 else ()  # A regression's outputs may have axes.
    layers, outputs = Layers(code := Code(net), model.max_steps), folded or graph[-1].shape
    functions = {
        f"int {net}_step({net}_state *state, const float *input, float *output)": (
            f"Returns 0 after a step, 1 if {net.upper()}_MAX_STEPS are used up, and 2 if an integer network gets NaN.",
            _step(model, layers, graph, outputs),
        ),
        f"void {net}_reset({net}_state *state)": ("Call it before each sample's first step.", _reset(layers)),
    }
    if isinstance(model.preprocess, Preprocess):
        raw, body = _scale(model.preprocess, model.input_shape, code)
        functions[f"void {net}_scale(const {raw} *raw, float *input)"] = "From the data's own units to an input.", body
    definitions = [*code.tables, *(f"{signature}\n{{\n{body}\n}}" for signature, (_, body) in functions.items())]
    declarations = [f"/* {about} */\n{signature};" for signature, (about, _) in functions.items()]
    if names := [str(name) for name in model.classes or ()]:
        array = f"const char *const {net}_classes[{len(names)}]"
        definitions.insert(0, f"{array} = {{\n" + "".join(f"    {string(name)},\n" for name in names) + "};")
        declarations.append(f"/* The names of the outputs, in UTF-8. */\nextern {array};")
        code.table_bytes += sum(len(name.encode("utf-8", "replace")) + 5 for name in names)  # with a 0 and a pointer

    facts: dict[str, object] = {"TIMESTEPS": model.timesteps, "MAX_STEPS": model.max_steps or 0}
    for key, shape in (("INPUT", graph[0].shape), ("OUTPUT", outputs)):
        facts |= {f"{key}S": math.prod(shape), f"{key}_SHAPE": f"{{{', '.join(map(str, shape))}}}"}
    facts["CHECKSUM"] = digest = f"0x{checksum(''.join(definitions).encode())[:7]}"
    fields = sorted(code.fields.items(), key=lambda field: field[1][0] == "uint8_t")  # So that none is padded.
    state = np.dtype([(name, TYPES[kind], (count,)) for name, (kind, count) in fields], align=True)
    parts = {
        "net": net,
        "NET": net.upper(),
        "version": json.loads(metadata["snn_version"]),
        "header": header_path.name,
        "checksum": digest,
        "defines": "\n".join(f"#define {net.upper()}_{key} {value}" for key, value in facts.items()),
        "fields": "\n".join(f"    {kind} {name}{f'[{n}]' * (name != 'step')};" for name, (kind, n) in fields),
        "declarations": "\n\n".join(declarations),
        "definitions": "\n\n".join(definitions),
    }
    source, header = (template.format(**parts).encode() for template in (_SOURCE, _HEADER))
    return Files(source, header, code.table_bytes, state, layers.spikes)


def _step(model: Network, layers: Layers, graph: Graph, outputs: tuple[int, ...]) -> str:
    code, shape = layers.code, model.input_shape
    code.line("const int32_t t = state->step;")
    if model.max_steps is not None:
        code.line(f"if (t >= {model.max_steps}) return 1;")
    if isinstance(model, IntegerNetwork):  # It could not pass a NaN on.
        with code.loop("i", math.prod(shape)):
            code.line("if (isnan(input[i])) return 2;")
    y = layers.graph(graph, Value(f"input[{place(shape, channels_last=False)}]", shape))
    text = y.text
    if model.targets.mean:
        std, mean = (values.expand(outputs).reshape(y.shape) for values in (model._target_std, model._target_mean))
        text += f" * {code.by_element('target_std', std)} + {code.by_element('target_mean', mean)}"
    code.line("")
    with code.each(y.shape):
        code.line(f"output[{place(y.shape, channels_last=False)}] = {text};")
    code.line("state->step = t + (t < INT32_MAX);")
    code.line("return 0;")
    return code.take()


def _reset(layers: Layers) -> str:
    (code := layers.code).line("memset(state, 0, sizeof *state);")
    for target, start in layers.starts:
        with code.each(start.shape):
            code.line(f"{target} = {code.by_element('initial', start)};")
    return code.take()


def _raw_type(preprocess: Preprocess) -> torch.dtype:
    return torch.uint8 if preprocess.pixels else torch.float64 if preprocess.is_far else torch.float32


def _scale(preprocess: Preprocess, shape: tuple[int, ...], code: Code) -> tuple[str, str]:
    """The type of a raw value, and the function's body."""
    dtype, index = _raw_type(preprocess), place(shape, channels_last=False)
    mean = torch.tensor(preprocess.mean, dtype=torch.promote_types(dtype, torch.float32))
    mean, std = (v.view(-1, *[1] * preprocess.axes).expand(shape) for v in (mean, torch.tensor(preprocess.std)))
    centred = f"raw[{index}]{' / 255.0f' * preprocess.pixels} - {code.by_element('input_mean', mean)}"
    with code.each(shape):
        code.line(f"input[{index}] = (float)({centred}) / {code.by_element('input_std', std)};")
    return {torch.uint8: "uint8_t", torch.float32: "float", torch.float64: "double"}[dtype], code.take()


def read(files: Files, model: Network, sequence: bool) -> Run:
    (engine := Native.__new__(Native))._load(files.header, files.source)  # They are not on record yet.
    state, first = engine._state.view(files.state)[0], torch.zeros(model.input_shape, dtype=torch.float32)
    with torch.no_grad(), tapping(model) as calls:  # The graph has its neurons in the order of their calls.
        model(first[None, None])
    fields = dict(zip(calls, files.spikes, strict=True))
    if isinstance(preprocess := model.preprocess, Preprocess):
        raw = (255 * torch.rand(model.input_shape)).to(_raw_type(preprocess))
        engine._function("scale", 2)(raw.data_ptr(), first.data_ptr())
        if not torch.allclose(first, preprocess(raw), atol=1e-6):
            raise MismatchError("it scales the input otherwise")

    def run(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        x = x if sequence else x.expand(model.timesteps, *x.shape)
        outputs, seen = [], {name: np.empty(x.shape[:2] + state[key].shape, np.float32) for name, key in fields.items()}
        for sample, steps in enumerate(x.unbind(1)):
            engine.reset()
            for step, frame in enumerate(steps):
                outputs.append(engine.step(frame))
                for name, key in fields.items():
                    seen[name][step, sample] = state[key]
        maps = {name: torch.tensor(seen[name]).unflatten(2, y[0, 0].movedim(0, -1).shape) for name, y in calls.items()}
        scores = torch.stack(outputs).unflatten(0, (-1, len(x))).transpose(0, 1).contiguous()
        return model._read_out(scores), {name: y.movedim(-1, 2).contiguous() for name, y in maps.items()}

    return run
