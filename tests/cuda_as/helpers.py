import importlib.util
import textwrap

import pytest
import torch

without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
# torch's own errors for want of CUDA differ by build.
NO_CUDA = (RuntimeError, AssertionError, TypeError, AttributeError)


def module_at(path, text, name=None):
    """Runs this text as a module in that file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("import torch\n" + textwrap.dedent(text))
    spec = importlib.util.spec_from_file_location(name or path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_on(device_type, tensor, values):
    assert tensor.device.type == device_type
    assert tensor.cpu().tolist() == values
