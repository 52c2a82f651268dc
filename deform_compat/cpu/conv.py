"""The cpu back end's convolution."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from deform_compat.checking.probe import probe
from deform_compat.core.dtypes import working_dtype
from deform_compat.cpu import buffers
from deform_compat.cpu.amx_probe import amx_calls
from deform_compat.cpu.buffers import image_runs, part_of, scratch
from deform_compat.cpu.jobs import ConvJob, map_steps
from deform_compat.cpu.library import OUT_OF_MEMORY, Library, library, reasons, too_large
from deform_compat.cpu.plan import Method, Plan, Problem, backward_plan, forward_plan
from deform_compat.cpu.threads import pool_entry, thread_count
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Gradients, Wanted, by_shapes
from deform_compat.operators.conv.call import ConvCall

Forward = Callable[[ConvCall], Tensor]
_SHORT = 1 << 21  # cycles
_SUMMED_AT_ONCE = 1 << 19


class CpuConv(Backend[ConvCall]):
    name = "cpu"

    def __init__(self, copies: int) -> None:
        self.copies = copies  # as in kernel/job.h

    def reasons(self, call: ConvCall) -> list[str]:
        channels = max(call.input.shape[1], call.weight.shape[0])
        return reasons(call) or too_large(_cells(call), channels, call.taps) or self._probe(call)

    def _probe(self, call: ConvCall) -> list[str]:
        """The project's tests cannot count on a processor with AMX, which only the forward uses."""
        if _preferred_method(call) != Method.PAIRS_ON_AMX:
            return []
        return probe(self, call.input.device, "AMX", "bfloat16 on AMX", amx_calls, backward=False)

    def forward(self, call: ConvCall) -> Tensor:
        short = self.prepared(call)
        return short(call) if short else self._forward(self._halved(call))

    def prepared(self, call: ConvCall) -> Forward | None:
        is_contiguous = all(t is None or t.is_contiguous() for t in call.tensors)
        if not is_contiguous or call.input.dtype != torch.float32 or self.copies > 1:
            return None
        return _short_forward(call, library(), torch.get_num_threads()) or None

    def in_halves(self, call: ConvCall) -> CpuConv:
        return self if call.groups == call.input.shape[1] else _IN_HALVES  # depthwise: no product

    def _halved(self, call: ConvCall) -> ConvCall:
        kernel = call.window.kernel[0] // self.copies, call.window.kernel[1]
        weight = call.weight if self.copies == 1 else call.weight[:, :, : kernel[0]]
        return call._replace(weight=weight, window=call.window._replace(kernel=kernel))

    def _forward(self, call: ConvCall) -> Tensor:
        layer, dtype = layer_of(call, self.copies), working_dtype(call.input.dtype)
        plan = forward_plan(layer, _preferred_method(call) if self.copies == 1 else Method.COLUMNS)
        job = _job(call, layer, plan)
        output = buffers.with_huge_pages(call.input.new_empty(call.output_shape))
        packed = scratch(library().ask("forward_weight_bytes", job, dtype))
        if packed is not None:
            is_depthwise = plan.method == Method.DEPTHWISE
            job.point_at(packed_weight=packed.zero_() if is_depthwise else packed)
            library().run("pack_forward_weight", job, dtype)
        for images in image_runs(layer.batch, plan.images):
            _load_images(job, call, images)
            job.point_at(output=part_of(output, images))
            library().run("conv_forward", job, dtype)
        return output

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        call, sums, mix_groups = self._halved(call), {}, False
        found = buffers.gradient_buffers(call, set(wanted) - {"bias"})
        if "bias" in wanted or call.groups > 1:
            sums["bias"] = _channel_sums(grad)
            # A chunk of several groups multiplies by zeros, which would spread a NaN among them.
            mix_groups = call.groups > 1 and bool(sums["bias"].isfinite().all())
        if found:
            _run_backward(call, grad, mix_groups, self.copies, found)
        return found | sums


@by_shapes
def _short_forward(call: ConvCall, kernel: Library, _threads: int) -> Forward | Literal[False]:
    """For contiguous float32 tensors, if they need no packing but the table's."""
    plan = forward_plan(layer := layer_of(call))
    cycles = layer.pixels * layer.cycles_per_pixel + layer.cells * layer.channels
    if cycles * layer.batch >= _SHORT or plan.method != Method.COLUMNS or plan.images < layer.batch:
        return False
    job = _job(call, layer, plan)
    _load_images(job, call, None)
    numbers, shape, is_shared = bytes(job), call.output_shape, layer.threads > 1

    def forward(call: ConvCall) -> Tensor:
        output, pool = call.input.new_empty(*shape), pool_entry() if is_shared else None
        addresses = [t if t is None else t.data_ptr() for t in call.tensors]
        if not kernel.short_forward(numbers, pool, output.data_ptr(), *addresses):
            raise MemoryError(OUT_OF_MEMORY)
        return output

    return forward


