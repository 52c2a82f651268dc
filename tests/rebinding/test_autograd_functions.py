"""A project's autograd function that refuses the CPU runs there, with only the refusal gone."""

import gc
import io
import pickle
import sys
from importlib import import_module
from types import ModuleType, SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import deform_compat
from deform_compat.operators.conv.samples import random_conv
from deform_compat.report import findings
from deform_compat.settings import state
from tests.extensions.helpers import assert_agrees, fast_backend, needs_jit
from tests.rebinding.editable import REFUSAL, UNGUARDED, as_the_script, autograd_function
from tests.support.calls import as_leaves, assert_same_bits, ran_on

pytestmark = pytest.mark.filterwarnings("error:deform_compat")

CALL = random_conv(offset_groups=1, mask=False, bias=False, spread=6)
GUARDS = [
    REFUSAL,
    "assert input.is_cuda, f'got {input.device}'",
    "if not (input.is_cuda and weight.is_cuda): raise RuntimeError('theirs')",
    "if input.is_cuda: pass\n        else: raise NotImplementedError",
]
EDITS = {
    "clamps its offsets": {"forward": "offset = offset.clamp(-4, 4)"},
    "scales a gradient": {"backward": "grad_offset = grad_offset * 0.1"},
    "stops a gradient": {"backward": "grad_weight = None"},
    "changes its output": {"after": "output = output.relu() + 1"},
    "draws a number before its guard": {"before": "offset = offset + torch.rand(())"},
    "records before its guard": {"top": "SEEN = []", "before": "SEEN.append(offset.clone())"},
    "reads a flag": {"top": "SCALE = 1", "after": "output = output * SCALE"},
    "has another test of is_cuda": {"forward": "offset = offset * (3 if offset.is_cuda else 2)"},
    "has a decorator": {"forward_decorator": "@torch.autocast('cpu', enabled=False)"},
}


def results_of(script, call=CALL):
    torch.manual_seed(0)
    results = []
    for scale in (1, 3):
        script.SCALE = scale
        leaves = as_leaves(call)[:3]
        with ran_on(fast_backend(call)):
            output = script.convolve(*leaves)
        output.sin().sum().backward()
        results += [output, [leaf.grad for leaf in leaves]]
    return results, getattr(script, "SEEN", ())


def unpatched_results_of(edits, call=CALL):
    """Of the same code without its guard, on the same extension, with nothing rebound."""
    if "deform_conv_cuda" not in sys.modules:
        with deform_compat.patched(extensions=True):
            import_module("deform_conv_cuda")
    with as_the_script(autograd_function(**edits | UNGUARDED)) as script:
        assert "deform_compat" not in script.Convolution.forward.__code__.co_filename
        return results_of(script, call)


def patched_results_of(edits, call=CALL):
    with (
        deform_compat.patched(extensions=True),
        as_the_script(autograd_function(**edits)) as script,
    ):
        return results_of(script, call)


@pytest.mark.parametrize("name", EDITS)
def test_its_own_forward_and_backward_run(name):
    assert_same_bits(patched_results_of(EDITS[name]), unpatched_results_of(EDITS[name]))


_SCALES = st.sampled_from([0, 0.1, -1, 1 + 1e-3])
_EDITS = st.one_of(
    st.sampled_from([*EDITS.values()]),
    st.builds(lambda n: {"forward": f"offset = offset.clamp(-{n}, {n})"}, st.integers(0, 9)),
    st.builds(
        lambda name, scale: {"backward": f"grad_{name} = grad_{name} * {scale}"},
        st.sampled_from(["input", "offset", "weight"]),
        _SCALES,
    ),
    st.builds(
        lambda n, k: {"after": f"if len(input) == {n}: output *= {k}"}, st.integers(1, 3), _SCALES
    ),
)


@given(
    st.lists(_EDITS, max_size=3),
    st.sampled_from(GUARDS),
    st.sampled_from(GUARDS),
    st.integers(1, 3),
)
def test_any_edits_give_the_unpatched_results(edits, guard, backward_guard, batch):
    merged = {place: text for edit in edits for place, text in edit.items()}
    merged |= {"guard": guard, "backward_guard": backward_guard, "top": "SEEN = []"}
    call = random_conv(batch=batch, offset_groups=1, mask=False, bias=False, spread=6)
    assert_same_bits(patched_results_of(merged, call), unpatched_results_of(merged, call))


@pytest.fixture
def load(plant, request):
    def load(**edits):
        # Dynamo remembers a module by its name.
        return import_module(plant(f"net_{id(request):x}.py", autograd_function(**edits)))

    deform_compat.patch(extensions=True)
    return load


