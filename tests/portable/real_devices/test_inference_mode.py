"""Under ``inference_mode`` a lazy device cannot view a tensor that was made outside it."""

from contextlib import nullcontext
from importlib import import_module

import pytest
import torch

import deform_compat
from deform_compat.core.device import device_named
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.conv import CONV, CONV1D
from deform_compat.operators.draw import Draw
from tests.portable.real_devices import DEVICE, on_device

pytestmark = on_device


def attention(levels_as_list):
    call = ATTENTION.sample()

    def attend(value, shapes, locations, weights):
        levels = call.spatial_shapes.tolist() if levels_as_list else shapes
        return deform_compat.deform_attention(value, levels, locations, weights)

    by_level = [tensor.unflatten(3, (3, 4)) for tensor in (call.locations, call.weights)]
    return attend, (call.value, call.spatial_shapes, *by_level)


def supplied_attention():
    def attend(value, shapes, *samples):
        extension = import_module("MultiScaleDeformableAttention")
        return extension.ms_deform_attn_forward(value, shapes, None, *samples, 64)

    _, tensors = attention(levels_as_list=False)
    return attend, tensors


def supplied_dcnv4():
    def aggregate(*tensors):
        geometry = (3, 3, 1, 1, 1, 1, 1, 1, 2, 4, 1.0, 256, False)
        return import_module("DCNv4.functions").DCNv4Function.apply(*tensors, *geometry)

    return aggregate, (AGGREGATE.sample().input, Draw(0, "cpu")((2, 7, 9, 56), torch.float32))


def convolution(operator, padding=1, is_batched=True, bias_shape=(-1,), **layer):
    call = operator.sample(**layer)
    function = getattr(deform_compat, operator.name)
    input = call.input
    offset = call.offset
    if padding == "same":
        image_sized = [slice(length) for length in call.image_size]
        offset = offset[(..., *image_sized)]
    if not is_batched:
        input = input[0]
        offset = offset[0]
    tensors = input, offset.contiguous(), call.weight, call.bias.view(bias_shape)
    return lambda *tensors: function(*tensors, padding=padding), tensors


FORMS = {
    "attention": lambda: attention(levels_as_list=False),
    "attention with a list": lambda: attention(levels_as_list=True),
    "supplied attention": supplied_attention,
    "supplied DCNv4": supplied_dcnv4,
    "1-D": lambda: convolution(CONV1D),
    "1-D, unbatched": lambda: convolution(CONV1D, is_batched=False),
    "1-D, same": lambda: convolution(CONV1D, "same", kernel=2),
    "same": lambda: convolution(CONV, "same", kernel=2),
    "unbatched": lambda: convolution(CONV, is_batched=False),
    "bias of four axes": lambda: convolution(CONV, bias_shape=(1, -1, 1, 1)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_call_takes_tensors_from_outside_and_gives_one_that_has_views(form):
    function, tensors = FORMS[form]()
    with device_named(DEVICE).set_aside() or nullcontext():
        with deform_compat.patched(extensions=True, backend="reference"):
            expected = function(*tensors)
    deform_compat.patch(extensions=True)
    moved = [tensor.to(DEVICE).requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    with torch.inference_mode():
        output = function(*moved)
        flat = output.flatten()
    assert output.device.type == DEVICE
    assert set(deform_compat.stats()) <= {"portable", "grid_sample"}
    assert sum(deform_compat.stats().values()) == 1
    largest_error = float((flat - expected.flatten().to(DEVICE)).abs().max())
    assert largest_error < 2e-5 * float(expected.abs().max())
