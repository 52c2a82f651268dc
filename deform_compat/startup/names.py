"""The tables of names. Start-up and the commands' help read them, so this imports nothing."""

# The folders of operators/.
OPERATORS = ("conv", "aggregate", "attention")

# Each back end's folder. It serves an operator if it has a module of that name with a BACKEND.
BACKENDS = {
    "native": "native",
    "cpu": "cpu",
    "triton": "cuda",
    "mx_driving": "npu.mx_driving",
    "npu": "npu",
    "portable": "portable",
}

# For each device type, the order in which back ends are asked.
ORDER = {
    "cpu": ("native", "cpu", "portable"),
    "cuda": ("native", "triton", "portable"),
    "npu": ("mx_driving", "npu", "portable"),
}
OTHER_DEVICES = ("native", "portable")
# Where fast=True differs.
FAST_ORDER = {"cpu": ("cpu", "portable")}
