"""Describes a convolution to the planner and to the kernel. kernel/README.h defines the words."""

from __future__ import annotations

import math

from torch import Tensor

from deform_compat.core.dtypes import working_dtype
from deform_compat.cpu.buffers import Run, images_in, in_run, scratch
from deform_compat.cpu.jobs import ConvJob, WindowAxis, map_steps
from deform_compat.cpu.library import library
from deform_compat.cpu.plan import Plan, Problem
from deform_compat.cpu.threads import thread_count
from deform_compat.operators.conv.call import ConvCall

_SAMPLE_COST = 8  # Sampling a value takes about as long as so many multiplications.
_SINGLE_SLICE = WindowAxis(length=1, out_length=1, kernel=1, stride=1, padding=0, dilation=1)


def cells_per_image(call: ConvCall) -> int:
    """The image with its border of zeros, as in kernel/conv_layout.h."""
    *depth, height, width = call.image_size
    slices = depth[0] + 2 if depth else 1
    return slices * (height + 3) * (width + 2)


def problem_of(call: ConvCall) -> Problem:
    batch = call.input.shape[0]
    channels = call.input.shape[1]
    outputs = call.weight.shape[0]
    pixels = math.prod(call.output_size)
    sampled_values = batch * pixels * call.taps * channels
    return Problem(
        batch=batch,
        channels=channels,
        outputs=outputs,
        groups=call.groups,
        offset_groups=call.offset_groups,
        taps=call.taps,
        cells=cells_per_image(call),
        pixels=pixels,
        value_bytes=max(call.input.element_size(), 4),  # Half types are computed in float32.
        vector_bytes=library().vector_bytes,
        threads=thread_count(sampled_values * (outputs // call.groups + _SAMPLE_COST)),
        rank=len(call.window.kernel),
    )


def new_job(call: ConvCall, problem: Problem, plan: Plan) -> ConvJob:
    """A job with the layer, the plan, the weight and bias, and a table for the longest run."""
    job = ConvJob(
        threads=problem.threads,
        images=plan.run_images,
        channels=problem.channels,
        outputs=problem.outputs,
        groups=problem.groups,
        offset_groups=problem.offset_groups,
        taps=problem.taps,
        zero_edge=call.zero_edge,
        rank=problem.rank,
        chunk_channels=plan.chunk_channels,
        tile_pixels=plan.tile_pixels,
        pixel_parts=plan.pixel_parts,
        output_parts=plan.output_parts,
        tail_pixels=plan.tail_pixels,
        method=plan.method,
        group_parts=plan.group_parts,
        cuts=plan.cuts,
    )
    # A window's fields are in the order of the last four of a WindowAxis.
    axes = [WindowAxis(*axis) for axis in zip(call.image_size, call.output_size, *call.window)]
    job.z, job.y, job.x = axes if problem.rank == 3 else [_SINGLE_SLICE, *axes]

    weight = call.weight
    if not weight.is_contiguous() and not weight.movedim(1, -1).is_contiguous():
        weight = weight.contiguous()
    job.point_at(
        weight=weight,
        bias=None if call.bias is None else call.bias.contiguous(),
        table=scratch(library().ask("table_bytes", job, working_dtype(weight.dtype))),
    )
    return job


def load_run(job: ConvJob, call: ConvCall, run: Run) -> None:
    """Points the job at the run's images, and packs them into its table."""
    job.images = images_in(run, batch=call.input.shape[0])
    job.point_at(
        input=readable(call.input, run),
        offset=readable(call.offset, run),
        mask=readable(call.mask, run),
    )
    library().run("pack_table", job, working_dtype(call.input.dtype))


def readable(maps: Tensor | None, run: Run) -> Tensor | None:
    """The run's images, which are copied only if the kernel cannot read them where they lie."""
    maps = in_run(maps, run)
    if maps is None or map_steps(maps) is not None:
        return maps
    return maps.contiguous()
