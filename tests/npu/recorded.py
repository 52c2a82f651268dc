"""Numbers that Huawei recorded for its kernels.

They come from the test of ``npu_deformable_conv2d``'s backward in Ascend/pytorch, commit b6464ff2b
(Copyright Huawei Technologies, BSD 3-Clause licence). The layer has a 5x5 kernel, padding 2 and no
bias, and the gradients are those of the output's sum.
"""

import numpy
import torch

_SAMPLES = [
    13.6374, 6.0295, 79.6111, 33.5996,
    53.6248, 62.2289, 14.3497, 47.6463,
    52.3312, 34.1246, 8.6705, 3.3515,
    9.9513, 15.3604, 38.9772, 57.1306,
]  # fmt: skip
_GRAD_INPUT = [
    1018.3082, 1080.2413, 2533.7673, 1305.1088,
    3977.8022, 2363.5249, 1414.8381, 2117.0735,
    1400.9083, 2064.4629, 1945.1212, 2338.8213,
    300.2924, 2646.9910, 1898.9320, 2165.8921,
]  # fmt: skip
_GRAD_OFFSET = [
    -4707.2891, -139.2936, -2391.8394, 31024.4375,
    19856.1621, -1205.9329, -24091.1953, -3947.4133,
    -31050.9805, 4570.9854, 582.9227, -5515.2178,
    78396.9062, -1778.6783, -14314.9893, -2066.9614,
]  # fmt: skip
_GRAD_WEIGHT = [279501.84] * 32

_ATTRIBUTES = ([5, 5], [1, 1, 1, 1], [2, 2, 2, 2])  # The kernel, stride and padding.


def arguments():
    """Input, weight and offset, the last in Huawei's layout."""
    generator = numpy.random.RandomState(1234)
    shapes = ((16, 32, 32, 32), (32, 32, 5, 5), (16, 75, 32, 32))
    return [torch.from_numpy(generator.uniform(0, 10, shape)).float().to("npu") for shape in shapes]


def assert_operators_match():
    input, weight, offset = arguments()
    output, samples = torch.ops.npu.npu_deformable_conv2d(input, weight, offset, None, *_ATTRIBUTES)
    grad_input, grad_weight, grad_offset, _ = torch.ops.npu.npu_deformable_conv2dbk(
        input, torch.ones_like(output), samples, weight, offset, *_ATTRIBUTES
    )
    _assert_close(samples[:, 2, 2, 2], _SAMPLES, rtol=1e-4)
    assert_gradients(grad_input, grad_weight, grad_offset)


def assert_gradients(input, weight, offset):
    _assert_close(input[:, 2, 2, 3], _GRAD_INPUT, rtol=1e-3)
    _assert_close(weight[:, 2, 2, 3], _GRAD_WEIGHT, rtol=1e-3)
    _assert_close(offset[:, 2, 2, 3], _GRAD_OFFSET, rtol=1e-3)


def _assert_close(actual, expected, rtol):
    torch.testing.assert_close(actual.cpu(), torch.tensor(expected), rtol=rtol, atol=0)
