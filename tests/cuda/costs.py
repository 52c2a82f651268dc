"""Counts on the emulator what a GPU would pay for each of the benchmark's layers.

Each count stands beside the least that the layer needs. That is, for each kernel:

- The corners of each sample that lie in the image are read, and get their gradient in float32.
- Any other tensor that the kernel uses is read once, or written once in its own dtype.
- Shared memory takes no pass for a bank conflict.

A sector counts each time that a warp asks for it, though a GPU's caches serve many of those. Two
samples of one request may share a sector, so a count can fall a little below the least. The copies
and sums around the kernels are not counted, nor is what the tensor cores of sm_90 and sm_100 read
from shared memory themselves. ptxas may merge neighbouring loads, and so spare some of the bank
conflicts that the PTX has. None of this is a time.
"""

import argparse
import math
from collections import defaultdict
from typing import NamedTuple
from unittest import mock

import torch

from deform_compat.cli.benchmarking import layers
from deform_compat.cuda import conv_plans, requirements
from deform_compat.cuda.arguments import SumBuffers
from deform_compat.dispatch.routing import load_backend
from deform_compat.operators.aggregate import AGGREGATE
from deform_compat.operators.aggregate.reference import tap_positions as aggregate_positions
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.attention.reference import level_positions
from deform_compat.operators.calls import by_name, differentiable, in_float64
from deform_compat.operators.conv import CONV, CONV1D, CONV3D
from deform_compat.operators.conv.planar import planar_form
from deform_compat.operators.conv.reference import tap_positions as conv_positions
from deform_compat.operators.draw import random_grad
from deform_compat.operators.plans import plans
from tests.cuda.emulator import library
from tests.cuda.emulator.gpu import emulating

SECTOR_BYTES = 32
FLOAT32_BYTES = 4
FLOATS_IN_VECTOR_ATOMIC = 4
MOST_PIXELS = 512  # of the output, in a shrunken layer
MOST_QUERIES = 256
# These weigh the kinds of cost against each other. A pass of shared memory could move a word of
# each bank, and an atomic takes a word at least.
BYTES_OF_EACH = {"Bytes read": 1, "Bytes written": 1, "Atomics": 4, "Shared passes": 128}

LAYERS = {
    f"{operator.short_name}/{name}": (operator, options)
    for operator in (CONV, CONV1D, CONV3D, AGGREGATE, ATTENTION)
    for table in (layers.MODELS, layers.OTHER)
    for name, options in table.get(operator.short_name, {}).items()
}
# The tensor that a kernel's argument holds, or holds the gradient of, where their names differ.
TENSORS = {
    "value": "image",
    "locations": "offset",
    "weights": "mask",
    "spatial_shapes": "shapes",
    "grad_output": "output",
    "partial_sums": "output",
    "grad_weight": "weight",
    f"sum_buffers[{SumBuffers._fields.index('image_floats')}]": "image",
    f"sum_buffers[{SumBuffers._fields.index('offset')}]": "offset",
    f"sum_buffers[{SumBuffers._fields.index('mask')}]": "mask",
}


class Cost(NamedTuple):
    paid: int
    least: int

    @property
    def ratio(self):
        return self.paid / self.least

    @classmethod
    def total(cls, costs):
        costs = list(costs)
        return cls(sum(cost.paid for cost in costs), sum(cost.least for cost in costs))

    def __str__(self):
        return f"{self.paid / 1000:,.0f} / {self.least / 1000:,.0f}"


class KernelCosts(NamedTuple):
    read: dict[str, Cost]  # Bytes, by tensor.
    written: dict[str, Cost]  # The same for stores and atomics.
    atomics: Cost  # Each is one thread's.
    passes: Cost  # Of shared memory. Each one beyond the least is a bank conflict.

    def totals(self):
        return {
            "Bytes read": Cost.total(self.read.values()),
            "Bytes written": Cost.total(self.written.values()),
            "Atomics": self.atomics,
            "Shared passes": self.passes,
        }


def shrunken(options):
    """The layer on one small image, and the share of its outputs that this keeps."""
    if "levels" in options:
        return {**options, "batch": 1, "queries": MOST_QUERIES}, 1
    size = list(options["size"])
    inputs_per_output = options.get("stride", 1) ** len(size)
    while math.prod(size) > MOST_PIXELS * inputs_per_output:
        longest = size.index(max(size))
        size[longest] = (size[longest] + 1) // 2
    share = math.prod(size) / (options["batch"] * math.prod(options["size"]))
    return {**options, "batch": 1, "size": tuple(size)}, share


def corners_inside(coordinates, sides):
    """How many corners of these samples lie in an image with those sides."""
    corners = 1
    for coordinate, side in zip(coordinates, sides):
        pixels = torch.stack([coordinate.floor(), coordinate.floor() + 1])
        corners = corners * ((pixels >= 0) & (pixels < side)).sum(dim=0)
    return int(corners.sum())


