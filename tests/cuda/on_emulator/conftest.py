import pytest

from deform_compat.cuda import backend
from tests.cuda.emulator.gpu import emulating
from tests.cuda.on_emulator import GPU
from tests.support.forgetting import forget_probes


@pytest.fixture(autouse=True)
def gpu(request):
    """A test may name its own architectures, as indirect parameters."""
    forget_probes()
    with emulating(getattr(request, "param", GPU)) as emulated:
        yield emulated


@pytest.fixture
def _no_probe(monkeypatch):
    monkeypatch.setattr(backend, "probe", lambda *args, **kwargs: [])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A suite inherits its tests, so it lists the quick ones by how their names begin."""
    for item in items:
        quick_tests = getattr(getattr(item, "cls", None), "quick_tests", None)
        if quick_tests is not None and not item.name.startswith(quick_tests):
            item.add_marker(pytest.mark.slow)
