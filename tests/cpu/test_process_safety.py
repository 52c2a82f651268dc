"""The kernel inside other people's programs."""

import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import deform_compat
from deform_compat.cpu import library
from deform_compat.operators.conv.samples import random_conv
from tests.support.calls import (
    assert_matches_reference,
    assert_same_bits,
    ran_on,
    run,
    run_with_gradients,
)
from tests.support.processes import run_code

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


def test_concurrent_callers(use_threads):
    use_threads(2)
    deform_compat.patch(fast=True)
    calls = [random_conv(in_channels=32, size=12 + seed, seed=seed) for seed in range(4)]
    with ran_on("cpu", 24), ThreadPoolExecutor(4) as pool:
        expected = list(map(run_with_gradients, calls))
        assert_same_bits(list(pool.map(run_with_gradients, calls * 5)), expected * 5)


def test_other_python_threads_run_while_the_kernel_does(monkeypatch):
    """Only a thread that runs during the call can see the output partly written."""
    deform_compat.patch(fast=True)
    call = random_conv(batch=1, in_channels=128, out_channels=128, size=96)
    run_stage = library.Library.run
    seen = threading.Event()
    finished = threading.Event()

    def watch(values):
        while not finished.is_set():
            if not math.isnan(values[0]) and math.isnan(values[-1]):
                seen.set()

    def watched(self, stage, job, dtype):
        if stage != "conv_forward":
            return run_stage(self, stage, job, dtype)
        output = job.tensors["output"].fill_(float("nan"))
        finished.clear()
        watcher = threading.Thread(target=watch, args=[output.view(-1).numpy()])
        watcher.start()
        run_stage(self, stage, job, dtype)
        finished.set()
        watcher.join()

    monkeypatch.setattr(library.Library, "run", watched)
    for _ in range(20):
        if not seen.is_set():
            with ran_on("cpu"):
                run(call)
    assert seen.is_set()


@linux_only
def test_it_shares_torchs_threads_and_survives_fork():
    run_code("""
        import os, signal, torch, deform_compat
        from deform_compat.operators.conv.samples import random_conv
        from tests.support.calls import ran_on, run

        def in_child(expected=None):
            if not (child := os.fork()):
                signal.alarm(120)
                with ran_on("cpu"):
                    output = run(call).numpy()
                os._exit(int(expected is not None and (output != expected).any()))
            assert os.waitpid(child, 0)[1] == 0

        deform_compat.patch(fast=True)
        torch.set_num_threads(3)
        call = random_conv(in_channels=32, out_channels=32, size=32)
        torch.ones(1 << 20).sum()  # starts torch's pool
        in_child()  # the child is the first to load the kernel

        before = set(os.listdir("/proc/self/task"))
        expected = run(call).numpy()
        assert set(os.listdir("/proc/self/task")) == before
        from deform_compat.cpu.threads import pool_entry
        assert pool_entry() or not torch.backends.openmp.is_available()
        in_child(expected)
    """)


def test_one_thread_means_one_thread(use_threads, monkeypatch):
    asked = set()
    run_stage = library.Library.run

    def noting(self, stage, job, dtype):
        asked.add(job.threads)
        run_stage(self, stage, job, dtype)

    monkeypatch.setattr(library.Library, "run", noting)
    deform_compat.patch(fast=True)
    for count in (1, 3):
        use_threads(count)
        asked.clear()
        assert_matches_reference(random_conv(), "cpu")
        assert asked == {count}


def test_it_serves_by_default_where_native_declines():
    deform_compat.patch()
    assert_matches_reference(random_conv(dtype=torch.bfloat16), "cpu")


def test_it_declines_an_image_beyond_its_cell_numbers():
    deform_compat.patch(fast=True)
    input = torch.zeros(1).expand(1, 1, 50000, 50000)
    offset = torch.zeros(1, 2, 1, 1)
    route = deform_compat.explain(input, offset, torch.ones(1, 1, 1, 1), stride=50000)
    assert (route.backend, list(route.declined)) == ("portable", ["cpu"])


@linux_only
def test_it_takes_a_preloaded_openmp_runtime_as_torch_does():
    runtime = Path(sys.prefix, "lib", "libiomp5.so")
    if not runtime.exists():
        pytest.skip("intel-openmp is not installed")
    code = """
        import os, torch, deform_compat
        from deform_compat.operators.conv.samples import random_conv
        from tests.support.calls import assert_matches_reference

        deform_compat.patch(fast=True)
        torch.set_num_threads(3)
        call = random_conv(in_channels=32, out_channels=32, size=32)
        torch.ones(1 << 20).sum()  # starts torch's pool
        before = set(os.listdir("/proc/self/task"))
        assert_matches_reference(call, "cpu")
        assert set(os.listdir("/proc/self/task")) == before
    """
    run_code(code, env={"LD_PRELOAD": str(runtime)})
