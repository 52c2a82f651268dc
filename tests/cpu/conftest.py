import pytest
import torch

from deform_compat.cpu import library, threads
from deform_compat.dispatch import repeats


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
