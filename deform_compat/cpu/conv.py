"""The cpu back end's convolution: it fills a job, and runs the kernel's stages on it in order.

kernel/README.h defines the words. Its section 5 draws how the backward shares out its work.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from deform_compat.checking.probe import probe
from deform_compat.core.dtypes import working_dtype
from deform_compat.core.private import new_empty, zeros
from deform_compat.cpu import buffers
from deform_compat.cpu.amx_probe import amx_calls
from deform_compat.cpu.buffers import WHOLE_BATCH, Run, in_run, runs_of, scratch
from deform_compat.cpu.conv_job import cells_per_image, load_run, new_job, problem_of, readable
from deform_compat.cpu.jobs import ConvJob
from deform_compat.cpu.library import OUT_OF_MEMORY, Library, common_reasons, library, too_large
from deform_compat.cpu.plan import Method, Plan, backward_plan, forward_plan
from deform_compat.cpu.threads import pool_entry
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import Gradients, Wanted
from deform_compat.operators.conv.call import ConvCall, other_than_channels
from deform_compat.operators.plans import by_shapes

Forward = Callable[[ConvCall], Tensor]

_SHORT_FORWARD_CYCLES = 1 << 21
_VALUES_SUMMED_AT_ONCE = 1 << 19


class CpuConv(Backend[ConvCall]):
    name = "cpu"
    ranks = (2, 3)

    def reasons(self, call: ConvCall) -> list[str]:
        channels = max(call.input.shape[1], call.weight.shape[0])
        return (
            common_reasons(self, call)
            or too_large(cells_per_image(call), channels, call.taps)
            or self._probe_amx(call)
        )

    def _probe_amx(self, call: ConvCall) -> list[str]:
        """The project's tests cannot count on a processor with AMX, which only the forward uses."""
        if _preferred_method(call) != Method.PAIRS_ON_AMX:
            return []
        return probe(self, call.input.device, "AMX", "bfloat16 on AMX", amx_calls, backward=False)

    def forward(self, call: ConvCall) -> Tensor:
        short_forward = self.prepared(call)
        if short_forward is not None:
            return short_forward(call)
        return self._forward(call)

    def prepared(self, call: ConvCall) -> Forward | None:
        is_contiguous = all(tensor is None or tensor.is_contiguous() for tensor in call.tensors)
        if not is_contiguous or call.input.dtype != torch.float32:
            return None
        return _short_forward(call, library(), torch.get_num_threads())

    def _forward(self, call: ConvCall) -> Tensor:
        kernel = library()
        dtype = working_dtype(call.input.dtype)
        problem = problem_of(call)
        plan = forward_plan(problem, _preferred_method(call))
        job = new_job(call, problem, plan)
        output = buffers.with_huge_pages(new_empty(call.input, call.output_shape))

        packed_weight = scratch(kernel.ask("forward_weight_bytes", job, dtype))
        if packed_weight is not None:
            if plan.method == Method.DEPTHWISE:
                packed_weight.zero_()  # Packing skips the lanes that have no channel.
            job.point_at(packed_weight=packed_weight)
            kernel.run("pack_forward_weight", job, dtype)

        for run in runs_of(problem.batch, plan.run_images):
            load_run(job, call, run)
            job.point_at(output=in_run(output, run))
            kernel.run("conv_forward", job, dtype)
        return output

    def backward(self, call: ConvCall, grad: Tensor, wanted: Wanted) -> Gradients:
        gradients = buffers.gradient_buffers(call, set(wanted) - {"bias"})
        needs_kernel = bool(gradients)

        may_mix_groups = False
        if "bias" in wanted or call.groups > 1:
            gradients["bias"] = _channel_sums(grad)
            # A chunk of several groups multiplies each one's gradient by zeros for the others,
            # which would spread a NaN or an infinity among them. The sums show if there is one.
            may_mix_groups = call.groups > 1 and bool(gradients["bias"].isfinite().all())

        if needs_kernel:
            problem = problem_of(call)
            plan = backward_plan(problem, may_mix_groups, _preferred_method(call))
            _Backward(call, new_job(call, problem, plan), plan, gradients).compute(grad)
        return gradients


