from pathlib import Path

import pytest
import torch

from deform_compat.cpu import conv, library, threads
from deform_compat.cpu.plan import Method
from deform_compat.dispatch import repeats
from tests.cpu.amx_emulator import AmxEmulator
from tests.support.native import compiler_problem


@pytest.fixture
def use_build(monkeypatch):
    """Makes the back end run the named build of the kernel."""

    def use(name):
        builds = library.usable_builds()
        assert builds, "The CPU kernel is not built. `python dev.py test` builds it."
        if name not in builds:
            pytest.skip(f"there is no {name} build that this processor can run")
        loaded = library.Library(builds[name])
        monkeypatch.setattr(library, "_load", lambda: loaded)
        repeats.forget()  # a remembered route may hold the last build

    return use


@pytest.fixture
def use_threads(monkeypatch):
    """Shares even the smallest call among so many threads."""
    before = torch.get_num_threads()
    monkeypatch.setattr(threads, "_WORK_PER_THREAD", 0)
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def amx(monkeypatch):
    """Makes the back end multiply bfloat16 on AMX. This gives the emulator, if it is needed."""
    kernel = library.library()
    if conv.bfloat16_method(kernel) == Method.PAIRS_ON_AMX:
        yield None
        return
    if problem := compiler_problem():
        pytest.skip(problem)
    if kernel.vector_bytes != 64:
        pytest.skip("there is no AVX-512")
    if "amx_tile" in Path("/proc/cpuinfo").read_text():
        pytest.skip("the unit that Linux withholds would take some instructions from the emulator")
    monkeypatch.setattr(conv, "bfloat16_method", lambda kernel: Method.PAIRS_ON_AMX)
    with AmxEmulator().installed() as emulator:
        yield emulator
