"""Runs the gather, which serves both the aggregation and attention.

kernel/README.h defines the words, and kernel/gather.h says what the stages do.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from deform_compat.core.dtypes import HALF_DTYPES, working_dtype
from deform_compat.core.private import new_empty
from deform_compat.cpu import buffers
from deform_compat.cpu.buffers import Run, images_in, in_run, runs_of, scratch
from deform_compat.cpu.gather_plan import Shape, planned_job
from deform_compat.cpu.jobs import GatherJob
from deform_compat.cpu.library import common_reasons, library, too_large
from deform_compat.cpu.threads import thread_count
from deform_compat.operators.backend import Backend
from deform_compat.operators.base import CallT, Gradients, Wanted

_COPIED_VALUES = 1 << 21  # Where tensors must be copied, a run has about so many of the largest.

Inputs = dict[str, Tensor]  # The tensors that a job reads, by the name of its field.


class GatherNames(NamedTuple):
    """What an operator calls the gather's three tensors."""

    value: str
    positions: str
    weights: str


class GatherBackend(Backend[CallT]):
    """Each operator needs a subclass of its own, since a probe's verdict is kept by class."""

    name = "cpu"
    names: ClassVar[GatherNames]

    @abstractmethod
    def taps_of(self, call: CallT) -> int: ...

    @abstractmethod
    def shape_of(self, call: CallT) -> Shape: ...

    def reasons(self, call: CallT) -> list[str]:
        images = call.input.shape[0]
        channels = call.output_shape[-1]
        pixels = call.input.numel() // max(images * channels, 1)
        return common_reasons(self, call) or too_large(pixels, channels, self.taps_of(call))

    def forward(self, call: CallT) -> Tensor:
        output = buffers.with_huge_pages(new_empty(call.input, call.output_shape))
        shape = self.shape_of(call)
        inputs = self._inputs_of(call)
        for run in _runs(inputs, copies_gradient=False):
            _forward_run(_job(shape, inputs, run), working_dtype(output.dtype), in_run(output, run))
        return output

    def backward(self, call: CallT, grad: Tensor, wanted: Wanted) -> Gradients:
        gradients = buffers.gradient_buffers(call, wanted)
        grad_value = gradients.get(self.names.value)
        shape = self.shape_of(call)
        inputs = {**self._inputs_of(call), "grad_output": grad}
        copies_gradient = grad_value is not None and grad.dtype in HALF_DTYPES
        for run in _runs(inputs, copies_gradient):
            _backward_run(
                _job(shape, inputs, run),
                working_dtype(grad.dtype),
                grad_value=in_run(grad_value, run),
                grad_positions=in_run(gradients.get(self.names.positions), run),
                grad_weights=in_run(gradients.get(self.names.weights), run),
            )
        return gradients

    def _inputs_of(self, call: CallT) -> Inputs:
        return {
            "value": getattr(call, self.names.value),
            "positions": getattr(call, self.names.positions),
            "weights": getattr(call, self.names.weights),
        }


def _runs(inputs: Inputs, copies_gradient: bool) -> list[Run]:
    """The gather has no large buffers, so the batch is one run unless a tensor must be copied."""
    batch = inputs["value"].shape[0]
    if not copies_gradient and all(tensor.is_contiguous() for tensor in inputs.values()):
        return runs_of(batch, run_images=batch)
    largest = max(tensor.numel() for tensor in inputs.values())
    return runs_of(batch, run_images=max(_COPIED_VALUES * batch // largest, 1))


def _job(shape: Shape, inputs: Inputs, run: Run) -> GatherJob:
    """The job alone holds any copies. So they are freed with it, before the next run's are made."""
    images = images_in(run, batch=inputs["value"].shape[0])
    job = planned_job(shape, images, thread_count(images * shape.multiplications)).copy()
    if run is not None:
        inputs = {name: tensor[run] for name, tensor in inputs.items()}
    job.point_at(**{name: tensor.contiguous() for name, tensor in inputs.items()})
    return job


def _forward_run(job: GatherJob, dtype: torch.dtype, output: Tensor | None) -> None:
    """A function of its own, so that the job and its copies are freed when it returns."""
    job.point_at(output=output)
    library().run("gather_sums", job, dtype)


def _backward_run(
    job: GatherJob,
    dtype: torch.dtype,
    grad_value: Tensor | None,
    grad_positions: Tensor | None,
    grad_weights: Tensor | None,
) -> None:
    kernel = library()
    job.point_at(grad_positions=grad_positions, grad_weights=grad_weights)
    # With several bands, gather_scatter needs the reaches, which gather_dots finds on its way.
    needs_reaches = grad_value is not None and job.bands > 1
    if needs_reaches:
        job.point_at(reaches=scratch(kernel.ask("reaches_bytes", job)))
    if grad_positions is not None or grad_weights is not None or needs_reaches:
        kernel.run("gather_dots", job, dtype)
    if grad_value is None:
        return

    # A half type's gradient is summed in float32, and rounded once.
    is_half = grad_value.dtype != dtype
    sums = grad_value.new_empty(grad_value.shape, dtype=dtype) if is_half else grad_value
    job.point_at(grad_value=sums)
    kernel.run("gather_scatter", job, dtype)
    if is_half:
        grad_value.copy_(sums)
