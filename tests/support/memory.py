"""What torch allocates on the host."""

import itertools

from torch.profiler import ProfilerActivity, profile


def peak_bytes(action):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        action()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    start = (lambda e: e.start_ns()) if hasattr(events[0], "start_ns") else (lambda e: e.start_us())
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=start)))
