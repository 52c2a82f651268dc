"""A program that works without the patch works with it."""

import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torchvision
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from deform_compat.settings import state
from tests.support.calls import as_leaves, assert_same_bits, run, run_with_gradients
from tests.support.processes import run_code, run_python
from tests.support.ways import WAYS, each_way, early_name, own_backend


def route():
    return run(random_conv(), deform_compat.explain).backend


def test_switching_while_other_threads_are_in_the_operator():
    run_code("""
        import sys, threading, torch, deform_compat
        from torchvision.ops import deform_conv2d
        sys.setswitchinterval(1e-5)
        weight = torch.rand(4, 4, 3, 3, requires_grad=True)
        tensors = torch.rand(1, 4, 8, 8), torch.rand(1, 18, 8, 8), weight
        expected = deform_conv2d(*tensors, padding=1)
        done = threading.Event()
        results = []
        def work():
            while not done.is_set():
                output = deform_conv2d(*tensors, padding=1)
                torch.autograd.grad(output.sum(), weight)
                assert torch.equal(output, expected)
            results.append(True)
        threads = [threading.Thread(target=work) for _ in range(4)]
        for thread in threads:
            thread.start()
        for _ in range(2000):
            with deform_compat.patched():
                pass
        done.set()
        for thread in threads:
            thread.join()
        assert len(results) == 4
    """)


def test_overlapping_blocks_end_with_the_last():
    first = deform_compat.patched(backend="portable")
    second = deform_compat.patched(fast=True)
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert (deform_compat.is_patched(), route()) == (True, own_backend())
        other_thread.submit(second.__exit__, None, None, None).result()
    assert (deform_compat.is_patched(), route()) == (False, "native")
    assert torchvision.ops.deform_conv2d is early_name


def test_a_block_undoes_what_was_switched_inside_it():
    deform_compat.patch(backend="portable")
    with deform_compat.patched():
        deform_compat.unpatch()
        assert not deform_compat.is_patched()
    assert route() == "portable"


def test_a_nested_block_adds_to_the_outer_counts():
    deform_compat.patch()
    run(random_conv())
    with deform_compat.patched(backend="portable"):
        run(random_conv())
        assert deform_compat.stats() == {"portable": 1}
    assert deform_compat.stats() == {"native": 1, "portable": 1}


def test_an_outermost_block_starts_the_counts_afresh_and_leaves_them():
    for backend in ("native", "portable"):
        with deform_compat.patched(backend=backend):
            run(random_conv())
        assert deform_compat.stats() == {backend: 1}


CHECKPOINTS = [
    pytest.param(way, extras, change, id=f"{name}-{extras=}-{change}")
    for name, way in WAYS.items()
    for extras in (True, False)
    for change in ("counted forward", "patched forward", "patched backward")
    # With no mask, this way has a dummy of its own shape, which only torchvision would save.
    if extras or name != "operator" or change == "counted forward"
]


@pytest.mark.parametrize(("way", "extras", "change"), CHECKPOINTS)
def test_a_checkpoint_is_recomputed_whatever_has_changed(way, extras, change):
    call = as_leaves(random_conv(mask=extras, bias=extras))
    leaves = (call.input, call.offset, call.weight)
    expected = torch.autograd.grad(run(call, way).sum(), leaves)
    if change != "patched backward":
        deform_compat.patch()
    with FlopCounterMode(display=False) if change == "counted forward" else torch.enable_grad():
        output = checkpoint(lambda _: run(call, way), call.input, use_reentrant=False)
    if change == "patched forward":
        deform_compat.unpatch()
    else:
        deform_compat.patch()
    assert_same_bits(torch.autograd.grad(output.sum(), leaves), expected)


