"""An emulator of torch_npu's two deformable operators, on the CPU.

Where a chip would read wild memory or misread a tensor, it raises. Where Huawei's kernels differ,
it takes the less helpful side: it never reads the mask of a sample outside the image.
"""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.nn import functional

from tests.support.stand_ins import device

CHIP_NAMES = {"910": "Ascend910B4", "950": "Ascend950PR_9579"}
GENERATIONS = tuple(CHIP_NAMES)
FORWARD = "npu_deformable_conv2d"
BACKWARD = "npu_deformable_conv2dbk"
_HF32_STEP = 1 << 13  # HF32 lacks the low 13 bits of a float32.
_ATTRIBUTES = (
    "int[2] kernel_size, int[] stride, int[] padding, int[4] dilation=[1,1,1,1], int groups=1, "
    "int deformable_groups=1, bool modulated=True"
)
_SCHEMAS = (
    f"{FORWARD}(Tensor input, Tensor weight, Tensor offset, Tensor? bias, {_ATTRIBUTES})"
    f" -> (Tensor, Tensor)",
    f"{BACKWARD}(Tensor input, Tensor grad_output, Tensor offset_out, Tensor weight, Tensor offset,"
    f" {_ATTRIBUTES}) -> (Tensor, Tensor, Tensor, Tensor)",
)


class Launch(NamedTuple):
    """The arguments that the two operators share."""

    input: torch.Tensor
    weight: torch.Tensor
    offset: torch.Tensor
    kernel: list
    stride: list
    padding: list
    dilation: list = (1, 1, 1, 1)
    groups: int = 1
    offset_groups: int = 1
    modulated: bool = True


class Emulator:
    def __init__(self, generation):
        self.generation = generation
        self.launches = []  # Each launch adds its operator's name.
        self.cost = 1  # A launch takes so long on the device's clock.
        # A test may set a function of an operator's name and a launch. Its result runs instead.
        self.fault = None

    @contextmanager
    def registered(self, key, forward, backward):
        library = torch.library.Library("npu", "FRAGMENT")
        for schema, kernel in zip(_SCHEMAS, (forward, backward)):
            library.impl(library.define(schema), kernel, key)
        try:
            yield self
        finally:
            if hasattr(library, "_destroy"):
                library._destroy()
            for name in (FORWARD, BACKWARD):
                vars(torch.ops.npu).pop(name, None)

    def on_device(self):
        """Registers the operators for the stand-in device's tensors."""

        def lifted(kernel):
            def run(*arguments):
                tensors = [argument for argument in arguments if torch.is_tensor(argument)]
                _require(not any(tensor.is_cpu for tensor in tensors), "a CPU tensor")
                return device.device_view(kernel(*device.host_view(arguments)))

            return run

        return self.registered(device.KEY, lifted(self.forward), lifted(self.backward))

    def forward(self, input, weight, offset, bias, *attributes):
        dtype = self._result_dtype(input, weight, offset, bias)
        launch = self._begin(FORWARD, input, weight, offset, attributes)
        samples = _sampled_map(launch)
        bias = None if bias is None else bias.float()
        output = functional.conv2d(
            _hf32(samples), _hf32(launch.weight), bias, launch.kernel, groups=launch.groups
        )
        return output.to(dtype), samples.to(dtype)

    def backward(self, input, grad, samples, weight, offset, *attributes):
        dtype = self._result_dtype(input, grad, samples, weight, offset)
        launch = self._begin(BACKWARD, input, weight, offset, attributes)
        _require(grad.shape == (len(input), len(weight), *offset.shape[2:]), "grad's shape")
        convolution = {"stride": launch.kernel, "groups": launch.groups}
        rounded = _hf32(grad.float())
        grad_samples = torch.nn.grad.conv2d_input(
            samples.shape, _hf32(launch.weight), rounded, **convolution
        )
        grad_weight = torch.nn.grad.conv2d_weight(
            _hf32(samples.float()), weight.shape, rounded, **convolution
        )
        grad_input, grad_offset = pull_back(
            lambda input, offset: _sampled_map(launch._replace(input=input, offset=offset)),
            (launch.input, launch.offset),
            grad_samples,
        )
        grad_bias = grad.float().sum(dim=(0, 2, 3))
        gradients = (grad_input, grad_weight, grad_offset, grad_bias)
        return tuple(gradient.to(dtype) for gradient in gradients)

    def _result_dtype(self, *tensors):
        dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
        _require(dtypes <= {torch.float32, torch.float16, torch.bfloat16}, "the dtype")
        if self.generation == "910":
            return torch.float32
        _require(len(dtypes) == 1, "mixed dtypes")
        return dtypes.pop()

    def _begin(self, operator, input, weight, offset, attributes):
        capturing = hasattr(torch, "npu") and torch.npu.is_current_stream_capturing()
        _require(self.generation == "950" or not capturing, "to be captured in a graph")
        self.launches.append(operator)
        device.clock.advance(self.cost)
        launch = Launch(input.float(), weight.float(), offset.float(), *attributes)
        _check(launch)
        return self.fault(operator, launch) if self.fault else launch


