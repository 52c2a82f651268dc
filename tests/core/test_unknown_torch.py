"""A torch that has moved a private name."""

import os
import re
from pathlib import Path

import pytest

from deform_compat.core import private
from tests.support.processes import run_code

# Attributes of built-in classes cannot be hidden.
NAMES = re.findall(r'_find\("([\w.]+)"\)', Path(private.__file__).read_text())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_each_gives_one_clear_error_and_torchvision_is_untouched():
    assert len(NAMES) > 20
    run_code(f"""
        import functools, os, sys, warnings, torch, torchvision
        stock = torchvision.ops.deform_conv2d
        tensors = torch.rand(1, 1, 3, 3), torch.rand(1, 2, 3, 3), torch.rand(1, 1, 1, 1)

        def survives(name):
            *owner, last = name.split(".")
            owner = functools.reduce(getattr, owner, torch)
            hidden = getattr(owner, last)
            delattr(owner, last)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                import deform_compat.auto
            assert any(name in str(warning.message) for warning in caught)
            try:
                deform_compat.patch(fast=True, extensions=True)
                raise AssertionError("it patched")
            except RuntimeError as error:
                assert "does not work with torch" in str(error), error
                assert f"has no torch.{{name}}." in str(error), error
            setattr(owner, last, hidden)  # torch itself needs some
            assert not deform_compat.is_patched() and torchvision.ops.deform_conv2d is stock
            assert "BackendSelect" not in torch._C._dispatch_dump("torchvision::deform_conv2d")
            stock(*tensors)

        torch.set_num_threads(1)
        for name in {NAMES}:
            if not (child := os.fork()):
                survives(name)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, name
    """)