def assert_is_served(function):
    assert_agrees(lambda call: function(*call[:3]), CALL)


def assert_refuses(function):
    with pytest.raises(NotImplementedError, match="theirs"):
        function(*CALL[:3])


@pytest.mark.parametrize(
    "edits",
    [
        {"imports": "from . import deform_conv_cuda"},
        {"imports": "from .deform_conv_cuda import *", "ext": ""},
        {"imports": "from . import deform_conv_cuda as ext", "ext": "ext."},
    ],
    ids=["its module", "its functions", "another name"],
)
@pytest.mark.parametrize("patch_first", [False, True])
def test_in_any_folder_until_the_undo(plant, patch_first, edits):
    """BasicSR swallows a failed import, so it may have loaded before the patch."""
    deform_compat.patch(extensions=patch_first)
    imports = f"try: {edits['imports']}\nexcept ImportError: pass"
    plant("nets/warp/layers.py", autograd_function(**edits | {"imports": imports}))
    package = import_module(plant("nets/warp/__init__.py", "from .layers import convolve"))
    layer = SimpleNamespace(convolve=package.convolve)  # where unpatch() cannot find it
    for _ in range(2):
        deform_compat.patch(extensions=True)
        assert_is_served(package.convolve)
        assert_is_served(layer.convolve)
        deform_compat.patch(fast=True)
        assert_refuses(package.convolve)
        assert_refuses(layer.convolve)


def test_the_undo_leaves_the_class_and_its_module_as_they_were(plant):
    module = import_module(plant("net.py", autograd_function(imports="")))
    before = dict(vars(module.Convolution)), dict(vars(module))
    with deform_compat.patched(extensions=True):
        assert_is_served(module.convolve)
        assert pickle.loads(pickle.dumps(module.convolve)) == module.Convolution.apply
    gc.collect()
    assert (dict(vars(module.Convolution)), dict(vars(module))) == before


def test_our_apply_that_a_mock_puts_back_after_unpatch_runs_theirs(load):
    function = load().Convolution
    ours = function.apply
    deform_compat.unpatch()
    function.apply = ours
    assert_refuses(function.apply)


def test_a_backward_may_come_after_the_undo(load):
    module, leaves = load(imports=""), as_leaves(CALL)[:3]
    early, late = (module.convolve(*leaves).sum() for _ in range(2))
    expected = torch.autograd.grad(early, leaves)
    deform_compat.unpatch()
    gc.collect()
    assert_same_bits(torch.autograd.grad(late, leaves), expected)


def test_a_method_that_the_program_sets_later_runs_and_stays(load):
    function, leaves = load().Convolution, as_leaves(CALL)[:3]
    function.backward = own = staticmethod(lambda ctx, grad: tuple(map(torch.ones_like, leaves)))
    function.apply(*leaves).sum().backward()
    assert leaves[0].grad.eq(1).all()
    deform_compat.unpatch()
    assert vars(function)["backward"] is own


def test_a_subclass_keeps_its_own_methods(load):
    class Frozen(load().Convolution):
        backward = staticmethod(lambda ctx, grad: (None, None, None))

    leaves = as_leaves(CALL)[:3]
    Frozen.apply(*leaves).sum().backward()
    assert [leaf.grad for leaf in leaves] == [None] * 3


def test_its_own_way_off_cuda_is_no_refusal(load):
    module = load(guard="if not input.is_cuda: return input * 2")
    assert_same_bits(module.convolve(*CALL[:3]), CALL.input * 2)
    assert deform_compat.stats() == {}


def test_a_helper_with_an_entry_points_name_is_their_own(load):
    helper = "def deform_conv_forward_cuda(input, weight, offset, output, *rest): output.fill_(7)"
    assert load(imports=helper, ext="").convolve(*CALL[:3]).eq(7).all()


WRAPPER = """
import deform_conv_cuda as real

class Clamping:
    def __getattr__(self, name):
        return lambda input, weight, offset, *rest: getattr(real, name)(
            input, weight, offset.clamp(-1, 1) if "forward" in name else offset, *rest)

deform_conv_cuda = Clamping()
"""


def test_so_is_their_wrapper_around_the_extension():
    edits = {"imports": WRAPPER}
    assert_same_bits(patched_results_of(edits), unpatched_results_of(edits))


def test_which_must_not_lead_the_cpu_to_a_real_build(load, plant):
    plant("deform_conv_cuda.py", "def deform_conv_forward_cuda(*arguments): raise SystemExit")
    assert_refuses(load(imports=WRAPPER).convolve)


