"""Compiles the kernels for a GPU that is not there. Run it to print their resources.

The back ends make their real launches, on CPU tensors, against a stand-in for Triton's driver.
So Triton specialises and compiles just as it would on the GPU, and only skips the start.
"""

import argparse
import re
import subprocess
import tempfile
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from deform_compat.cuda import conv, launch, requirements
from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.aggregate.samples import random_aggregate
from deform_compat.operators.attention.samples import CASES, random_attention
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import differentiable
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import Draw

LAYERS = {
    "256": {"in_channels": 256, "out_channels": 256},
    "7x7": {"in_channels": 64, "out_channels": 256, "kernel": 7, "padding": 3},
    "64": {"in_channels": 64, "out_channels": 64},
    "thin-offset-groups": {"in_channels": 128, "out_channels": 128, "offset_groups": 16},
    "depthwise": {"in_channels": 128, "out_channels": 128, "groups": 128},
    "odd": {"in_channels": 51, "out_channels": 19, "offset_groups": 3, "mask": False},
    "aggregate": {"channels": 128, "groups": 4},
    "attention": CASES["8 heads of 32"],
    "odd-attention": {"heads": 3, "depth": 13, "points": (3, 6, 3)},
}
ARITHMETICS = ("float16", "bfloat16", "float32", "tf32")
CONV_KERNELS = ["conv_forward", "conv_weight_gradient", "conv_backward"]
AGGREGATE_KERNELS = ["aggregate_forward", "aggregate_backward"]
ATTENTION_KERNELS = ["attention_forward", "attention_backward"]


class StandInDriver:
    """Answers the three questions that Triton asks before it compiles."""

    def __init__(self, gpu):
        if gpu.startswith("gfx"):
            self.target = GPUTarget("hip", gpu, 64 if gpu.startswith("gfx9") else 32)
        else:
            self.target = GPUTarget("cuda", int(gpu.removeprefix("sm_")), 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        # Triton remembers kernels for each device. A new one keeps earlier tests' kernels out.
        return self

    def get_current_stream(self, device):
        return 0


@contextmanager
def compiling_for(gpu):
    """Yields a list, which gets the compiled kernel of each launch, with its ``grid``."""
    compiled = []

    def instead_of_starting(kernel, grid):
        kernel.grid = grid
        return lambda *arguments: compiled.append(kernel)

    capability = divmod(int(gpu[3:]), 10) if gpu.startswith("sm_") else (9, 0)
    with (
        mock.patch.object(triton.runtime.driver, "_active", StandInDriver(gpu), create=True),
        mock.patch.object(CompiledKernel, "__getitem__", instead_of_starting),
        mock.patch.object(launch, "compiled", {}),
        mock.patch.object(requirements, "capability", return_value=capability),
    ):
        yield compiled


def layer_call(layer, arithmetic, **options):
    dtype = getattr(torch, "float32" if arithmetic == "tf32" else arithmetic)
    others = {"aggregate": random_aggregate, "attention": random_attention}
    random_call = others.get(layer.rpartition("-")[2], random_conv)
    return random_call(**{**LAYERS[layer], **options}, dtype=dtype)


def in_large_storage(tensor):
    """Like one frame of a video of over 2 GiB. The rest is never touched, so it takes no memory."""
    storage = tensor.new_empty(2**31 // tensor.element_size())
    return storage[: tensor.numel()].view(tensor.shape).copy_(tensor)


def without_values(operator, layer):
    """A benchmark layer in float16, on the meta device."""

    def empty(_, shape, dtype, *rest):
        return torch.empty(shape, dtype=dtype, device="meta")

    if operator == "attention":
        pixels = sum(height * width for height, width in layer["levels"])
        call = random_attention(**{**layer, "batch": 1, "queries": 1, "depth": 1}, device="meta")
        images, samples = layer["batch"], call.weights.shape[2:]
        weights = call.weights.new_empty(images, layer["queries"] or pixels, *samples)
        value = call.value.new_empty(images, pixels, layer["heads"], layer["depth"])
        return call._replace(value=value, weights=weights, locations=torch.stack([weights] * 2, 4))
    with mock.patch.object(Draw, "__call__", empty):
        return {"conv": random_conv, "aggregate": random_aggregate}[operator](
            **layer, dtype=torch.half
        )


def launch_all(call, tf32=False, wanted=None):
    backend = load_backend(call.operator, "triton")
    with mock.patch.object(conv.TritonConv, "rounding", return_value=Rounding(tf32)):
        backend.backward(call, backend.forward(call), wanted or differentiable(call))


def compile_layer(gpu, layer, arithmetic):
    with compiling_for(gpu) as compiled:
        launch_all(layer_call(layer, arithmetic), tf32=arithmetic == "tf32")
    return compiled


class Resources(NamedTuple):
    warps: int
    registers: int  # for each thread
    spilled_bytes: int
    shared_bytes: int
    matrix_instruction: str


def resources(kernel):
    """For NVIDIA targets. Registers that do not fit go to the stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    matrix = re.search(r"\b(wgmma|mma|tcgen05)\.(mma_async|sync|mma)\b", kernel.asm["ptx"])
    return Resources(
        kernel.metadata.num_warps,
        int(registers),
        int(stack),
        kernel.metadata.shared,
        matrix[1] if matrix else "none",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", nargs="+", default=["sm_80", "sm_90"])
    parser.add_argument("--layers", nargs="+", default=list(LAYERS), choices=LAYERS)
    parser.add_argument("--dtypes", nargs="+", default=ARITHMETICS, choices=ARITHMETICS)
    options = parser.parse_args()
    print(f"Triton {triton.__version__}: registers / spilled bytes / shared KiB\n")
    print("| Layer | dtype | Kernel | Warps |", " | ".join(options.gpus), "|")
    print("|---" * (4 + len(options.gpus)) + "|")
    for layer in options.layers:
        for arithmetic in options.dtypes:
            for kernels in zip(*[compile_layer(gpu, layer, arithmetic) for gpu in options.gpus]):
                used = [resources(kernel) for kernel in kernels]
                cells = [layer, arithmetic, kernels[0].name, str(used[0].warps)]
                cells += [
                    f"{one.registers} / {one.spilled_bytes} / {one.shared_bytes / 1024:.0f}"
                    for one in used
                ]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
