"""The real mmcv-lite's deformable convolutions, on the supplied ``mmcv._ext``."""

import pytest
import torch

import deform_compat
from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.conv import CONV
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.extensions.helpers import (
    UNEQUAL,
    assert_agrees,
    assert_close_to_reference,
    fast_backend,
    needs_jit,
    randomised,
    window_scalars,
)
from tests.support.calls import as_leaves, assert_same_bits, expected_results, ran_on

V1, V2 = {"mask": False, "bias": False}, {}
both_versions = pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])


def through_mmcv(ops):
    def run(call):
        options = (*call.window[1:], call.groups, call.offset_groups)
        if call.mask is None:
            return ops.deform_conv2d(call.input, call.offset, call.weight, *options)
        tensors = (call.input, call.offset, call.mask, call.weight, call.bias)
        return ops.modulated_deform_conv2d(*tensors, *options)

    return run


@both_versions
@pytest.mark.parametrize(
    "options",
    [
        {**UNEQUAL, "groups": 2, "offset_groups": 4, "out_channels": 6},
        {**UNEQUAL, "kernel": (3, 1), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 3)},
        {"bias": False},
        {"spread": 0.0},  # the first row and column sample at exactly -1
        {"dtype": torch.float64},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_functions_match_the_reference(ops, version, options):
    assert_agrees(through_mmcv(ops), random_conv(**{**options, **version}))


@both_versions
@pytest.mark.parametrize("groups", [1, 8])
def test_512_channels_at_29x50(ops, version, groups):
    sizes = {"batch": 1, "in_channels": 512, "out_channels": 512, "size": (29, 50)}
    call = random_conv(**sizes, groups=groups, offset_groups=groups, **version)
    assert_agrees(through_mmcv(ops), call)


def test_the_gradient_at_minus_one_is_not_torchvisions(ops):
    call = as_leaves(random_conv(spread=0.0))
    through_mmcv(ops)(call).backward(random_grad(call))
    torchvisions = expected_results(call, random_grad(call))[2]
    assert not call.offset.grad[:, :6, 0].any()
    assert torchvisions[:, :6, 0].any()


@both_versions
def test_channels_last_tensors_and_so_buffers(ops, version):
    call = random_conv(**UNEQUAL, **version)
    tensors = [
        t.contiguous(memory_format=torch.channels_last) if t is not None and t.dim() == 4 else t
        for t in call.tensors
    ]
    assert_agrees(through_mmcv(ops), call.with_tensors(tensors))


@pytest.mark.parametrize("name", ["DCN", "DCNv2"])
@pytest.mark.parametrize("autocast", [False, True])
def test_registry_names_build_and_train(ops, supplied, name, autocast):
    config = {"type": name, "deform_groups": 2}
    layer = supplied("mmcv.cnn").build_conv_layer(config, 4, 4, 3, padding=1)
    input = torch.randn(2, 4, 8, 9)
    target = torch.nn.functional.conv2d(input.roll(1, 3), torch.randn(4, 4, 3, 3) / 6, padding=1)
    optimiser = torch.optim.Adam(layer.parameters(), lr=0.02)
    losses = []
    with ran_on(fast_backend(random_conv()), calls=30):
        for _ in range(30):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                output = layer(input)
            loss = (output - target).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    assert output.dtype == (torch.bfloat16 if autocast else torch.float32)
    assert losses[-1] < losses[0] / 2
    assert layer.conv_offset.weight.any()


@needs_jit
@pytest.mark.parametrize("name", ["DeformConv2dPack", "ModulatedDeformConv2dPack"])
def test_traced_layers_keep_their_values(ops, name, recwarn):
    layer, input = randomised(getattr(ops, name)(4, 4, 3, padding=1)), torch.randn(2, 4, 6, 7)
    traced = torch.jit.trace(layer, torch.randn_like(input), check_trace=False)
    torch.testing.assert_close(traced(input), layer(input))
    assert not [w for w in recwarn if "extensions" in w.filename]


def test_mmengine_sees_an_extension(ops, supplied):
    layer = torch.nn.Sequential(ops.DeformConv2dPack(4, 4, 3))
    constructor = supplied("mmengine.optim").DefaultOptimWrapperConstructor(
        {"type": "OptimWrapper", "optimizer": {"type": "SGD", "lr": 1.0}},
        {"dcn_offset_lr_mult": 0.1},
    )
    assert [group["lr"] for group in constructor(layer).optimizer.param_groups] == [1.0, 0.1, 0.1]
    assert isinstance(ops.get_compiler_version(), str)
    assert isinstance(ops.get_compiling_cuda_version(), str)


def test_other_operators_raise_with_their_name(ops):
    with pytest.raises(NotImplementedError, match="box_iou_rotated"):
        ops.box_iou_rotated(torch.rand(2, 5), torch.rand(2, 5))


def test_larger_offsets_and_masks_are_read_flat(ops):
    """As DyHead passes them: slices of one tensor, at the size of a finer level."""
    call = random_conv(size=(4, 5))
    both = torch.randn(2, 27, 7, 9, requires_grad=True)
    output = through_mmcv(ops)(call._replace(offset=both[:, :18], mask=both[:, 18:]))
    output.backward(random_grad(call))

    def start(maps):
        return maps.flatten(1)[:, : maps.shape[1] * 20].reshape(2, -1, 4, 5)

    read = call._replace(offset=start(both[:, :18]), mask=start(both[:, 18:]))
    gradients = (None, start(both.grad[:, :18]), None, None, start(both.grad[:, 18:]))
    assert_close_to_reference(read, output, random_grad(call), gradients)
    assert both.grad.count_nonzero() == sum(g.count_nonzero() for g in gradients[1::3])


@pytest.mark.parametrize("size", [(3, 5), (4, 4), (5, 4)])
def test_smaller_or_transposed_offsets_are_refused(ops, size):
    call = random_conv(size=(4, 5))._replace(offset=torch.zeros(2, 18, *size))
    with pytest.raises(RuntimeError, match="offset has height and width"):
        through_mmcv(ops)(call)


def v1_scalars(call):
    return [n for pair in call.window for n in reversed(pair)] + [call.groups, call.offset_groups]


def v2_arguments(call, **tensors):
    names = "kernel_h kernel_w stride_h stride_w pad_h pad_w dilation_h dilation_w".split()  # noqa: SIM905
    return {
        **dict(zip(call._fields, call.tensors)),
        **dict(zip(names, window_scalars(call))),
        **{"ones": None, "columns": None, "with_bias": True},
        **{"group": call.groups, "deformable_group": call.offset_groups},
        **tensors,
    }


def v2_backward_arguments(call):
    buffers = {f"grad_{name}": torch.ones_like(t) for name, t in zip(call._fields, call.tensors)}
    return v2_arguments(call, grad_output=random_grad(call), **buffers)


def test_v1_buffers_and_scale(ext):
    call = random_conv(**UNEQUAL, **V1)
    (input, offset, weight), grad, scalars = call.tensors[:3], random_grad(call), v1_scalars(call)
    output = torch.full(call.output_shape, torch.nan)
    to_input, to_offset, to_weight = (torch.ones_like(t) for t in (input, offset, weight))
    ext.deform_conv_forward(input, weight, offset, output, None, None, *scalars, 1)
    buffers = (to_input, to_offset)
    ext.deform_conv_backward_input(input, offset, grad, *buffers, weight, None, *scalars, 1)
    ext.deform_conv_backward_parameters(input, offset, grad, to_weight, None, None, *scalars, 4, 1)
    assert_close_to_reference(call, output, grad, (to_input - 1, to_offset, (to_weight - 1) / 4))


def test_v2_buffers(ext):
    call = random_conv(**UNEQUAL)
    output = torch.full(call.output_shape, torch.nan)
    ext.modulated_deform_conv_forward(**v2_arguments(call, output=output))
    arguments = v2_backward_arguments(call)
    ext.modulated_deform_conv_backward(**arguments)
    gradients = [
        arguments[f"grad_{name}"] - (0 if name in ("offset", "mask") else 1)
        for name in call._fields[:5]
    ]
    assert_close_to_reference(call, output, random_grad(call), gradients)


def test_each_v1_backward_asks_only_for_its_own_gradients(ops, monkeypatch):
    deform_compat.patch(extensions=True, backend="portable")
    backend, asked = load_backend(CONV, "portable"), []
    real = backend.backward
    monkeypatch.setattr(backend, "backward", lambda *a: asked.append(list(a[2])) or real(*a))
    through_mmcv(ops)(as_leaves(random_conv(**V1))).sum().backward()
    assert asked == [["input", "offset"], ["weight"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kernel_h": 1, "pad_h": 0}, "kernel's size"),
        ({"stride_w": 0}, "stride must be at least 1"),
        ({"group": 2}, "in each of 2 groups"),
        ({"deformable_group": 2}, "2 deformable groups"),
        ({"bias": torch.empty(0)}, "bias has shape"),
        ({"bias": torch.zeros(8).double()}, "bias is float64"),
        ({"mask": None}, "mask must be a tensor"),
        ({"input": torch.zeros(8, 7, 9)}, "input must have 4 dimensions"),
        ({"grad_output": torch.zeros(2, 8, 1, 9)}, "grad_output has shape"),
        ({"grad_output": torch.zeros(2, 8, 7, 9).double()}, "grad_output is float64"),
        ({"grad_mask": torch.zeros(2, 9, 9, 7)}, "grad_mask has shape"),
        ({"grad_bias": None}, "grad_bias must be a tensor"),
        ({"grad_weight": torch.zeros(8, 8, 3, 3, device="meta")}, "grad_weight is on meta"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_leave_the_buffers_alone(ext, change, message):
    call = random_conv()
    arguments = {**v2_backward_arguments(call), **change}
    with pytest.raises(RuntimeError, match=message):
        ext.modulated_deform_conv_backward(**arguments)
    assert_same_bits(arguments["grad_input"], torch.ones_like(call.input))


@pytest.mark.parametrize("output", [torch.empty(4, 2, 8, 7, 9), torch.empty(2, 8, 7, 9).half()])
def test_a_wrong_output_buffer_is_refused_before_any_kernel(ext, output):
    with pytest.raises(RuntimeError, match=r"^output (has shape|is float16)"):
        ext.modulated_deform_conv_forward(**v2_arguments(random_conv(), output=output))
    assert deform_compat.stats() == {}