def sampled_values(call):
    """How many of the image's values all the samples read together."""
    call = in_float64(call)
    if call.operator is ATTENTION:
        levels = level_positions(call)
        corners = sum(corners_inside((at.y, at.x), (at.height, at.width)) for at in levels)
        return corners * call.value.shape[3]
    if call.operator is AGGREGATE:
        taps = aggregate_positions(call)
        channels = call.input.shape[3] // call.groups
    else:
        taps = conv_positions(call)
        channels = call.input.shape[1] // call.offset_groups
    return sum(corners_inside(position, call.image_size) for position in taps) * channels


def costs_of(finished, call):
    """Sets one launch's counts beside the least."""
    tensors = {TENSORS.get(name, name): tensor for name, tensor in by_name(call).items()}
    once = {name: tensor.nbytes for name, tensor in tensors.items()}
    once["output"] = math.prod(call.output_shape) * call.input.element_size()
    sampled = sampled_values(call)
    least_read = {**once, "image": sampled * call.input.element_size()}
    least_written = {**once, "image": sampled * FLOAT32_BYTES}

    read = {}
    written = {}
    atomics = 0
    for argument, traffic in finished.traffic.items():
        name = TENSORS.get(argument, argument)
        if traffic.loaded_sectors:
            read[name] = Cost(traffic.loaded_sectors * SECTOR_BYTES, least_read[name])
        if sectors := traffic.stored_sectors + traffic.atomic_sectors:
            written[name] = Cost(sectors * SECTOR_BYTES, least_written[name])
        atomics += traffic.atomics
    has_vectors = requirements.has_vector_atomics(call.input.device)
    floats_at_once = FLOATS_IN_VECTOR_ATOMIC if has_vectors else 1
    least_atomics = sampled // floats_at_once if "image" in written else 0
    shared = finished.shared
    passes = Cost(shared.passes, least=shared.passes - shared.bank_conflicts)
    return KernelCosts(read, written, Cost(atomics, least_atomics), passes)


def count(gpu, layer, dtype):
    """The costs of a layer's forward and backward, by kernel."""
    operator, options = LAYERS[layer]
    options, share = shrunken(options)
    call = operator.sample(**options, dtype=dtype)
    backend = load_backend(operator, "triton")
    gpu.counts_costs = True
    gpu.launches.clear()
    plans.clear()
    # The GPU shrinks with the layer, so that the work is cut up as it would be at full size.
    with mock.patch.multiple(
        conv_plans,
        _FULL_GPU=math.ceil(conv_plans._FULL_GPU * share),
        _ENOUGH_TILES=math.ceil(conv_plans._ENOUGH_TILES * share),
        _WEIGHT_GRADIENT_PROGRAMS=math.ceil(conv_plans._WEIGHT_GRADIENT_PROGRAMS * share),
    ):
        backend.forward(call)
        backend.backward(call, random_grad(call), differentiable(call))
    if operator is CONV1D:
        call = planar_form(call).planar(reads_edge=False)  # This is what the kernels got.
    own = [finished for finished in gpu.launches if finished.kernel in gpu.launched]
    return {finished.kernel: costs_of(finished, call) for finished in own}


def print_row(*cells):
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_layer(layer, kernels):
    for kernel, costs in kernels.items():
        print_row(layer, kernel, *costs.totals().values())


def print_ranking(kernels_by_layer):
    """Adds up each kind of cost over the layers, and puts the largest waste first."""
    costs = defaultdict(list)
    for kernels in kernels_by_layer:
        for kernel, found in kernels.items():
            for kind, cost in found.totals().items():
                costs[kernel, kind].append(cost)
    totals = {row: Cost.total(found) for row, found in costs.items()}
    wasted = {
        (kernel, kind): (total.paid - total.least) * BYTES_OF_EACH[kind]
        for (kernel, kind), total in totals.items()
    }
    print_header("Kernel", "Cost", "All layers", "Times the least", "Wasted MB")
    for row in sorted(wasted, key=wasted.get, reverse=True):
        total = totals[row]
        if total.paid > 0:
            ratio = f"{total.ratio:.2f}" if total.least else "-"
            print_row(*row, total, ratio, f"{round(wasted[row] / 1e6):,}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gpu", default="sm_90")
    parser.add_argument("--dtype", default="float16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--tf32", action="store_true", help="allow it for float32")
    parser.add_argument("--only", nargs="+", default=[""], help="layers with this in their names")
    options = parser.parse_args()
    if problem := library.emulator_problem():
        parser.exit(1, f"The emulator cannot run: {problem}.\n")

    print(f"{options.gpu}, {options.dtype}: counted / least, in thousands")
    print_header("Layer", "Kernel", *BYTES_OF_EACH)
    found = []
    with emulating(options.gpu) as gpu:
        gpu.allows_tf32 = options.tf32
        for layer in LAYERS:
            if any(text in layer for text in options.only):
                found.append(count(gpu, layer, getattr(torch, options.dtype)))
                print_layer(layer, found[-1])
    print_ranking(found)


if __name__ == "__main__":
    main()
