"""A batch that ``im2col_step`` does not divide runs, and a call that worked is unchanged."""

import gc
from importlib import import_module

import pytest
import torch

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from tests.extensions.helpers import assert_agrees, needs_jit
from tests.rebinding.editable import REFUSAL, autograd_function
from tests.support.calls import as_leaves

pytestmark = pytest.mark.filterwarnings("error:deform_compat")

CHECK = """step = min(ctx.im2col_step, {batch})
        assert ({batch} %
                step) == 0, "their check"
        """


def batch_of(size):
    return random_conv(batch=size, offset_groups=1, mask=False, bias=False)


@pytest.fixture
def load(plant, request):
    def load(batch="input.shape[0]", check=CHECK, **edits):
        lines = check.format(batch=batch)
        checks = {
            "before": "ctx.im2col_step = im2col_step",
            "forward": lines,
            "backward_guard": f"{REFUSAL}\n        {lines}",
        }
        text = autograd_function(**checks | edits)
        text = text.replace("offset, weight):", "offset, weight, im2col_step=64):")
        text = text.replace("*ctx.window, 1)", "*ctx.window, step)")
        return import_module(plant(f"net_{id(request):x}.py", text))

    deform_compat.patch(extensions=True)
    return load


@pytest.mark.parametrize("batch", ["input.shape[0]", "input.size(0)"])
@pytest.mark.parametrize("imports", ["import deform_conv_cuda", ""], ids=["supplied", "detour"])
def test_a_copy_takes_a_batch_of_80(load, batch, imports):
    module = load(batch, imports=imports)
    gc.collect()  # The copy without the refusal is no longer the one that runs.
    assert_agrees(lambda call: module.convolve(*call[:3]), batch_of(80))


@pytest.mark.parametrize("size", [80, 37])
def test_mmcv_takes_it_until_the_undo(ops, size):
    call = batch_of(size)
    assert_agrees(lambda call: ops.deform_conv2d(*call[:3], 1, 1, 1, 1, 1, False, 32), call)
    deform_compat.unpatch()
    with pytest.raises(AssertionError, match="divisible"):
        ops.deform_conv2d(*call[:3], 1, 1)


@pytest.mark.parametrize(
    ("size", "wanted", "step"), [(80, 64, 40), (67, 64, 1), (128, 64, 64), (3, 64, 3), (9, 4, 3)]
)
def test_the_step_is_the_largest_divisor_and_the_wanted_one_is_kept(load, size, wanted, step):
    module = load(top="SEEN = []", after="SEEN.append((im2col_step, ctx.im2col_step, step))")
    module.convolve(*batch_of(size)[:3], wanted)
    assert module.SEEN.pop() == (wanted, wanted, step)


def test_an_empty_batch_has_zero_gradients(load):
    call = batch_of(1)
    leaves = [tensor.requires_grad_() for tensor in (call.input[:0], call.offset[:0], call.weight)]
    output = load().convolve(*leaves)
    assert output.shape == (0, len(call.weight), *call.offset.shape[2:])
    assert torch.autograd.grad(output.sum(), call.weight)[0].eq(0).all()


def test_a_step_of_zero_stays_an_error(load):
    with pytest.raises(ZeroDivisionError):
        load().convolve(*batch_of(2)[:3], 0)


@pytest.mark.parametrize(
    "check",
    [
        "step = min(ctx.im2col_step, {batch})",
        "step = min(ctx.im2col_step, {batch}); assert {batch} % step == 16",
        "step = min(ctx.im2col_step, {batch}); assert {batch} * 4 % step == 0",
        "step = min(ctx.im2col_step, {batch}); assert {batch} % step == 0 or True",
        "step = min(ctx.im2col_step, {batch}); assert not {batch} % step == 0",
    ],
)
def test_a_function_that_copes_keeps_its_number(load, check):
    module = load(check=check, after="output.fill_(step)")
    assert module.convolve(*batch_of(80)[:3]).eq(64).all()


def test_a_backward_may_come_after_the_undo(load):
    leaves = as_leaves(batch_of(80))[:3]
    module = load()
    early, late = (module.convolve(*leaves).sum() for _ in range(2))
    expected = torch.autograd.grad(early, leaves)
    deform_compat.unpatch()
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(late, leaves), expected)


@needs_jit
def test_a_trace_takes_it_with_its_edit(load, recwarn):
    module, call = load(after="output = output * 2"), batch_of(80)
    traced = torch.jit.trace(lambda *given: module.convolve(*given), tuple(call[:3]))
    torch.testing.assert_close(traced(*call[:3]), module.convolve(*call[:3]))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its Dynamo breaks at a named tuple")
def test_one_compiled_graph_takes_every_such_batch(load):
    from torch._dynamo.testing import CompileCounterWithBackend

    module, counter = load(), CompileCounterWithBackend("aot_eager")
    torch._dynamo.reset()
    compiled = torch.compile(lambda *x: module.convolve(*x), backend=counter, fullgraph=True)
    for size in (80, 70, 67):  # The second size makes the batch a symbol.
        leaves = as_leaves(batch_of(size))[:3]
        outputs = compiled(*leaves), module.convolve(*leaves)
        found, expected = ((y, torch.autograd.grad(y.sin().sum(), leaves)) for y in outputs)
        torch.testing.assert_close(found, expected)
    assert counter.frame_count == 2