def _run_backward(call: ConvCall, grad: Tensor, mix: bool, copies: int, found: Gradients) -> None:
    grad_input, grad_offset, grad_weight, _, grad_mask = map(found.get, call.operator.names)
    layer, dtype, kernel = layer_of(call, copies), working_dtype(call.input.dtype), library()
    plan = backward_plan(layer, mix, _preferred_method(call))
    job = _job(call, layer, plan)
    weight_bytes = kernel.ask("backward_weight_bytes", job, dtype)
    if grad_input is not None:
        job.point_at(grad_table=scratch(kernel.ask("table_bytes", job, dtype)))
    if grad_weight is not None:
        sums = torch.zeros(plan.pixel_parts * weight_bytes, dtype=torch.uint8, device="cpu")
        job.point_at(packed_grad_weight=sums, grad_weight=grad_weight)
    if grad_input is not None or grad_offset is not None or grad_mask is not None:
        job.point_at(packed_weight=scratch(weight_bytes))
        kernel.run("pack_backward_weight", job, dtype)
    job.point_at(deferred=scratch(kernel.ask("deferred_bytes", job, dtype)))
    for images in image_runs(layer.batch, plan.images):
        _load_images(job, call, images)
        targets = part_of(grad_offset, images), part_of(grad_mask, images)
        for_offset, for_mask = by_cut = [_one_for_each_cut(target, plan.cuts) for target in targets]
        job.point_at(grad=_readable(grad, images), grad_offset=for_offset, grad_mask=for_mask)
        _run_rounds(job, plan, dtype)
        if grad_input is not None:
            job.point_at(grad_input=part_of(grad_input, images))
            kernel.run("unpack_table", job, dtype)
        for target, copy in zip(targets, by_cut):
            if target is not None and copy is not None and plan.cuts > 1:
                torch.add(functools.reduce(Tensor.add_, copy[:-1]), copy[-1], out=target)
    if grad_weight is not None:
        kernel.run("unpack_weight", job, dtype)


def _channel_sums(grad: Tensor) -> Tensor:
    """torch widens a half type before it sums, so that goes in parts that stay in the cache."""
    dtype = working_dtype(grad.dtype)
    parts = [grad] if grad.dtype == dtype else grad.chunk(1 + grad.numel() // _SUMMED_AT_ONCE, 1)
    return torch.cat([part.sum(dim=(0, 2, 3), dtype=dtype) for part in parts])


def _run_rounds(job: ConvJob, plan: Plan, dtype: torch.dtype) -> None:
    """kernel/conv_deferred.h says why there are several."""
    kernel, defers = library(), bool(job.grad_table) and plan.pixel_parts > 1
    kernel.ask("start_rounds", job, dtype)
    job.tiles_at_once = 1 if defers else plan.tiles_at_once
    while job.tiles_at_once:
        kernel.ask("share_cells", job, dtype)
        kernel.run("conv_backward", job, dtype)
        if defers:
            kernel.run("add_deferred", job, dtype)
        job.tiles_at_once = min(kernel.ask("tiles_in_next_round", job, dtype), plan.tiles_at_once)


def _one_for_each_cut(target: Tensor | None, cuts: int) -> Tensor | None:
    if target is None or cuts == 1:
        return target
    return target.new_empty((cuts, *target.shape), dtype=working_dtype(target.dtype))


def _preferred_method(call: ConvCall) -> Method:
    return bfloat16_method(library()) if call.input.dtype == torch.bfloat16 else Method.COLUMNS


@functools.cache
def bfloat16_method(kernel: Library) -> Method:
    return Method(kernel.ask("bfloat16_method"))


def _cells(call: ConvCall) -> int:
    """The image within the border of zeros that kernel/conv_sampling.h describes."""
    return (call.image_size[0] + 3) * (call.image_size[1] + 2)


def layer_of(call: ConvCall, copies: int = 1) -> Problem:
    batch, channels = call.input.shape[:2]
    outputs, pixels = call.weight.shape[0], call.output_size[0] * call.output_size[1]
    work = batch * pixels * call.taps * channels * (outputs // call.groups + 8)
    return Problem(
        batch=batch,
        channels=channels,
        outputs=outputs,
        groups=call.groups,
        offset_groups=call.offset_groups,
        taps=call.taps,
        cells=_cells(call),
        pixels=pixels,
        item_bytes=max(call.input.element_size(), 4),
        vector_bytes=library().vector_bytes,
        threads=thread_count(work),
        copies=copies,
    )


def _job(call: ConvCall, layer: Problem, plan: Plan) -> ConvJob:
    job = ConvJob(**plan._asdict(), threads=layer.threads, copies=layer.copies)
    job.taps, job.zero_edge = layer.taps, call.zero_edge
    job.channels, job.outputs = layer.channels, layer.outputs
    job.groups, job.offset_groups = layer.groups, layer.offset_groups
    (job.height, job.width), (job.out_height, job.out_width) = call.image_size, call.output_size
    kernel, stride, padding, dilation = call.window
    (job.kernel_height, job.kernel_width), (job.stride_y, job.stride_x) = kernel, stride
    (job.pad_y, job.pad_x), (job.dilation_y, job.dilation_x) = padding, dilation
    weight = call.weight
    if not weight.is_contiguous(memory_format=torch.channels_last):
        weight = weight.contiguous()
    job.point_at(
        weight=weight,
        bias=None if call.bias is None else call.bias.contiguous(),
        table=scratch(library().ask("table_bytes", job, working_dtype(weight.dtype))),
    )
    return job


def _load_images(job: ConvJob, call: ConvCall, images: slice | None) -> None:
    job.images = call.input.shape[0] if images is None else images.stop - images.start
    job.point_at(**{k: _readable(getattr(call, k), images) for k in ("input", "offset", "mask")})
    library().run("pack_table", job, working_dtype(call.input.dtype))


def _readable(maps: Tensor | None, images: slice | None) -> Tensor | None:
    maps = part_of(maps, images)
    return maps if maps is None or map_steps(maps) else maps.contiguous()


BACKEND, _IN_HALVES = CpuConv(copies=1), CpuConv(copies=2)
