"""A device that the routing table does not name."""

import pytest
import torch
from torchvision.ops import deform_conv2d as early_alias

import deform_compat
from deform_compat.checking.comparison import relative_error
from deform_compat.operators.conv import stock
from deform_compat.operators.conv.samples import random_conv
from tests.npu.stand_ins import device
from tests.parity.suite import AggregateParity, ConvParity
from tests.support.calls import as_leaves, assert_matches_reference, ran_on, run

pytestmark = pytest.mark.stand_in("gadget")


@pytest.fixture(autouse=True)
def _no_cpu_fallback():
    device.events.clear()
    yield
    assert device.events["cpu fallback"] == 0


@pytest.fixture
def give_stock_kernel():
    """Registers one of torchvision's CPU kernels as the device's own, and lists the launches."""
    library, launches = torch.library.Library("torchvision", "IMPL"), []

    def give(operator):
        def kernel(*arguments):
            launches.append(operator)
            return device.device_view(stock.run(operator, "CPU", *device.host_view(arguments)))

        library.impl(operator, kernel, device.KEY)
        return launches

    yield give
    library._destroy()


class TestPortable(ConvParity):
    backend = "portable"
    device = "gadget"
    dtypes = (torch.float32,)


class TestPortableAggregate(AggregateParity):
    backend = "portable"
    device = "gadget"
    dtypes = (torch.float32,)


@pytest.mark.parametrize("fast", [False, True], ids=["default", "fast"])
@pytest.mark.parametrize("function", [None, early_alias])
def test_it_runs_on_portable(fast, function):
    deform_compat.patch(fast=fast)
    call = random_conv(device="gadget")
    assert_matches_reference(call, "portable", function)
    declined = run(call, deform_compat.explain).declined
    assert declined == {"native": ["this torchvision has no kernel for gadget"]}


@pytest.mark.parametrize("function", [None, early_alias])
def test_with_a_stock_forward_alone_it_infers_on_native_and_trains_on_portable(
    give_stock_kernel, function
):
    launches = give_stock_kernel(stock.FORWARD)
    deform_compat.patch()
    call = random_conv(device="gadget")
    with ran_on("native"):
        inferred = run(call, function)
    trained = assert_matches_reference(call, "portable", function)[0]
    assert relative_error(inferred, trained) < 1e-5
    assert launches == [stock.FORWARD]
    declined = run(as_leaves(call), deform_compat.explain).declined
    assert declined == {"native": ["this torchvision has no backward kernel for gadget"]}


def test_with_a_stock_forward_alone_a_compiled_backward_runs_on_portable(give_stock_kernel):
    launches = give_stock_kernel(stock.FORWARD)
    deform_compat.patch()
    compiled = torch.compile(deform_compat.deform_conv2d, backend="aot_eager")
    assert_matches_reference(random_conv(device="gadget"), "native", compiled)
    assert launches == [stock.FORWARD]


def test_kernels_that_arrive_after_the_patch_are_used(give_stock_kernel):
    deform_compat.patch()
    call = random_conv(device="gadget")
    assert_matches_reference(call, "portable")
    give_stock_kernel(stock.FORWARD)
    launches = give_stock_kernel(stock.BACKWARD)
    assert_matches_reference(call, "native")
    assert launches == [stock.FORWARD, stock.BACKWARD]