class _Backward:
    """Fills the buffers in ``gradients`` for the input, offset, mask and weight, where given."""

    def __init__(self, call: ConvCall, job: ConvJob, plan: Plan, gradients: Gradients) -> None:
        self.call = call
        self.job = job
        self.plan = plan
        self.kernel = library()
        self.dtype = working_dtype(call.input.dtype)
        self.grad_input = gradients.get("input")
        self.grad_offset = gradients.get("offset")
        self.grad_mask = gradients.get("mask")
        self.grad_weight = gradients.get("weight")

    def compute(self, grad_output: Tensor) -> None:
        self._prepare_buffers()
        for run in runs_of(self.call.input.shape[0], self.plan.run_images):
            self._compute_run(grad_output, run)
        # The packed gradients have been adding up over all runs.
        if self.grad_weight is not None:
            self.kernel.run("unpack_weight", self.job, self.dtype)

    def _prepare_buffers(self) -> None:
        """The kernel skips each gradient whose pointer in the job stays null."""
        kernel, job, dtype = self.kernel, self.job, self.dtype
        weight_bytes = kernel.ask("backward_weight_bytes", job, dtype)
        if self.grad_input is not None:
            job.point_at(grad_table=scratch(kernel.ask("table_bytes", job, dtype)))
        if self.grad_weight is not None:
            all_bytes = self.plan.pixel_parts * weight_bytes
            packed_sums = zeros(all_bytes, dtype=torch.uint8, device="cpu")
            job.point_at(packed_grad_weight=packed_sums, grad_weight=self.grad_weight)
        # These three need the columns' gradient, which comes through the weight.
        if not (self.grad_input is None and self.grad_offset is None and self.grad_mask is None):
            job.point_at(packed_weight=scratch(weight_bytes))
            kernel.run("pack_backward_weight", job, dtype)
        # This size must be asked for after grad_table is set, or it leaves no room for the lists.
        job.point_at(item_states=scratch(kernel.ask("item_states_bytes", job, dtype)))

    def _compute_run(self, grad_output: Tensor, run: Run) -> None:
        job, cuts = self.job, self.plan.cuts
        load_run(job, self.call, run)
        grad_offset = in_run(self.grad_offset, run)
        grad_mask = in_run(self.grad_mask, run)
        offset_by_cut = _one_for_each_cut(grad_offset, cuts)
        mask_by_cut = _one_for_each_cut(grad_mask, cuts)
        job.point_at(
            grad_output=readable(grad_output, run), grad_offset=offset_by_cut, grad_mask=mask_by_cut
        )

        self._run_rounds()

        if self.grad_input is not None:
            job.point_at(grad_input=in_run(self.grad_input, run))
            self.kernel.run("unpack_table", job, self.dtype)
        if cuts > 1:
            _add_up_cuts(offset_by_cut, grad_offset)
            _add_up_cuts(mask_by_cut, grad_mask)

    def _run_rounds(self) -> None:
        """kernel/conv_backward.h has the stage conv_backward, and conv_deferred.h has the rest."""
        kernel, job, dtype = self.kernel, self.job, self.dtype
        may_defer = self.grad_input is not None and self.plan.pixel_parts > 1
        kernel.tell("start_rounds", job, dtype)
        # A first round of one tile shows how quickly the lists of deferred samples fill.
        job.round_tiles = 1 if may_defer else self.plan.most_round_tiles
        while job.round_tiles > 0:
            kernel.tell("assign_owners", job, dtype)
            kernel.run("conv_backward", job, dtype)
            if may_defer:
                kernel.run("add_deferred", job, dtype)
            next_tiles = kernel.ask("tiles_in_next_round", job, dtype)
            job.round_tiles = min(next_tiles, self.plan.most_round_tiles)


def _one_for_each_cut(gradient: Tensor | None, cuts: int) -> Tensor | None:
    """Each cut fills all of its own tensor. A single cut writes to the gradient itself."""
    if gradient is None or cuts == 1:
        return gradient
    return gradient.new_empty((cuts, *gradient.shape), dtype=working_dtype(gradient.dtype))


def _add_up_cuts(by_cut: Tensor | None, gradient: Tensor | None) -> None:
    """The last addition writes the gradient, which saves a copy and rounds a half type once."""
    if by_cut is None:
        return
    total, *middle, last = by_cut
    for one_cut in middle:
        total.add_(one_cut)
    torch.add(total, last, out=gradient)


def _channel_sums(grad: Tensor) -> Tensor:
    """The bias's gradient.

    torch widens all of a half-type tensor before it sums. So such a tensor is summed a few channels
    at a time, which stay in the cache.
    """
    dtype = working_dtype(grad.dtype)
    other_axes = other_than_channels(grad)
    if grad.dtype == dtype:
        return grad.sum(dim=other_axes, dtype=dtype)
    parts = grad.chunk(1 + grad.numel() // _VALUES_SUMMED_AT_ONCE, dim=1)
    return torch.cat([part.sum(dim=other_axes, dtype=dtype) for part in parts])


@by_shapes
def _short_forward(call: ConvCall, kernel: Library, _threads: int) -> Forward | None:
    """A forward that enters the kernel only once, for a small call on contiguous float32 tensors.

    The result is remembered by the arguments, which is why the number of threads is among them.
    It gives None for a call that is not short.
    """
    problem = problem_of(call)
    plan = forward_plan(problem)
    image_cycles = problem.pixels * problem.cycles_per_pixel + problem.cells * problem.channels
    if image_cycles * problem.batch >= _SHORT_FORWARD_CYCLES:
        return None
    # The kernel's short_forward packs no weight, and does one run.
    if plan.method != Method.COLUMNS or plan.run_images < problem.batch:
        return None

    job = new_job(call, problem, plan)
    load_run(job, call, WHOLE_BATCH)
    planned = bytes(job)  # Unlike the job, its bytes keep none of this call's tensors alive.
    output_shape = call.output_shape
    uses_threads = problem.threads > 1

    def forward(call: ConvCall) -> Tensor:
        output = new_empty(call.input, *output_shape)
        had_memory = kernel.short_forward(
            planned,
            pool_entry() if uses_threads else None,
            output.data_ptr(),
            call.input.data_ptr(),
            call.offset.data_ptr(),
            call.weight.data_ptr(),
            None if call.bias is None else call.bias.data_ptr(),
            None if call.mask is None else call.mask.data_ptr(),
        )
        if not had_memory:
            raise MemoryError(OUT_OF_MEMORY)
        return output

    return forward


def _preferred_method(call: ConvCall) -> Method:
    return bfloat16_method(library()) if call.input.dtype == torch.bfloat16 else Method.COLUMNS


@functools.cache
def bfloat16_method(kernel: Library) -> Method:
    """The quickest on this processor."""
    return Method(kernel.ask("bfloat16_method"))


BACKEND = CpuConv()
