"""What torch allocates on the host."""

import itertools

from torch.profiler import ProfilerActivity, profile

import deform_compat
from deform_compat.operators.draw import random_grad
from tests.support.calls import ran_on, run_with_gradients


def peak_bytes(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        action()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    start = (lambda e: e.start_ns()) if hasattr(events[0], "start_ns") else (lambda e: e.start_us())
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=start)))


def training_scratch_bytes(call, backend):
    """The peak of a forward and its backward, less the output and the gradients."""
    deform_compat.patch(backend=backend)
    grad = random_grad(call)
    with ran_on(backend):
        peak = peak_bytes(lambda: run_with_gradients(call, grad=grad))
    return peak - grad.nbytes - sum(tensor.nbytes for tensor in call.tensors if tensor is not None)
