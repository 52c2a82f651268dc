"""What users have stored names these, so each must stay where it is."""

import pkgutil

import pytest

import deform_compat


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


def test_the_aggregations_operator_keeps_the_schema_that_caches_know():
    import torch

    assert deform_compat.deform_aggregate
    assert str(torch.ops.deform_compat.aggregate.default._schema) == (
        "deform_compat::aggregate(Tensor input, Tensor offset, Tensor mask, int[] kernel_size, "
        "int[] stride, int[] padding, int[] dilation, int groups, float offset_scale, "
        "bool remove_center) -> Tensor"
    )
