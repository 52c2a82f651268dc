"""The cpu back end's aggregation."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from deform_compat.core.dtypes import HALF_DTYPES, working_dtype
from deform_compat.cpu.buffers import Results, image_runs, readable
from deform_compat.cpu.jobs import AggregateJob
from deform_compat.cpu.library import library, reasons
from deform_compat.cpu.threads import thread_count
from deform_compat.operators.aggregate.call import AggregateCall
from deform_compat.operators.backend import Backend, new_like
from deform_compat.operators.base import Tensors

_COPIED_VALUES = 1 << 21  # in one run of images, where the tensors must be converted


class CpuAggregate(Backend[AggregateCall]):
    name = "cpu"

    def reasons(self, call: AggregateCall) -> list[str]:
        return reasons(call)

    def reduced_precision(self, call: AggregateCall) -> bool:
        return False

    def forward(self, call: AggregateCall) -> Tensor:
        output = call.input.new_empty(call.output_shape)
        for job, images in _jobs(call):
            results = Results(images)
            job.point_at(output=results.writable(output))
            library().run("aggregate_forward", job, working_dtype(call.input.dtype))
            results.collect()
        return output

    def backward(self, call: AggregateCall, grad: Tensor, wanted: Sequence[bool]) -> Tensors:
        grad_input, grad_offset, grad_mask = map(new_like, call.tensors, wanted)
        for job, images in _jobs(call):
            results = Results(images)
            job.point_at(
                grad=readable(grad, images),
                grad_input=results.writable(grad_input, job.pixel_parts),
                grad_offset=results.writable(grad_offset),
                grad_mask=results.writable(grad_mask),
            )
            library().run("aggregate_backward", job, working_dtype(call.input.dtype))
            results.collect()
        return grad_input, grad_offset, grad_mask


def _jobs(call: AggregateCall) -> Iterator[tuple[AggregateJob, slice]]:
    batch, rows, columns, channels = call.output_shape
    job = AggregateJob(call, channels, call.groups)
    job.remove_center, job.offset_scale = call.remove_center, call.offset_scale
    job.threads = thread_count(4 * batch * rows * columns * channels * call.taps)
    in_place = call.input.dtype not in HALF_DTYPES and all(
        tensor.is_contiguous() for tensor in (call.input, call.offset, call.mask)
    )
    step = batch if in_place else max(_COPIED_VALUES // (rows * columns * channels), 1)
    for images in image_runs(batch, step):
        job.images = images.stop - images.start
        planes = job.images * call.groups
        job.plane_parts = min(planes, 4 * job.threads)
        job.pixel_parts = max(min(job.threads // planes, rows), 1)
        job.point_at(
            input=readable(call.input, images),
            offset=readable(call.offset, images),
            mask=readable(call.mask, images),
        )
        yield job, images


BACKEND = CpuAggregate()
