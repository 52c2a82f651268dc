"""Each operator through each entry. An operator joins by being registered."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import deform_compat
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.operators.base import Role
from deform_compat.operators.calls import converted
from deform_compat.operators.draw import random_grad
from tests.dispatch import entries
from tests.dispatch.entries import DECOMPOSED, ROUTED, ROUTED_FORWARD, SAVED
from tests.support.calls import (
    as_leaves,
    assert_close_to,
    assert_same_bits,
    has_gradient,
    ran_on,
    run,
)
from tests.support.faults import plant
from tests.support.ways import own_backend

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*deprecated")


@pytest.fixture(params=list(FUNCTIONS.values()), ids=lambda operator: operator.short_name)
def call(request):
    deform_compat.patch(backend="portable")
    return request.param.sample()


def gradients_of(output, call, **options):
    leaves = [t for t, has in zip(call.tensors, has_gradient(call)) if has]
    return torch.autograd.grad(output, leaves, random_grad(call), **options)


def misshapen(call):
    """Its coordinates are one short along an axis that graph capture leaves free."""
    index = list(call.operator.roles.values()).index(Role.COORDINATE)
    axis = max(call.operator.free_axes[call.operator.names[index]])
    tensors = list(call.tensors)
    tensors[index] = tensors[index].narrow(axis, 0, tensors[index].shape[axis] - 1).clone()
    return call.with_tensors(tensors)


@pytest.mark.parametrize("entry", ROUTED_FORWARD)
def test_it_is_routed_and_counted(call, entry):
    expected = run(call)
    with ran_on("portable"):
        assert_same_bits(entry(call), expected)


@pytest.mark.parametrize("entry", ROUTED)
def test_it_has_the_back_ends_gradients(call, entry):
    deform_compat.patch(fast=True)
    call = as_leaves(call)
    expected = gradients_of(run(call), call)
    with ran_on(own_backend(call)):
        assert_same_bits(gradients_of(entry(call), call), expected)


@pytest.mark.parametrize("entry", [entries.subclass, entries.dispatch_mode, entries.vmap])
def test_it_has_second_derivatives(call, entry):
    def second(function):
        leaves = as_leaves(call)
        first = gradients_of(function(leaves), leaves, create_graph=True)
        return torch.autograd.grad(first[-1].square().sum(), leaves[0])[0].as_subclass(torch.Tensor)

    torch.testing.assert_close(second(entry), second(run))


@pytest.mark.parametrize("entry", [*DECOMPOSED, *SAVED])
def test_it_is_right_where_no_kernel_need_run(call, entry):
    assert_close_to(call, entry(call), None, ())


@pytest.mark.parametrize("entry", [*ROUTED_FORWARD, *DECOMPOSED, *SAVED])
def test_a_bad_shape_gets_eagers_error(call, entry):
    with pytest.raises(RuntimeError) as eager:
        run(misshapen(call))
    start = re.escape(str(eager.value)[:50]).replace("'", r"\\*'")  # Dynamo quotes the message
    with pytest.raises(RuntimeError, match=start):
        entry(misshapen(call))
    assert deform_compat.stats() == {}


@pytest.mark.parametrize("entry", [*ROUTED, entries.wrapper_subclass])
def test_it_is_verified(call, entry, monkeypatch):
    deform_compat.patch(backend="portable", verify=True)
    plant(monkeypatch, call.operator, "portable", "output")
    with pytest.raises(AssertionError, match="output is off"):
        entry(call)


@pytest.mark.parametrize("entry", [entries.subclass, entries.dispatch_mode, entries.compiled])
def test_it_is_routed_without_a_patch(call, entry):
    deform_compat.unpatch()
    before = deform_compat.stats()
    expected = run(call)
    (backend,) = (name for name, n in deform_compat.stats().items() if n != before.get(name))
    with ran_on(backend):
        assert_same_bits(entry(call), expected)


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_may_be_recomputed_on_another_path(call, watched):
    call = as_leaves(call)
    expected = gradients_of(run(call), call)
    steps = {
        "forward": lambda _: checkpoint(entries.of_first(call), call.input, use_reentrant=False),
        "backward": lambda output: gradients_of(output, call),
    }
    result = None
    for name, step in steps.items():
        with FlopCounterMode(display=False) if name == watched else torch.enable_grad():
            result = step(result)
    assert_same_bits(result, expected)


@pytest.mark.parametrize("backend", [None, "cpu", "portable"])
@pytest.mark.parametrize("left", [0, 4])
def test_freed_storage_is_refused(call, backend, left):
    deform_compat.patch(backend=backend and (own_backend(call) if backend == "cpu" else backend))
    run(call)  # its validation is now remembered
    for index, name in enumerate(call.operator.names):
        freed = converted(call, torch.clone)
        freed[index].untyped_storage().resize_(left)
        for entry in (run, entries.dispatch_mode, entries.func_vjp):
            with pytest.raises(RuntimeError, match=f"{name} has shape .* its storage is"):
                entry(freed)


def test_storage_freed_before_the_backward_is_refused(call):
    deform_compat.patch(fast=True)
    call = as_leaves(call)
    output = run(call)
    call.input.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="its storage is"):
        output.sum().backward()


def escaped(tensor):
    kept = []
    torch.func.grad(lambda wrapped: kept.append(wrapped) or wrapped.sum())(tensor)
    return kept[0]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("disguise", "scale"),
    [
        (lambda tensor: torch._efficientzerotensor(tensor.shape), 0),
        (torch._neg_view, -1),
        (escaped, 1),
        (lambda tensor: entries.Wrapper(tensor), 1),
    ],
    ids=["zero tensor", "lazily negated", "left over from torch.func", "wrapper"],
)
def test_tensors_with_no_ordinary_storage_are_read_through_torch(call, fast, disguise, scale):
    deform_compat.patch(fast=fast)
    for index in [i for i, has in enumerate(has_gradient(call)) if has]:
        plain, odd = list(call.tensors), list(call.tensors)
        plain[index], odd[index] = call[index] * scale, disguise(call[index])
        expected = run(call.with_tensors(plain))
        output = run(call.with_tensors(odd))
        assert_same_bits(vars(output).get("inner", output), expected)


def test_functionalization(call):
    deform_compat.patch(fast=True)
    expected = run(call)
    with ran_on(own_backend(call)):
        assert_same_bits(torch.func.functionalize(entries.of_first(call))(call.input), expected)


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_mkldnn])
def test_other_layouts_are_refused(call, convert):
    with pytest.raises(RuntimeError, match="must be a dense tensor"):
        entries.of_first(call)(convert(call.input))


def test_the_profiler_names_the_operator(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(call)
        run(as_leaves(call)).sum().backward()
    counts = {row.key: row.count for row in profile.key_averages()}
    name = f"deform_compat::{call.operator.name}"
    assert (counts[name], counts[f"{name}_backward"]) == (2, 1)


def test_its_flops_are_counted(call):
    with FlopCounterMode(display=False) as forward:
        output = run(as_leaves(call))
    with FlopCounterMode(display=False) as backward:
        output.sum().backward()
    assert backward.get_total_flops() == 2 * forward.get_total_flops() > 0


@pytest.mark.parametrize("fast", [False, True])
def test_second_derivatives_of_an_empty_batch_are_zeros(call, fast):
    deform_compat.patch(fast=fast)
    call = as_leaves(call.operator.sample(batch=0))
    first = gradients_of(run(call), call, create_graph=True)
    leaves = [t for t, has in zip(call.tensors, has_gradient(call)) if has]
    second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)
    assert_same_bits(second, [torch.zeros_like(leaf) for leaf in leaves])
    assert not torch.func.grad(lambda first: entries.of_first(call)(first).sum())(call.input).any()


@pytest.mark.parametrize("named", [False, True])
def test_it_is_explained_without_running(call, named):
    deform_compat.patch(fast=True)
    function = [getattr(deform_compat, call.operator.name)] * named
    route = run(call, lambda *args, **kwargs: deform_compat.explain(*function, *args, **kwargs))
    assert (route.backend, deform_compat.stats()) == (own_backend(call), {})
