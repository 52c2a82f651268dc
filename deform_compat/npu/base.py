"""What the Ascend back ends share: when they decline, and what reaches their kernels."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from deform_compat.checking.probe import probe
from deform_compat.npu import precision
from deform_compat.npu.probe_layer import ProbeLayer
from deform_compat.operators.backend import Backend, Rounding
from deform_compat.operators.base import CallT
from deform_compat.operators.calls import converted
from deform_compat.operators.conv import nonfinite
from deform_compat.operators.conv.call import ConvCall
from deform_compat.operators.window import too_long_for_float32


class AscendBackend(Backend[CallT]):
    @abstractmethod
    def limits_exceeded(self, call: CallT) -> list[str]:
        """The reasons to decline a call on an NPU that are known without running anything."""

    @abstractmethod
    def most_elements(self, call: CallT) -> int:
        """The size of the largest tensor that the kernel indexes."""

    @abstractmethod
    def failed_probes(self, call: CallT) -> list[str]:
        """The reasons to decline that a probe finds. It runs only for a call within the limits."""

    def reasons(self, call: CallT) -> list[str]:
        device = call.input.device
        if device.type != "npu":
            return [f"it runs on npu, and the tensors are on {device.type}"]
        reasons = self.limits_exceeded(call)
        if 0 in call.input.shape or 0 in call.output_shape:
            reasons.append("it takes no empty tensors")
        if self.most_elements(call) >= 2**31:
            reasons.append("the call is too large for its 32-bit indices")
        if call.training and torch.are_deterministic_algorithms_enabled():
            reasons.append("its backward is not deterministic")
        if reasons:
            return reasons
        return self.failed_probes(call)


class AscendConv(AscendBackend[ConvCall]):
    @abstractmethod
    def probe_layer(self, call: ConvCall) -> ProbeLayer:
        """The layer that the kernel must get right before it is trusted with this call."""

    def reasons(self, call: ConvCall) -> list[str]:
        return super().reasons(call) + too_long_for_float32(call)

    def most_elements(self, call: ConvCall) -> int:
        batch, channels = call.input.shape[:2]
        all_taps = batch * call.taps * math.prod(call.output_size)
        sampled_values = all_taps * channels
        packed_offsets = all_taps * call.offset_groups * 3  # A sample has an x, a y and a mask.
        return max(call.input.numel(), math.prod(call.output_shape), sampled_values, packed_offsets)

    def failed_probes(self, call: ConvCall) -> list[str]:
        layer = self.probe_layer(call)
        device = call.input.device
        return probe(
            self,
            device,
            key=(layer, self.rounding(call)),  # A stricter setting needs a new probe.
            subject=layer,
            tiny_calls=lambda: [layer.call(device)],
            backward=call.training,
        )

    def with_own_edge_rule(self, call: ConvCall) -> ConvCall:
        """Huawei's kernel gives an offset no gradient at a coordinate of exactly -1."""
        return call._replace(zero_edge=True)

    def rounding(self, call: ConvCall) -> Rounding:
        return Rounding(products=precision.reduces_convolution(), positions=True)


def for_kernel(call: ConvCall) -> ConvCall:
    """The call in float32, with a mask, and with no offset that would make a wild address.

    Older chips compute in float32 whatever they get. Ascend 950 wants one dtype for all tensors,
    and a half type there would round the offsets.
    """
    call = converted(call, Tensor.float)
    mask = call.mask
    if mask is None:
        offset_y = call.offset[:, ::2]  # It has the shape that a mask would have.
        mask = torch.ones_like(offset_y)
    return call._replace(offset=nonfinite.finite_and_bounded(call), mask=mask)


def over_limit(what: str, count: int, most: int) -> list[str]:
    """The reason to decline, if there is more of something than a kernel takes."""
    return [f"it takes at most {most} {what}, got {count}"] if count > most else []
