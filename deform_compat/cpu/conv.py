"""The cpu back end's convolution."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from deform_compat.core.dtypes import working_dtype
from deform_compat.cpu.buffers import Results, image_runs, readable
from deform_compat.cpu.jobs import ConvJob
from deform_compat.cpu.library import cells_per_image, library, reasons
from deform_compat.cpu.plan import Layer, Plan, backward_plan, forward_plan
from deform_compat.cpu.threads import thread_count
from deform_compat.operators.backend import Backend, new_like
from deform_compat.operators.base import Tensors
from deform_compat.operators.conv.call import ConvCall


class CpuConv(Backend[ConvCall]):
    name = "cpu"

    def reasons(self, call: ConvCall) -> list[str]:
        return reasons(call)

    def reduced_precision(self, call: ConvCall) -> bool:
        return False

    def forward(self, call: ConvCall) -> Tensor:
        layer, dtype = _layer(call), working_dtype(call.input.dtype)
        plan = forward_plan(layer)
        output = call.input.new_empty(call.output_shape)
        job = _job(call, layer, plan)
        for images in image_runs(layer.batch, plan.images):
            results = Results(images)
            _load_images(job, call, images)
            job.point_at(output=results.writable(output))
            library().run("conv_forward", job, dtype)
            results.collect()
        return output

    def backward(self, call: ConvCall, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        dtype = working_dtype(call.input.dtype)
        grad_input, grad_offset, grad_weight, _, grad_mask = map(new_like, call.tensors, wanted)
        grad_bias = grad.sum(dim=(0, 2, 3), dtype=dtype) if wanted[3] or call.groups > 1 else None
        if any(wanted[:3]) or wanted[4]:
            # A chunk of several groups multiplies by zeros, which would spread a NaN among them.
            mix_groups = grad_bias is not None and bool(grad_bias.isfinite().all())
            _run_backward(call, grad, mix_groups, grad_input, grad_offset, grad_weight, grad_mask)
        grad_bias = None if grad_bias is None else grad_bias.to(call.input.dtype)
        return grad_input, grad_offset, grad_weight, grad_bias, grad_mask


def _run_backward(call: ConvCall, grad: Tensor, mix_groups: bool, *buffers: Tensor | None) -> None:
    grad_input, grad_offset, grad_weight, grad_mask = buffers
    layer, dtype = _layer(call), working_dtype(call.input.dtype)
    plan = backward_plan(layer, mix_groups)
    job = _job(call, layer, plan)
    if grad_input is not None:
        job.point_at(grad_table=_buffer(plan.pixel_parts * plan.images * plan.table_size, dtype))
    if grad_weight is not None:
        job.point_at(packed_grad_weight=_buffer(plan.pixel_parts * plan.packed_size, dtype).zero_())
    if grad_input is not None or grad_offset is not None or grad_mask is not None:
        job.point_at(packed_weight=_buffer(plan.packed_size, dtype))
        library().run("pack_weight", job, dtype)
    for images in image_runs(layer.batch, plan.images):
        results = Results(images)
        _load_images(job, call, images)
        job.point_at(
            grad=readable(grad, images),
            grad_input=results.writable(grad_input),
            grad_offset=results.writable(grad_offset, plan.cuts),
            grad_mask=results.writable(grad_mask, plan.cuts),
        )
        library().run("conv_backward", job, dtype)
        if grad_input is not None:
            library().run("unpack_table", job, dtype)
        results.collect()
    if grad_weight is not None:
        results = Results(slice(None))
        job.point_at(grad_weight=results.writable(grad_weight))
        library().run("unpack_weight", job, dtype)
        results.collect()


def _buffer(size: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(size, dtype=dtype, device="cpu")


def _layer(call: ConvCall) -> Layer:
    batch, channels = call.input.shape[:2]
    outputs, pixels = call.weight.shape[0], call.output_size[0] * call.output_size[1]
    work = batch * pixels * call.taps * channels * (outputs // call.groups + 8)
    return Layer(
        batch=batch,
        channels=channels,
        outputs=outputs,
        groups=call.groups,
        offset_groups=call.offset_groups,
        taps=call.taps,
        cells=cells_per_image(call),
        pixels=pixels,
        item_bytes=max(call.input.element_size(), 4),
        vector_bytes=library().vector_bytes,
        threads=thread_count(work),
    )


def _job(call: ConvCall, layer: Layer, plan: Plan) -> ConvJob:
    job = ConvJob(call, layer.channels, layer.offset_groups)
    job.threads, job.outputs, job.groups = layer.threads, layer.outputs, layer.groups
    job.chunk, job.tile, job.cuts = plan.chunk, plan.tile, plan.cuts
    job.pixel_parts, job.output_parts = plan.pixel_parts, plan.output_parts
    job.group_parts, job.tail = plan.group_parts, plan.tail
    table = _buffer(plan.images * plan.table_size, working_dtype(call.input.dtype))
    job.point_at(weight=readable(call.weight), bias=readable(call.bias), table=table)
    return job


def _load_images(job: ConvJob, call: ConvCall, images: slice) -> None:
    input = call.input[images].to(working_dtype(call.input.dtype))
    job.images = input.shape[0]
    job.image_step, job.channel_step, job.row_step, job.column_step = input.stride()
    job.point_at(
        input=input, offset=readable(call.offset, images), mask=readable(call.mask, images)
    )
    library().run("pack_table", job, input.dtype)


BACKEND = CpuConv()
