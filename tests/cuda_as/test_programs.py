"""Whole programs: the variable, workers, the cache of compiled graphs and the report."""

import textwrap

import pytest
import torch

from deform_compat.report import findings
from deform_compat.settings.state import Settings
from tests.cuda_as.helpers import NO_CUDA, without_a_gpu
from tests.support.processes import run_code, run_python, slow

WITH_WORKERS = """
    import multiprocessing, sys, torch

    WAS_AVAILABLE_AT_IMPORT = torch.cuda.is_available()

    class Items:
        def __getitem__(self, index):
            return torch.ones(1).cuda().device.type, WAS_AVAILABLE_AT_IMPORT

    if __name__ == "__main__":
        import deform_compat
        deform_compat.patch(cuda_as=sys.argv[1])
        for method in ("fork", "spawn"):
            if method in multiprocessing.get_all_start_methods():
                (item,) = torch.utils.data.DataLoader(
                    Items(), None, sampler=[0], num_workers=1, multiprocessing_context=method
                )
                assert item == [sys.argv[1], method == "spawn"], (method, item)
        deform_compat.unpatch()
        assert "deform_compat" not in multiprocessing.spawn.get_preparation_data("worker")
        print("done")
"""


@without_a_gpu
@pytest.mark.parametrize("target", ["cpu", slow("lazy")])
def test_forked_and_spawned_workers_have_the_argument_too(tmp_path, target):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(WITH_WORKERS))
    assert run_python(script, target).stdout == "done\n"


@without_a_gpu
def test_the_variable_needs_neither_our_name_nor_torchvision(tmp_path):
    """torch's tables are first filled while the wrappers are in place, and must outlive them."""
    code = """
        import deform_compat.auto, sys
        assert "deform_compat.patching" not in sys.modules
        import torch

        def ones(x):
            return x + torch.ones(1)

        def check():
            with torch.device("meta"):
                assert torch.zeros(1).is_meta
            if hasattr(torch.jit, "script"):
                assert torch.jit.script(ones)(torch.ones(1)).item() == 2
            torch._dynamo.reset()
            assert torch.compile(ones, backend="eager", fullgraph=True)(torch.ones(1)).item() == 2

        assert torch.cuda.is_available() and torch.ones(1).cuda().is_cpu
        assert "torchvision" not in sys.modules and "torch._dynamo" not in sys.modules
        check()
        deform_compat.unpatch()
        assert not torch.cuda.is_available()
        check()
        print("done")
    """
    script = tmp_path / "train.py"  # TorchScript reads the source.
    script.write_text(textwrap.dedent(code))
    assert run_python(script, env={"DEFORM_COMPAT": "cuda_as=cpu"}).stdout == "done\n"


@without_a_gpu
@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="it stores no graph by Dynamo's text")
def test_a_compiled_graph_is_found_only_under_the_same_setting(tmp_path):
    code = """
        import deform_compat.auto, threading, torch, torch._dynamo
        compiled = torch.compile(lambda x: x.cuda() + 1)
        thread = threading.Thread(target=lambda: compiled(torch.ones(1)))
        thread.start()
        thread.join()
        print(torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """

    def hits(target):
        env = {"DEFORM_COMPAT": f"cuda_as={target}", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        return int(run_code(code, env=env).stdout)

    assert [hits("cpu"), hits("auto"), hits("cpu")] == [0, 0, 1]


def asserts_that_there_is_a_gpu():
    assert torch.cuda.is_available()


FAILURES = {
    "cuda()": lambda: torch.ones(1).cuda(),
    "to(0)": lambda: torch.ones(1).to(0),
    "set_device": lambda: torch.cuda.set_device(0),
    "Stream": lambda: torch.cuda.Stream(),
    "FloatTensor": lambda: torch.cuda.FloatTensor(1),
    "a checkpoint": lambda: torch.serialization.default_restore_location(None, "cuda:0"),
    "an assertion": asserts_that_there_is_a_gpu,
}


@without_a_gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("failure", FAILURES)
def test_a_failure_for_want_of_cuda_names_the_setting(failure):
    with pytest.raises(NO_CUDA) as caught:
        FAILURES[failure]()
    (hint,) = findings.cures_for(caught.value, Settings())
    assert "`cuda_as=auto`" in hint
    assert findings.cures_for(caught.value, Settings(cuda_as="cpu")) == []


def test_another_failure_does_not():
    def train(device):
        return deform_conv_cuda  # noqa: F821

    with pytest.raises(NameError) as caught:
        train(device="cuda")
    assert findings.cures_for(caught.value, Settings()) == []


@without_a_gpu
@pytest.mark.parametrize("calls", [0, slow(1)])
def test_the_report_names_the_setting(calls):
    code = f"""
        import deform_compat.auto, torch
        for _ in range({calls}):
            deform_compat.deform_conv2d(*(torch.ones(1, n, 1, 1) for n in (1, 2, 1)))
        torch.ones(1).cuda()
    """
    result = run_code(code, env={"DEFORM_COMPAT": "report"}, check=False)
    assert result.returncode == 1
    assert "Try `cuda_as=auto`" in result.stderr.splitlines()[-1]
