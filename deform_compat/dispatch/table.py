"""The routing table. The auto-patch reads it before torch is loaded, so it imports nothing."""

# For each operator, where its back ends live. They load on first use.
BACKENDS = {
    "deform_conv2d": {
        "native": "native.conv:NativeConv",
        "cpu": "cpu.conv:CpuConv",
        "triton": "cuda.conv:TritonConv",
        "mx_driving": "npu.mx_driving:MxDrivingConv",
        "npu": "npu.conv:NpuConv",
        "portable": "portable.conv:PortableConv",
    },
    "deform_aggregate": {
        "cpu": "cpu.aggregate:CpuAggregate",
        "triton": "cuda.aggregate:TritonAggregate",
        "portable": "portable.aggregate:PortableAggregate",
    },
}
BACKEND_NAMES = tuple(BACKENDS["deform_conv2d"])

# For each device type, the order in which back ends are asked.
ORDER = {
    "cpu": ("native", "cpu", "portable"),
    "cuda": ("native", "triton", "portable"),
    "npu": ("mx_driving", "npu", "portable"),
}
OTHER_DEVICES = ("native", "portable")
# Where fast=True differs. CUDA joins when a benchmark on a GPU shows that triton wins.
FAST_ORDER = {
    "cpu": ("cpu", "portable"),
}
