"""What is done for ``torch.cuda``'s functions where the target has none of that name.

Each takes the arguments of torch's. The target is treated as one device with one stream, which has
used no memory.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from deform_compat.core.device import ASSUMED_MEMORY
from deform_compat.cuda_as import target


def do_nothing(*args: object, **kwargs: object) -> None:
    return None


def change_nothing(*args: object, **kwargs: object) -> nullcontext[None]:
    return nullcontext()


def zero(*args: object, **kwargs: object) -> int:
    return 0


def yes(*args: object, **kwargs: object) -> bool:
    return True


def no(*args: object, **kwargs: object) -> bool:
    return False


# The device.


class Properties(NamedTuple):
    name: str
    total_memory: int
    multi_processor_count: int
    # Programs compare these with a GPU's, to switch its features on. So they are the lowest.
    major: int = 0
    minor: int = 0


def set_device(device: object) -> None:
    target.current().current_index = target.index_of(device) or 0


def current_device() -> int:
    return target.current().current_index


def get_device_properties(device: object = None) -> Properties:
    memory = ASSUMED_MEMORY
    if hasattr(os, "sysconf"):  # Windows has none.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Properties(get_device_name(), memory, multi_processor_count=torch.get_num_threads())


def get_device_name(device: object = None) -> str:
    return target.current().type


def get_device_capability(device: object = None) -> tuple[int, int]:
    properties = get_device_properties()
    return properties.major, properties.minor


# Memory.


def mem_get_info(device: object = None) -> tuple[int, int]:
    total = get_device_properties().total_memory
    free = total
    return free, total


def memory_stats(device: object = None) -> Counter[str]:
    return Counter()  # Every figure is zero.


def memory_summary(device: object = None, abbreviated: bool = False) -> str:
    return f"CUDA's work goes to {target.current().device}, whose memory is not counted."


# Streams and events.


def synchronize(device: object = None) -> None:
    found = target.current()
    found.descriptor.wait(found.device)


class Event:
    """It waits for the device as it is recorded, and so keeps true time."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._seconds: float | None = None

    def record(self, stream: object = None) -> None:
        synchronize()
        self._seconds = perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._seconds - self._seconds)

    query = yes
    synchronize = wait = do_nothing


class Stream:
    """All work is done in the order of asking, so no stream needs to wait for another."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.device = target.current().device

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream)

    def __hash__(self) -> int:
        return hash(Stream)

    def __enter__(self) -> Stream:
        return self

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def synchronize(self) -> None:
        synchronize()

    query = yes
    __exit__ = wait_event = wait_stream = do_nothing


# Random numbers. A target with no generator of its own draws from the CPU's.


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    seed_one = target.current().own("manual_seed") or manual_seed
    seed_one(seed)


def initial_seed() -> int:
    return torch.initial_seed()


def get_rng_state(device: object = None) -> Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: Tensor, device: object = None) -> None:
    # A checkpoint may hold a GPU's state, which is of another size and means nothing here.
    if new_state.shape == torch.get_rng_state().shape:
        torch.set_rng_state(new_state.cpu())


def get_rng_state_all() -> list[object]:
    get_one = target.current().own("get_rng_state") or get_rng_state
    return [get_one()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    set_one = target.current().own("set_rng_state") or set_rng_state
    set_one(next(iter(new_states)))
