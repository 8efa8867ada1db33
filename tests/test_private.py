"""Each private name of another library still means what the package takes it to mean."""

import ast
import importlib
import re
import subprocess
import sys
from pathlib import Path

import hydra
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from snn import private

PACKAGE = Path(private.__file__).parent


def test_each_name_has_a_test():
    tree, names = ast.parse(Path(private.__file__).read_text()), set()
    for node in tree.body:
        assigned = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", ())
        targets = (target for each in assigned for target in ast.walk(each))
        names |= {getattr(node, "name", "_"), *(getattr(target, "id", "_") for target in targets)}
    tested = set(re.findall(r"private\.(\w+)", Path(__file__).read_text()))
    assert not {name for name in names if not name.startswith("_")} - tested


def test_is_foreign_operator():
    importlib.import_module("torchvision")
    functions = torch.ops.torchvision.nms, torch.ops.torchvision.nms.default, torch.ops.aten.add.Tensor, torch.add
    assert [private.is_foreign_operator(function) for function in functions] == [True, True, False, False]


def test_scaler_stages():
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=4), nn.Parameter(torch.ones(()))
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    private.scaler_stages(scaler).clear()
    scaler.unscale_(optimizer)
    assert weight.grad == 1 / 4


def test_graph_loop():
    last, outputs = private.graph_loop(lambda total, row: (total + row, total * 2), torch.ones(()), torch.arange(3.0))
    assert (last, outputs.tolist()) == (4, [2, 2, 4])


def test_no_other_module_reaches_into_pytorch():
    pattern = re.compile(r"\btorch(\.\w+)*\._(?!_)\w+|from torch\S* import (.*, )?_\w+")
    files = (path for path in PACKAGE.rglob("*.py") if path != Path(private.__file__))
    assert not [(path.name, found[0]) for path in files for found in pattern.finditer(path.read_text())]


