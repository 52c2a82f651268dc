import pytest

import deform_compat
from tests.support.ways import own_backend


@pytest.fixture(params=["default", "fast"])
def backend(request):
    """Patches in each mode, and names the back end that float32 and float64 calls must take."""
    deform_compat.patch(fast=request.param == "fast")
    return own_backend() if request.param == "fast" else "native"