def test_a_model_that_holds_torchvisions_function_is_saved_for_any_process(tmp_path):
    model = torch.nn.Identity()
    deform_compat.patch()
    model.functions = [early_name, torchvision.ops.deform_conv2d]
    torch.save(model, tmp_path / "patched.pt")
    assert pickle.loads(pickle.dumps(model.functions)) == model.functions
    deform_compat.unpatch()
    torch.save(model, tmp_path / "unpatched.pt")
    load = f"""
        import sys, torch
        sys.modules["deform_compat"] = None
        import pathlib, torchvision
        for path in pathlib.Path({str(tmp_path)!r}).iterdir():
            functions = torch.load(path, weights_only=False).functions
            assert functions == [torchvision.ops.deform_conv2d] * 2
    """
    run_code(load)


@pytest.mark.parametrize("before", [deform_compat.patch, deform_compat.unpatch])
@pytest.mark.parametrize("inside", ["block", "patch", "unpatch"])
def test_a_mock_that_has_ended_does_not_come_back(before, inside):
    before()
    with mock.patch("torchvision.ops.deform_conv2d"):
        if inside == "block":
            with deform_compat.patched():
                pass
        else:
            getattr(deform_compat, inside)()
    deform_compat.unpatch()
    assert torchvision.ops.deform_conv2d is torchvision.ops.deform_conv.deform_conv2d is early_name


def test_a_second_import_after_sys_modules_was_restored():
    run_code("""
        import sys, torch, torchvision
        from unittest import mock
        early_name = torchvision.ops.deform_conv2d
        tensors = torch.rand(1, 4, 8, 8), torch.rand(1, 18, 8, 8), torch.rand(4, 4, 3, 3)
        for backend in ("native", "portable", "native"):
            with mock.patch.dict(sys.modules):
                import deform_compat
                deform_compat.patch(backend=backend)
                early_name(*tensors, padding=1)
                torchvision.ops.deform_conv2d(*tensors, padding=1)
                assert deform_compat.stats() == {backend: 2}
            assert "deform_compat" not in sys.modules
        deform_compat.unpatch()
        assert torchvision.ops.deform_conv2d is early_name
    """)


@each_way
@pytest.mark.parametrize("frozen_input", [False, True])
def test_flops_are_conv2ds(way, frozen_input):
    call = random_conv(batch=1, in_channels=4, out_channels=4, size=6)
    call = as_leaves(call, [not frozen_input, False, True, True, False])

    def counted(function):
        with FlopCounterMode(display=False) as counter:
            output = function()
            forward = counter.get_total_flops()
            output.sum().backward()
        return forward, counter.get_total_flops()

    deform_compat.patch()
    ours = counted(lambda: run(call, way))
    assert ours[0] == 10_368
    if torch.__version__ >= "2.2" or not frozen_input:  # before that, formulas only see shapes
        assert ours == counted(lambda: torch.conv2d(call.input, call.weight, call.bias, padding=1))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_is_counting():
    held = threading.Event()
    release = threading.Event()
    call = random_conv(batch=0)
    run(call)

    def hold():
        with state.counting:
            held.set()
            release.wait()

    threading.Thread(target=hold).start()
    held.wait()
    child = os.fork()
    if child == 0:
        threading.Timer(20, os._exit, [1]).start()
        run(call)
        os._exit(0)
    release.set()
    assert os.waitpid(child, 0)[1] == 0


SPAWNING = """
import multiprocessing, deform_compat

def is_patched():
    return deform_compat.is_patched()

{guard}deform_compat.patch()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(is_patched(), pool.apply(is_patched))
"""


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [False, True])
def test_a_spawned_worker_is_patched_only_from_outside_the_main_guard(tmp_path, guarded):
    script = tmp_path / "script.py"
    guard = 'if __name__ == "__main__": ' if guarded else ""
    script.write_text(SPAWNING.format(guard=guard))
    assert run_python(script).stdout == f"True {not guarded}\n"


def test_switching_never_moves_an_import_finder():
    with deform_compat.patched(extensions=True):
        finders = list(sys.meta_path)
    assert sys.meta_path == finders


@each_way
def test_after_unpatch_torchvisions_results_are_untouched(way):
    expected = run_with_gradients(random_conv(), way)
    with deform_compat.patched(backend="portable"):
        pass
    assert_same_bits(run_with_gradients(random_conv(), way), expected)
    assert deform_compat.stats() == {}