def test_running_a_network_loads_no_compiler_of_pytorchs():
    script = """if True:
        import sys, torch, snn
        from snn import private
        slow = {"torch._dynamo", "sympy", "triton", "llvmlite"}
        network = snn.models.vgg9_bntt(3, 16, width=0.5)
        assert not slow & {*sys.modules}
        with torch.no_grad():
            network(torch.randn(4, 3, 16, 16))
        assert slow & {*sys.modules} == {"llvmlite"}
        network(torch.randn(4, 3, 16, 16)).sum().backward()
        assert not private.dynamo_is_loaded()
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_what_dynamo_is_told():
    @private.constant_result
    def inside():
        return torch.compiler.is_dynamo_compiling()

    @private.never_compiled
    def outside(x):
        return x + torch.compiler.is_dynamo_compiling()

    assert torch.compile(lambda x: x + inside(), backend="eager", fullgraph=True)(torch.zeros(())) == 0
    assert torch.compile(lambda x: outside(x + 1), backend="eager")(torch.zeros(())) == 1
    with private.eagerly():
        assert not torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")(torch.zeros(()))
    assert private.dynamo_is_loaded()
    assert "triton.cudagraphs" in private.inductor_options()


def test_the_bases_of_layers():
    assert isinstance(nn.BatchNorm2d(1), private.TorchBatchNorm)
    assert not isinstance(nn.InstanceNorm1d(1), private.TorchBatchNorm)
    assert isinstance(nn.InstanceNorm1d(1), private.TorchNorm)
    assert isinstance(nn.AlphaDropout(), private.TorchDropout)


def test_trees():
    tree = (1, {"a": [2.0, 3]})
    leaves, spec = private.tree_flatten(tree)
    assert leaves == private.tree_leaves(tree) == [1, 2, 3]
    assert isinstance(spec, private.TreeSpec)
    assert private.tree_unflatten([2, 4, 6], spec) == private.tree_map(lambda n: 2 * n, tree) == (2, {"a": [4, 6]})
    assert private.tree_map_only(float, str, tree) == (1, {"a": ["2.0", 3]})


def test_lists_of_tensors():
    ones, threes = [torch.ones(4)], [torch.full((4,), 3.0)]
    assert private.foreach_norm(private.foreach_lerp(ones, threes, 0.5))[0] == 4
    private.foreach_lerp_(ones, threes, 0.25)
    assert ones[0].tolist() == [1.5] * 4
    assert private.foreach_norm([torch.full((4,), 2.0**100)], 2, torch.float64)[0] == 2.0**101


def test_modes():
    seen = []

    class Watching(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((private.schema(func).name, private.schema(func).is_mutable))
            return func(*args, **kwargs or {})

    x = torch.ones(1)
    with Watching():
        x.neg_()
        assert private.count_dispatch_modes() == 1
        with private.without_dispatch_modes():
            assert private.count_dispatch_modes() == 0
    assert seen == [("aten::neg_", True)]
    with TorchFunctionMode() as mode:
        assert private.function_modes() == [mode]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace():
    seen = [private.in_jit_trace()]
    torch.jit.trace(lambda x: seen.append(private.in_jit_trace()) or -x, torch.ones(1), check_trace=False)
    assert seen == [False, True]


def test_transforms():
    def states(x):
        return private.in_func_transform(), private.is_batched(x), private.in_forward_mode()

    seen, x = [], torch.ones(2, requires_grad=True)
    torch.func.vmap(lambda x: seen.append(states(x)) or x)(x)
    with torch.autograd.forward_ad.dual_level():
        seen.append(states(x))
    y = 2 * x
    y.register_hook(lambda grad: seen.append(private.is_batched(grad)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert [states(x), *seen] == [(False, False, False), (True, True, False), (False, False, True), True]


def test_autograd():
    number, seen = private.next_node_number(), []
    y = torch.ones((), requires_grad=True).exp()
    assert private.node_number(y.grad_fn) == number
    y.grad_fn.register_prehook(lambda _: seen.append(private.running_node()))
    y.backward()
    assert [*seen, private.running_node()] == [y.grad_fn, None]
    assert not private.has_gradient_hooks(y)
    y.register_hook(torch.neg)
    assert private.has_gradient_hooks(y)
    assert private.unpack_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.clone):
        assert private.unpack_hook() is torch.clone


def test_tensors():
    class Empty(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_, **__):
            raise NotImplementedError

    x = torch.ones(2)
    before = private.version(x)
    x[0].neg_()
    assert private.version(x) > before
    assert private.viewed(x[0]) is x
    assert private.viewed(x) is x
    assert private.is_fake(FakeTensorMode().from_tensor(x))
    assert not private.is_fake(x)
    empty = private.without_data(Empty, (2, 3), torch.float64)
    assert (type(empty), empty.shape, empty.dtype, empty.is_cpu) == (Empty, (2, 3), torch.float64, True)
    private.pass_for_parameter(empty)
    assert isinstance(empty, nn.Parameter)


def test_what_a_module_holds():
    layer = nn.BatchNorm1d(1, affine=False)
    layer.first = layer.second = nn.ReLU()
    assert {"weight", "running_mean", "first", "second"} <= private.members(layer).keys()
    assert private.members(layer).keys() == {key for name in private.MODULE_TABLES for key in vars(layer)[name]}
    assert [*private.member_tables(layer)[2]] == ["first", "second"]
    layer.first.compile(backend="eager")
    assert vars(layer.first).keys() - private.MODULE_MACHINERY == {"training", "inplace"}
    assert private.has_hooks(layer.first)
    assert not private.is_bare(layer.first)
    assert private.own_parameters(layer) is private.member_tables(layer)[0]
    assert private.uncompiled(torch.compile(layer, backend="eager")) is private.uncompiled(layer) is layer


def test_hooks(monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # A global hook would leave it set.
    layer = nn.ReLU()
    assert not any(private.hook_tables(layer))
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        with getattr(layer, f"register_{kind}_hook")(print):
            assert not private.is_bare(layer)
            assert private.has_hooks(layer)
        assert private.is_bare(layer)
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        getattr(layer, f"register_{kind}_hook")(print)
    assert all(private.hook_tables(layer))
    assert list(private.forward_hooks(layer)) == [print]
    assert not private.has_hooks(layer, (type(print),))
    assert not private.has_global_hooks()
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
            assert private.has_global_hooks()
            assert private.has_hooks(layer, (type(print),))


def test_a_graph_that_serves_while_something_holds():
    graphs, holds = [], [True]

    @private.constant_result
    def watch():
        now = holds[0]
        private.compile_again_unless(lambda: holds[0] == now, "it holds")

    run = torch.compile(lambda x: watch() or x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    for holds[0], count in ((True, 1), (True, 1), (False, 2)):
        run(torch.ones(1))
        assert len(graphs) == count


def test_a_convolution_with_other_weights():
    layer, x = nn.Conv1d(1, 1, 1, padding=1), torch.ones(1, 1, 1)
    assert private.convolution_of(layer)(x, 2 * x, None).flatten().tolist() == [0, 2, 0]
    setattr(layer, private.CONVOLVE, lambda *_: "ours")
    assert layer(x) == "ours"


@pytest.mark.parametrize("index", [-1, pytest.param(0, marks=pytest.mark.gpu)])
def test_a_call_on_a_card(index):
    calls = []
    private.on_card(index, lambda *args, **options: calls.append((args, options)), 1, warps=4)
    assert calls == [((1,), {"warps": 4})]


def test_a_hydra_of_our_own_leaves_the_callers(tmp_path):
    (tmp_path / "mine.yaml").write_text("size: 1")
    with hydra.initialize(version_base=None):
        callers = GlobalHydra.instance()
        with private.own_hydra(str(tmp_path), None) as ours:
            assert ours.compose_config("mine", ["size=2"], RunMode.RUN).size == 2
        assert GlobalHydra.instance() is callers
        assert hydra.compose(overrides=["+size=3"]).size == 3


def test_the_processors_features():
    assert {type(private.cpu_has_amx()), type(private.cpu_has_bfloat16())} == {bool}
