import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.pop("DEFORM_COMPAT", None)

import deform_compat
from deform_compat.dispatch import repeats
from deform_compat.operators.plans import plans
from deform_compat.settings import state

# torch's compilers make millions of objects, which Python would search for cycles far too often.
gc.set_threshold(20_000, 20, 20)

pytest_plugins = ["tests.support.stand_ins.plugin"]
pytest.register_assert_rewrite("tests.support", "tests.docs.reader")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if folder := os.environ.get("KERNEL_UNDER_TEST"):  # set by tests/cpu/sanitize.py
    from deform_compat.cpu import library

    library._FOLDER = Path(folder)


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    deform_compat.unpatch()
    state.mismatches.clear()  # tests provoke them
    # A test may have changed what these were made from.
    plans.clear()
    repeats.forget()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A parity suite has cases only in the dtypes that it names."""

    def is_in_its_suite(item):
        dtype = getattr(getattr(item, "callspec", None), "params", {}).get("dtype")
        dtypes = getattr(getattr(item, "cls", None), "dtypes", None)
        return dtype is None or dtypes is None or dtype in dtypes

    items[:] = filter(is_in_its_suite, items)
