"""Compiles the kernels for a GPU that is not there. Run it to print their resources.

The back ends make their real launches, on CPU tensors, against a stand-in for Triton's driver.
So Triton specialises and compiles just as it would on the GPU, and only skips the start.
"""

import argparse
import re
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
from deform_compat.operators.calls import differentiable
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import Draw
from tests.support.processes import run_program

LAYERS = {
    "256": {"in_channels": 256, "out_channels": 256},
    "7x7": {"in_channels": 64, "out_channels": 256, "kernel": 7, "padding": 3},
    "64": {"in_channels": 64, "out_channels": 64},
    "thin-offset-groups": {"in_channels": 128, "out_channels": 128, "offset_groups": 16},
    "depthwise": {"in_channels": 128, "out_channels": 128, "groups": 128},
    "odd": {"in_channels": 51, "out_channels": 19, "offset_groups": 3, "mask": False},
    "volume": {"in_channels": 64, "out_channels": 64, "rank": 3},
    "wide-volume": {"in_channels": 256, "out_channels": 256, "rank": 3},
    "thin-volume": {"in_channels": 64, "out_channels": 64, "offset_groups": 8, "rank": 3},
    "aggregate": {"channels": 128, "groups": 4},
    "attention": CASES["8 heads of 32"],
    "odd-attention": {"heads": 3, "depth": 13, "points": (3, 6, 3)},
}
# The other layers are convolutions.
RANDOM_CALLS = {
    "aggregate": random_aggregate,
    "attention": random_attention,
    "odd-attention": random_attention,
}
ARITHMETICS = ("float16", "bfloat16", "float32", "tf32")
CONV_KERNELS = ["conv_forward", "conv_weight_gradient", "conv_backward"]
COPY_KERNELS = ["copy_from_planes", "copy_to_planes"]  # The convolution launches these too.
AGGREGATE_KERNELS = ["aggregate_forward", "aggregate_backward"]
ATTENTION_KERNELS = ["attention_forward", "attention_backward"]


def target_of(gpu):
    """``gpu`` is a name such as "sm_90" for NVIDIA, or "gfx942" for AMD."""
    if gpu.startswith("sm_"):
        return GPUTarget("cuda", arch=int(gpu.removeprefix("sm_")), warp_size=32)
    return GPUTarget("hip", arch=gpu, warp_size=64 if gpu.startswith("gfx9") else 32)


class StandInDriver:
    """Answers the three questions that Triton asks before it compiles."""

    def __init__(self, gpu):
        self.target = target_of(gpu)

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

    target = target_of(gpu)
    capability = divmod(target.arch, 10) if target.backend == "cuda" else (9, 0)
    with (
        mock.patch.object(triton.runtime.driver, "_active", StandInDriver(gpu), create=True),
        mock.patch.object(CompiledKernel, "__getitem__", instead_of_starting),
        mock.patch.object(launch, "compiled", {}),
        mock.patch.object(requirements, "capability", return_value=capability),
    ):
        yield compiled


def layer_call(layer, arithmetic, **options):
    dtype = torch.float32 if arithmetic == "tf32" else getattr(torch, arithmetic)
    random_call = RANDOM_CALLS.get(layer, random_conv)
    return random_call(**{**LAYERS[layer], **options}, dtype=dtype)


def in_large_storage(tensor):
    """Like one frame of a video of over 2 GiB. The rest is never touched, so it takes no memory."""
    storage = tensor.new_empty(2**31 // tensor.element_size())
    return storage[: tensor.numel()].view(tensor.shape).copy_(tensor)


def without_values(operator, layer):
    """A benchmark's layer on the meta device."""
    if operator == "attention":
        return _attention_without_values(layer)

    def draw_nothing(draw, shape, dtype, *rest, **keywords):
        return torch.empty(shape, dtype=dtype, device="meta")

    random_call = random_conv if operator == "conv" else random_aggregate
    with mock.patch.object(Draw, "__call__", draw_nothing):
        return random_call(**layer, dtype=torch.half)


def _attention_without_values(layer):
    """``random_attention`` computes with what it draws, so a tiny call is drawn and enlarged."""
    tiny = random_attention(**{**layer, "batch": 1, "queries": 1, "depth": 1}, device="meta")
    pixels = sum(height * width for height, width in layer["levels"])
    queries = pixels if layer["queries"] is None else layer["queries"]
    shape = (layer["batch"], queries, layer["heads"], sum(tiny.points))
    return tiny._replace(
        value=tiny.value.new_empty(layer["batch"], pixels, layer["heads"], layer["depth"]),
        locations=tiny.locations.new_empty(*shape, 2),
        weights=tiny.weights.new_empty(shape),
    )


def launch_all(call, tf32=False, wanted=None):
    """Makes the launches of the forward and of the backward."""
    backend = load_backend(call.operator, "triton")
    with mock.patch.object(conv.TritonConv, "rounding", return_value=Rounding(products=tf32)):
        output = backend.forward(call)
        backend.backward(call, grad=output, wanted=wanted or differentiable(call))


def compile_layer(gpu, layer, arithmetic, **options):
    """The operator's own kernels, without the copies around them."""
    with compiling_for(gpu) as compiled:
        launch_all(layer_call(layer, arithmetic, **options), tf32=arithmetic == "tf32")
    return [kernel for kernel in compiled if kernel.name not in COPY_KERNELS]


class Resources(NamedTuple):
    warps: int
    registers: int  # For each thread.
    spilled_bytes: int
    shared_bytes: int
    matrix_instruction: str


def resources(kernel):
    """For NVIDIA targets. Registers that do not fit go to the stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = run_program(*command).stdout
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    matrix = re.search(r"\b(wgmma|mma|tcgen05)\.(mma_async|sync|mma)\b", kernel.asm["ptx"])
    return Resources(
        warps=kernel.metadata.num_warps,
        registers=int(registers),
        spilled_bytes=int(stack),
        shared_bytes=kernel.metadata.shared,
        matrix_instruction=matrix[1] if matrix else "none",
    )


def print_rows(layer, arithmetic, gpus):
    """Prints a row for each kernel, with a cell for each GPU."""
    kernels_by_gpu = [compile_layer(gpu, layer, arithmetic) for gpu in gpus]
    for builds in zip(*kernels_by_gpu):
        cells = [layer, arithmetic, builds[0].name, str(builds[0].metadata.num_warps)]
        for build in builds:
            used = resources(build)
            cells.append(
                f"{used.registers} / {used.spilled_bytes} / {used.shared_bytes / 1024:.0f}"
            )
        print("|", " | ".join(cells), "|", flush=True)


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
            print_rows(layer, arithmetic, options.gpus)


if __name__ == "__main__":
    main()
