"""The patch inside the rest of torch: threads, checkpoints, modes, subclasses and copies."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from deform_compat.operators.draw import random_grad
from tests.patching.models import each_net, image, step
from tests.support.calls import as_leaves, assert_same_bits, ran_on, run, run_with_gradients
from tests.support.ways import each_way, own_backend


@pytest.fixture(params=["native", "cpu", "portable"])
def backend(request):
    if request.param == "cpu" and own_backend() != "cpu":
        pytest.skip("the cpu kernel is not built")
    deform_compat.patch(backend=request.param)
    return request.param


@each_way
def test_backward_on_another_thread_after_unpatch(way, backend):
    call = as_leaves(random_conv())
    expected = run_with_gradients(call, way)[1]
    output = run(call, way)
    deform_compat.unpatch()
    with ThreadPoolExecutor(1) as pool:
        actual = pool.submit(torch.autograd.grad, output, call.tensors, random_grad(call)).result()
    assert_same_bits(actual, expected)


def test_calls_from_many_threads_are_all_counted(backend):
    call = random_conv()
    with ran_on(backend, 40), ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(run, [call] * 40))
    assert_same_bits(outputs, [run(call)] * 40)


@each_net
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(make, backend, reentrant):
    model = make()
    expected = step(model, image())[1]
    with ran_on(backend, 2):
        output = checkpoint(model, image().requires_grad_(), use_reentrant=reentrant)
        output.square().sum().backward()
    assert_same_bits([parameter.grad for parameter in model.parameters()], expected)


def test_a_tensor_changed_before_the_backward_is_noticed(backend):
    call = as_leaves(random_conv(), [False, True, True, True, True])
    output = run(call)
    call.input.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@each_way
def test_inference_mode(way, backend):
    expected = run(random_conv(), way)
    with torch.inference_mode(), ran_on(backend):
        assert_same_bits(run(as_leaves(random_conv()), way), expected)


@each_way
def test_another_default_device_and_dtype(way, backend):
    call = random_conv()
    expected = run_with_gradients(call, way)
    grad = random_grad(call)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), ran_on(backend):
            actual = run_with_gradients(call, way, grad)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(actual, expected)


@each_way
def test_meta_tensors_give_shapes_and_run_nothing(way):
    deform_compat.patch()
    call = random_conv(device="meta")
    output, gradients = run_with_gradients(call, way)
    assert (output.shape, output.is_meta) == (call.output_shape, True)
    assert [grad.shape for grad in gradients] == [tensor.shape for tensor in call.tensors]
    assert deform_compat.stats() == {}


class Tagged(torch.Tensor):
    pass


@each_net
def test_a_tensor_subclass_keeps_its_type(make, backend):
    model = make()
    expected_output, expected_gradients = step(model, image())
    with ran_on(backend):
        output, gradients = step(model, image().as_subclass(Tagged))
    assert type(output) is Tagged
    assert torch.equal(output, expected_output)
    for gradient, expected in zip(gradients, expected_gradients):
        assert torch.equal(gradient, expected)


@each_net
def test_a_dispatch_mode_sees_torchvisions_operators(make, backend):
    seen = []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.__name__)
            return operator(*args, **(kwargs or {}))

    model = make()
    expected = step(model, image())
    with Watcher(), ran_on(backend):
        actual = step(model, image())
    assert_same_bits(actual, expected)
    assert [name for name in seen if "deform" in name] == [
        "deform_conv2d.default",
        "_deform_conv2d_backward.default",
    ]


@each_net
def test_copies_and_pickles_of_a_model_hold_nothing_of_ours(make):
    deform_compat.patch()
    model = make()
    expected = model(image())
    assert b"deform_compat" not in pickle.dumps(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with ran_on("native"):
            assert_same_bits(twin(image()), expected)


def test_the_function_pickles_by_its_public_name():
    data = pickle.dumps(deform_compat.deform_conv2d)
    assert b"dispatch" not in data
    assert pickle.loads(data) is deform_compat.deform_conv2d
