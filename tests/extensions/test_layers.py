"""What users do with any layer: copy, pickle, cast, trace, export and compile it."""

import copy
import io
import pickle

import pytest
import torch

import deform_compat
from deform_compat.operators.aggregate.samples import random_aggregate
from tests.extensions.helpers import geometry, needs_jit, randomised, wrapped
from tests.support.calls import assert_same_bits
from tests.support.processes import run_code

WHOLE_GRAPHS = bool(torch.__version__ >= "2.7")  # older Dynamo breaks at a named tuple's property


@pytest.fixture(params=["dcn_v2", "DCNv4"])
def layer_and_input(request, supplied):
    module = supplied(request.param)
    if request.param == "dcn_v2":
        return randomised(module.DCN(4, 6, 3, 1, 1)), torch.randn(2, 4, 5, 7)
    layer = module.DCNv4(8, group=2, dw_kernel_size=3, center_feature_scale=True)
    return randomised(layer), torch.randn(2, 25, 8)


def results(function, layer, input):
    input = input.clone().requires_grad_()
    output = function(input)
    return output, torch.autograd.grad(output.square().sum(), [input, *layer.parameters()])


def test_copies_and_pickles_outlive_the_patch(layer_and_input):
    layer, input = layer_and_input
    deform_compat.unpatch()
    stored = pickle.dumps(layer)
    assert b"deform_compat" not in stored  # so it loads with the real extension too
    for twin in (copy.deepcopy(layer), pickle.loads(stored)):
        assert_same_bits(twin(input), layer(input))


def test_autocast(layer_and_input):
    layer, input = layer_and_input
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(input)
    output.sum().backward()
    assert (output - layer(input)).norm() < 0.03 * output.norm()
    assert all(p.grad.dtype == torch.float32 and p.grad.any() for p in layer.parameters())


@needs_jit
def test_jit_trace_saves(layer_and_input):
    layer, input = layer_and_input
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(layer, torch.randn_like(input[:1])), file)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(input), layer(input))


def test_fx(layer_and_input):
    layer, input = layer_and_input
    graph = torch.fx.symbolic_trace(torch.nn.Sequential(layer))
    torch.testing.assert_close(results(graph, layer, input), results(layer, layer, input))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.export was a prototype")
def test_export_holds_no_operator_of_ours(layer_and_input):
    layer, input = layer_and_input
    program = torch.export.export(layer, (torch.randn_like(input),))
    assert not [node for node in program.graph.nodes if "deform_compat" in str(node.target)]
    torch.testing.assert_close(program.module()(input), layer(input))


class InternImages(torch.nn.Module):
    """A stand-in for its layer, which calls the extension inside an autograd function."""

    def __init__(self, ext):
        super().__init__()
        self.call = call = random_aggregate()
        self.held = torch.nn.ParameterList([call.offset, call.mask])
        self.function = wrapped(lambda *t: ext.dcnv3_forward(*t, *geometry(call), 256), None)

    def forward(self, input):
        return self.function.apply(input, *self.held)


@needs_jit
@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.export was a prototype")
@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack", "DCNv3"])
def test_a_layer_with_a_python_function_is_saved_through_export(ops, supplied, name, recwarn):
    if name == "DCNv3":
        layer = InternImages(supplied("DCNv3"))
        input = layer.call.input
    else:
        layer, input = randomised(getattr(ops, name)(4, 4, 3)), torch.randn(2, 4, 5, 7)
    example, file = (torch.randn_like(input),), io.BytesIO()
    program = torch.export.export(layer, example, strict=False)  # the default after torch 2.6
    torch.jit.save(torch.jit.trace(program.module(), example), file)
    file.seek(0)
    expected = layer(input)
    deform_compat.unpatch()
    torch.testing.assert_close(torch.jit.load(file)(input), expected)


def assert_compiles(function, layer, input, whole=WHOLE_GRAPHS):
    torch._dynamo.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=whole)
    expected = results(function, layer, input)
    torch.testing.assert_close(results(compiled, layer, input), expected, rtol=1e-4, atol=1e-4)


def test_compile(layer_and_input):
    layer, input = layer_and_input
    assert_compiles(layer, layer, input)


@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
def test_compile_traces_mmcvs_backward_and_keeps_its_edge_rule(ops, name):
    layer = getattr(ops, name)(4, 4, 3, padding=1)  # zero offsets sample at exactly -1
    assert_compiles(layer, layer, torch.randn(2, 4, 5, 7))


@pytest.mark.parametrize("patched_again", [False, True])
def test_a_layer_that_holds_mmcvs_function_compiles_after_the_patch_is_undone(ops, patched_again):
    layer = ops.ModulatedDeformConv2d(4, 4, 3, padding=1)
    layer.convolve = ops.modulated_deform_conv2d  # where unpatch() cannot find it
    offset, mask = torch.randn(2, 18, 5, 7), torch.rand(2, 9, 5, 7)
    deform_compat.unpatch()
    if patched_again:
        deform_compat.patch(extensions=True)

    def forward(input):
        return layer.convolve(input, offset, mask, layer.weight, layer.bias, 1, 1, 1, 1, 1)

    whole = torch.__version__ >= "2.14"  # older Dynamo cannot trace into Function.apply
    assert_compiles(forward, layer, torch.randn(2, 4, 5, 7), whole)


def test_a_held_function_of_a_subclass_compiles_after_the_patch_is_undone(ops):
    class Doubling(ops.modulated_deform_conv2d.__self__):
        forward = staticmethod(lambda ctx, input: 2 * input)

    held = Doubling.apply
    deform_compat.unpatch()
    torch._dynamo.reset()
    assert torch.compile(lambda input: held(input), backend="aot_eager")(torch.ones(())) == 2


def test_compile_traces_a_backward_that_calls_dcnv3(supplied):
    module, call = supplied("DCNv3"), random_aggregate()
    scalars = geometry(call)

    class StandInForInternImages(torch.autograd.Function):
        @staticmethod
        def forward(ctx, input, offset, mask):
            ctx.save_for_backward(input, offset, mask)
            return module.dcnv3_forward(input, offset, mask, *scalars, 256, 0)

        @staticmethod
        def backward(ctx, grad):
            return tuple(module.dcnv3_backward(*ctx.saved_tensors, *scalars, grad, 256, 0))

    held = torch.nn.ParameterList([call.offset, call.mask])
    assert_compiles(lambda x: StandInForInternImages.apply(x, held[0], held[1]), held, call.input)


@pytest.mark.slow
def test_a_program_that_compiled_mmcv_exits_cleanly(ops):
    """On torch 2.1, Dynamo compiles our frames one by one, and must not meet a storage there."""
    run_code(
        """
        import torch, deform_compat
        deform_compat.patch(extensions=True)
        from mmcv.ops import DeformConv2dPack, ModulatedDeformConv2dPack
        for layer in (DeformConv2dPack(4, 4, 3), ModulatedDeformConv2dPack(4, 4, 3)):
            torch.compile(layer, backend="aot_eager")(torch.ones(2, 4, 5, 7)).sum().backward()
        """
    )
