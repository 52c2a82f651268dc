"""Scripted, traced, compiled and exported models: routed, and counted once for each call."""

import math
import warnings

import pytest
import torch

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from tests.patching.models import Net, each_net, image, needs_meta_kernel, step
from tests.support.calls import assert_matches_reference, assert_same_bits, ran_on, run
from tests.support.processes import run_code
from tests.support.ways import own_backend

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")
each_route = pytest.mark.parametrize("backend", ["native", "portable"])


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch._dynamo.reset()


def compiled(function, **options):
    whole = bool(torch.__version__ >= "2.2")
    return torch.compile(function, backend="aot_eager", fullgraph=whole, **options)


def assert_same_as_eager(model, captured, backend, input):
    expected = step(model, input)
    with ran_on(backend):
        actual = step(model, input, captured)
    assert_same_bits(actual, expected)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@each_net
@each_route
def test_traced(make, backend):
    deform_compat.patch(backend=backend)
    model = make()
    with warnings.catch_warnings():
        # torchvision's own Python, behind the early name, compares sizes and so warns.
        warnings.simplefilter("error" if make is Net else "ignore", torch.jit.TracerWarning)
        traced = torch.jit.trace(model, image(), check_trace=False)
    assert_same_as_eager(model, traced, backend, image(3, 8, 5))


@each_net
@each_route
def test_compiled_with_dynamic_shapes(make, backend):
    deform_compat.patch(backend=backend)
    model = make()
    captured = compiled(model, dynamic=True)
    assert_same_as_eager(model, captured, backend, image(2, 7, 9))
    with torch._dynamo.config.patch(error_on_recompile=torch.__version__ >= "2.2"):
        assert_same_as_eager(model, captured, backend, image(5, 8, 11))


@each_net
@pytest.mark.parametrize("fast", [False, True])
def test_compiled_under_autocast(make, fast):
    deform_compat.patch(fast=fast)
    model = make()
    with torch.autocast("cpu"):
        expected = model(image())
        with ran_on(own_backend() if fast else "native"):
            actual = compiled(model)(image())
    assert_same_bits(actual, expected)
    actual.sum().backward()
    assert model.predictor.weight.grad.abs().sum() > 0


@each_net
def test_compiled_in_bfloat16(make):
    deform_compat.patch()
    model = make().bfloat16()
    assert_same_as_eager(model, compiled(model), own_backend(), image().bfloat16())


@each_net
def test_compiled_before_during_and_after_the_patch(make):
    model = make()
    captured = compiled(model)
    expected = step(model, image())
    assert_same_bits(step(model, image(), captured), expected)
    with deform_compat.patched(backend="portable"):
        assert_same_as_eager(model, captured, "portable", image(3))
    torch._dynamo.reset()
    assert_same_bits(step(model, image(), compiled(model)), expected)


def test_a_graph_break_does_not_pull_a_back_end_into_the_graph():
    deform_compat.patch(backend="portable")
    model = Net()
    graphs = []

    def record(graph, example_inputs):
        graphs.append(graph.code)
        return graph

    def train(input):
        output = model(input)
        torch._dynamo.graph_break()
        output.sum().backward()

    with ran_on("portable"):
        torch.compile(train, backend=record)(image())
    assert graphs
    assert not any("bmm" in code or "embedding_bag" in code for code in graphs)


def test_the_function_compiled_unpatched_is_safe_and_takes_bfloat16():
    function = compiled(deform_compat.deform_conv2d)
    call = random_conv(dtype=torch.bfloat16)
    call.offset[0, 0, 0, 0] = math.nan
    torch.testing.assert_close(run(call, function), run(call), equal_nan=True)


def test_compiled_with_same_padding():
    deform_compat.patch()
    call = random_conv(kernel=(2, 3), padding=(1, 1))
    tensors = (call.input, call.offset[:, :, :7], call.weight)
    expected = deform_compat.deform_conv2d(*tensors, padding="same")
    with ran_on("native"):
        assert_same_bits(compiled(deform_compat.deform_conv2d)(*tensors, padding="same"), expected)


def test_a_compiled_backward_is_right_under_fast():
    deform_compat.patch(fast=True)
    call = random_conv(dtype=torch.float16, offset_dtype=torch.float32)
    assert_matches_reference(call, own_backend(), compiled(deform_compat.deform_conv2d))


@needs_meta_kernel
@each_net
@pytest.mark.parametrize("strict", [False, True])
def test_exported(make, strict):
    deform_compat.patch(backend="portable")
    model = make()
    sizes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (image(),), dynamic_shapes=sizes, strict=strict)
    assert deform_compat.stats() == {}
    targets = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert [name for name in targets if "deform" in name] == ["torchvision.deform_conv2d.default"]
    assert_same_as_eager(model, program.module(), "portable", image(3))


@pytest.mark.slow
def test_saved_and_cached_graphs_run_in_a_process_without_the_package(tmp_path):
    """In fresh processes, since TorchScript caches classes and Inductor caches on disk."""
    start = """
        import os, sys, torch, torchvision
        from torchvision.ops import DeformConv2d, deform_conv2d as early
        torch.manual_seed(0)
        layer = DeformConv2d(2, 3, 3, padding=1)
        arguments = torch.rand(2, 2, 4, 5), torch.rand(2, 18, 4, 5)
        exports = torch.__version__ >= "2.2"
        scripts = hasattr(torch.jit, "trace")
        def step(function, parameters=layer):
            output = function(*arguments)
            return output, torch.autograd.grad(output, list(parameters.parameters()), output)
        def by_early_name(input, offset):
            return early(input, offset, layer.weight, layer.bias, padding=1)
        def check(*functions):
            for function in functions:
                own = function if isinstance(function, torch.nn.Module) else layer
                torch.testing.assert_close(step(function, own), expected)
        expected = step(layer)
    """
    options = {"cwd": tmp_path, "env": {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}}
    run_code(
        start
        + """
        import deform_compat
        deform_compat.patch(backend="portable")
        check(torch.compile(layer), torch.compile(by_early_name))
        if scripts:
            scripted = torch.jit.script(layer)
            check(scripted)
            scripted.save("scripted.pt")
        assert deform_compat.stats() == {"portable": 2 + scripts}, deform_compat.stats()
        if scripts:
            torch.jit.trace(layer, arguments).save("traced.pt")
        torch.save(layer, "layer.pt")
        if exports:
            torch.export.save(torch.export.export(layer, arguments), "exported.pt2")
        """,
        **options,
    )
    run_code(
        start
        + """
        sys.modules["deform_compat"] = None
        check(torch.compile(layer), torch.compile(by_early_name))
        if scripts:
            check(torch.jit.load("scripted.pt"), torch.jit.load("traced.pt"))
        check(torch.load("layer.pt", weights_only=False))
        if exports:
            check(torch.export.load("exported.pt2").module())
        if torch.__version__ >= "2.6":
            assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
        del sys.modules["deform_compat"]
        import deform_compat
        deform_compat.patch(backend="portable")
        if scripts:
            check(torch.jit.load("scripted.pt"))
        else:
            check(torch.export.load("exported.pt2").module())
        assert deform_compat.stats() == {"portable": 1}, deform_compat.stats()
        """,
        **options,
    )