def _require(condition, what):
    if not condition:
        raise RuntimeError(f"the emulator refuses {what}")


def _check(launch):
    weight = launch.weight
    batch, channels, height, width = launch.input.shape
    kernel_height, kernel_width = launch.kernel
    taps = kernel_height * kernel_width
    _require(launch.modulated, "modulated=False")
    _require(launch.input.numel() and weight.numel() and launch.offset.numel(), "empty tensors")
    lengths = {len(launch.stride), len(launch.padding), len(launch.dilation)}
    _require(lengths == {4}, "lists that are not of 4")
    # The stride and the dilation have a number for each axis of NCHW.
    _require([*launch.stride[:2], *launch.dilation[:2]] == [1] * 4, "steps along batch or channels")
    _require(taps <= 2048 and weight[0].numel() <= 65535, "so large a kernel")
    _require(weight.shape[1:] == (channels / launch.groups, *launch.kernel), "the weight's shape")
    _require(len(weight) % launch.groups == channels % launch.offset_groups == 0, "the groups")

    top, bottom, left, right = launch.padding
    stride_y, stride_x = launch.stride[2:]
    dilation_y, dilation_x = launch.dilation[2:]
    rows = (height + top + bottom - dilation_y * (kernel_height - 1) - 1) // stride_y + 1
    columns = (width + left + right - dilation_x * (kernel_width - 1) - 1) // stride_x + 1
    expected = (batch, 3 * launch.offset_groups * taps, rows, columns)
    _require(launch.offset.shape == expected, "the offset's shape")


def _hf32(tensor):
    """Rounds to 10 bits of mantissa, unless the user has switched that off."""
    if hasattr(torch, "npu") and not torch.npu.conv.allow_hf32:
        return tensor
    bits = tensor.contiguous().view(torch.int32)
    rounded = (bits + _HF32_STEP // 2) & -_HF32_STEP
    return torch.where(tensor.isfinite(), rounded.view(torch.float32), tensor)


def _sampled_map(launch):
    x, y, mask = launch.offset.unflatten(1, (3, launch.offset_groups, *launch.kernel)).unbind(1)
    top_and_left = launch.padding[::2]
    return sample(launch.input, y, x, mask, launch.stride[2:], top_and_left, launch.dilation[2:])


def sample(image, y, x, mask, stride, padding, dilation, reads_edge=False):
    """From offsets and masks as [N, G, kh, kw, Ho, Wo] to samples as [N, C, Ho * kh, Wo * kw].

    ``reads_edge`` counts a coordinate of exactly -1 as inside the image.
    """
    _require((y.abs() < 2**24).all() and (x.abs() < 2**24).all(), "an offset that is no address")
    batch, channels, height, width = image.shape
    _, groups, kh, kw, rows, columns = y.shape
    y = y + _grid(kh, rows, stride[0], padding[0], dilation[0]).view(kh, 1, rows, 1)
    x = x + _grid(kw, columns, stride[1], padding[1], dilation[1]).view(kw, 1, columns)
    y, x, mask = [
        values.permute(0, 1, 4, 2, 5, 3).reshape(batch, groups, 1, -1) for values in (y, x, mask)
    ]
    above = torch.ge if reads_edge else torch.gt
    inside = above(y, -1) & above(x, -1) & (y < height) & (x < width)
    y, x, mask = [torch.where(inside, values, 0) for values in (y, x, mask)]
    pixels = functional.pad(image, (1, 1, 1, 1)).reshape(batch, groups, channels // groups, -1)
    top = y.detach().floor()
    left = x.detach().floor()
    first = (top.long() + 1) * (width + 2) + left.long() + 1
    total = 0
    for down, row_share in enumerate((top + 1 - y, y - top)):
        for right, column_share in enumerate((left + 1 - x, x - left)):
            address = torch.where(inside, first + down * (width + 2) + right, 0)
            values = pixels.gather(3, address.expand(-1, -1, pixels.shape[2], -1))
            total = total + values * (row_share * column_share * mask)
    return total.reshape(batch, channels, rows * kh, columns * kw)


def _grid(taps, outputs, stride, padding, dilation):
    """Each tap's position for each output along one axis, as [taps, outputs]."""
    tap = torch.arange(taps, device="cpu")
    output = torch.arange(outputs, device="cpu")
    return tap[:, None] * dilation + output * stride - padding


def pull_back(function, arguments, grad):
    """The arguments' gradients, by an autograd that ignores the caller's modes and hooks."""
    with torch.inference_mode(False), torch.enable_grad():
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda tensor: tensor):
            leaves = [argument.clone().requires_grad_() for argument in arguments]
            return torch.autograd.grad(function(*leaves), leaves, grad)
