"""A torch that has moved one of the private names that we use."""

import os
import re
from pathlib import Path

import pytest

from deform_compat.core import private
from tests.support.processes import run_code

# The lookups that name an owner are left out: a built-in class's attributes cannot be hidden.
NAMES = re.findall(r'_find\("([\w.]+)"\)', Path(private.__file__).read_text())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
def test_each_gives_one_clear_error_and_torchvision_is_untouched():
    assert len(NAMES) > 20
    run_code(f"""
        import functools, os, sys, warnings, torch, torchvision
        stock = torchvision.ops.deform_conv2d
        input = torch.rand(1, 1, 3, 3)
        offset = torch.rand(1, 2, 3, 3)
        weight = torch.rand(1, 1, 1, 1)

        def survives(name):
            *path, attribute = name.split(".")
            owner = functools.reduce(getattr, path, torch)
            hidden = getattr(owner, attribute)
            delattr(owner, attribute)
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
            setattr(owner, attribute, hidden)  # torch itself needs some of these names.
            assert not deform_compat.is_patched()
            assert torchvision.ops.deform_conv2d is stock
            assert "BackendSelect" not in torch._C._dispatch_dump("torchvision::deform_conv2d")
            stock(input, offset, weight)

        # Each name gets a forked child, which spares it the import of torch.
        torch.set_num_threads(1)
        for name in {NAMES}:
            child = os.fork()
            if child == 0:
                survives(name)
                os._exit(0)
            _, status = os.waitpid(child, 0)
            assert status == 0, name
    """)
