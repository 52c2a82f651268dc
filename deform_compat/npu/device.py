"""Huawei's Ascend NPUs."""

from deform_compat.core.device import Device
from deform_compat.npu import precision


class Npu(Device):
    order = ("mx_driving", "npu", "grid_sample", "portable")
    opt_in = ("mx_driving",)
    plugin = "torch_npu"
    packages = ("torch_npu", "torchvision_npu", "mx_driving")
    has_events = True

    def reduces_matmul(self) -> bool:
        return precision.reduces_matmul()