DETECTRON2S = """if not input.is_cuda:
            if len(input) != 1:
                raise NotImplementedError("theirs")
            SEEN.append("own")
            return input * 2"""


def test_one_that_refuses_only_some_calls_keeps_the_others(load):
    module = load(top="SEEN = []", guard=DETECTRON2S)
    assert_is_served(module.convolve)
    assert module.SEEN == []
    module.convolve(CALL.input[:1], *CALL[1:3])
    assert module.SEEN == ["own"]


def test_its_other_errors_stay(load):
    module = load(guard=DETECTRON2S.replace("NotImplementedError", "ValueError"))
    with pytest.raises(ValueError, match="theirs"):
        module.convolve(*CALL[:3])


@pytest.fixture
def unknown_build(monkeypatch):
    """Built-in functions play a compiled module. Any call of one raises."""
    build = ModuleType("their_c")
    build.their_kernel = io.open_code
    for name in ("forward", "backward_input", "backward_parameters"):
        setattr(build, f"deform_conv_{name}_cuda", io.open_code)
    monkeypatch.setitem(sys.modules, "their_c", build)
    monkeypatch.setattr(state, "findings", {})
    return {"imports": "import their_c", "ext": "their_c."}


def test_a_real_build_never_sees_the_tensors_that_the_refusal_kept_from_it(load, unknown_build):
    assert_is_served(load(**unknown_build).convolve)
    assert "its own code runs, without its refusal" in str(findings.lines(state.settings))


def test_but_it_keeps_those_on_cuda(load, unknown_build):
    class StandInForCuda(torch.Tensor):
        is_cuda = True

    module = load(**unknown_build)
    sys.modules["their_c"].deform_conv_forward_cuda = lambda *given: given[3].fill_(7)
    assert module.convolve(CALL.input.as_subclass(StandInForCuda), *CALL[1:3]).eq(7).all()


@pytest.mark.parametrize("name", ["their_kernel", "deform_conv_forward_of_theirs"])
def test_a_refusal_that_protects_a_kernel_of_their_own_stays(load, unknown_build, name):
    assert_refuses(load(**unknown_build, after=f"their_c.{name}(output)").convolve)
    assert f"left: it calls `their_c.{name}`, which we lack" in str(findings.lines(state.settings))


@needs_jit
@pytest.mark.parametrize("is_supplied", [True, False])
def test_a_trace_holds_its_edit_and_is_saved(load, unknown_build, is_supplied, recwarn):
    module = load(**EDITS["clamps its offsets"], **({} if is_supplied else unknown_build))
    file, tensors = io.BytesIO(), tuple(CALL[:3])
    torch.jit.save(torch.jit.trace(lambda *given: module.convolve(*given), tensors), file)
    file.seek(0)
    torch.testing.assert_close(torch.jit.load(file)(*tensors), module.convolve(*tensors))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its Dynamo breaks at a named tuple")
@pytest.mark.parametrize("is_supplied", [True, False])
def test_it_compiles_whole_with_its_edits(load, unknown_build, is_supplied):
    edits = EDITS["clamps its offsets"] | EDITS["scales a gradient"]
    module = load(**edits, **({} if is_supplied else unknown_build))
    torch._dynamo.reset()
    compiled = torch.compile(lambda *x: module.convolve(*x), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results_of(SimpleNamespace(convolve=compiled)), results_of(module))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its Dynamo breaks at a named tuple")
@pytest.mark.parametrize("step", ["output.mul_(2)", "output = output.to(input.dtype)"])
def test_a_compiled_output_that_two_steps_return_keeps_its_gradient(load, step):
    module = load(after=step)
    torch._dynamo.reset()
    compiled = torch.compile(lambda *x: module.convolve(*x), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(results_of(SimpleNamespace(convolve=compiled)), results_of(module))


def test_compiling_it_is_no_error_on_any_release(load):
    module = load()
    torch._dynamo.reset()
    compiled = torch.compile(lambda *given: module.convolve(*given), backend="eager")
    torch.testing.assert_close(compiled(*as_leaves(CALL)[:3]), module.convolve(*CALL[:3]))


def test_a_module_that_patches_can_run_its_function_as_it_loads(plant):
    imports = "import deform_compat; deform_compat.patch(extensions=True); import deform_conv_cuda"
    run = "output = convolve(torch.ones(1,1,1,1), torch.zeros(1,18,1,1), torch.ones(1,1,3,3))"
    module = import_module(plant("job.py", autograd_function(imports=imports) + run))
    assert module.output.item() == 1
