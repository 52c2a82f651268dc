"""Ascend."""

from deform_compat.core.device import Device
from deform_compat.npu import precision


class Npu(Device):
    order, opt_in = ("mx_driving", "npu", "grid_sample", "portable"), ("mx_driving",)
    plugin, packages = "torch_npu", ("torch_npu", "torchvision_npu", "mx_driving")
    has_events = True

    def reduces_matmul(self) -> bool:
        return precision.reduces_matmul()
