"""What users have stored names these, so each must stay where it is."""

import pkgutil

import pytest


@pytest.mark.parametrize(
    "name",
    [
        # Pickles and torch.fx graphs.
        *("deform_conv2d", "deform_aggregate", "explain"),
        *(f"patching.switch.{name}" for name in ("patch", "unpatch", "patched", "is_patched")),
        *("dispatch.record.stats", "dispatch.routing.Route", "core.arguments.ArgumentTypeError"),
        *("export.lowering.lower", "export.hooks.force_decomposition"),
        # The installed .pth file and command.
        *("dormant.start", "cli.main.main"),
    ],
)
def test_a_stored_name_resolves(name):
    assert callable(pkgutil.resolve_name(f"deform_compat.{name}"))
