"""Under ``fast``, on stand-ins for the packages that have a PyTorch copy of attention."""

import inspect
import os
import pickle
import sys
from contextlib import nullcontext
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint

import deform_compat
from deform_compat.names import ATTENTION_COPIES
from deform_compat.operators.attention.samples import random_attention
from deform_compat.rebinding.proof import verdict
from tests.extensions.helpers import assert_agrees, fast_backend, needs_jit
from tests.extensions.trees import COPIES, plant_attention
from tests.rebinding.editable import attention_copy
from tests.rebinding.helpers import CALL, FORMS, LEVELS, left_alone, usual
from tests.support.calls import as_leaves, assert_same_bits, ran_on
from tests.support.processes import ROOT, run_code

pytestmark = pytest.mark.filterwarnings("error:deform_compat")


@pytest.fixture
def load(plant):
    def load(row=COPIES["usual"], edit=("", "")):
        module = import_module(plant_attention(plant, row, edit))
        owner, _, method = row.function.partition(".")
        return getattr(module, owner)() if method else getattr(module, owner)

    return load


NAMED = [COPIES["usual"]._replace(function=name) for name in ATTENTION_COPIES if "." not in name]


@pytest.mark.parametrize("row", [*COPIES.values(), *NAMED], ids=lambda row: "-".join(row[:2]))
@pytest.mark.parametrize("patch_first", [False, True])
def test_each_row_whether_it_is_imported_before_or_after(load, row, patch_first):
    deform_compat.patch(fast=patch_first)
    function, kind = load(row), row.kind
    deform_compat.patch(fast=True)
    points = (3, 6, 3) if kind == "with_points" else 4
    call = random_attention(batch=2 if patch_first else 1, points=points)
    for form in FORMS[kind]:
        assert_agrees(lambda call, form=form: function(*form(call)), call)


def test_arming_imports_none_of_the_packages(plant):
    plant_attention(plant, COPIES["method"])
    deform_compat.patch(fast=True)
    assert "my_net" not in sys.modules


def test_only_fast_touches_it_and_unpatch_restores_it(load):
    function = load(COPIES["with_points"])

    def state():
        return (
            function.__code__,
            function.__defaults__,
            function.__kwdefaults__,
            dict(vars(function)),
        )

    before, signature, source = state(), inspect.signature(function), inspect.getsource(function)
    deform_compat.patch(extensions=True)
    assert state() == before
    for undo in (deform_compat.unpatch, deform_compat.patch):
        deform_compat.patch(fast=True)
        assert state() != before
        assert (inspect.signature(function), inspect.getsource(function)) == (signature, source)
        undo()
        assert state() == before


def test_a_layer_that_holds_it_is_served_and_pickles_without_us(load):
    module = sys.modules[load(COPIES["with_points"]).__module__]
    earlier, arguments = module.Layer(), FORMS["with_points"][0](CALL)
    expected = pickle.dumps(earlier)
    with deform_compat.patched(fast=True):
        later = module.Layer()
        with ran_on(fast_backend(CALL), 2):
            earlier.core(*arguments)
            later.core(*arguments[:4], method="default", num_points_list=[4, 4, 4])
        assert pickle.dumps(earlier) == pickle.dumps(later) == expected
    with left_alone():
        later.core(*arguments)


def test_a_method_that_reads_its_layer_keeps_its_calls(load):
    call = "return evenly(value, value_spatial_shapes_list"
    function = load(COPIES["method"], (call, f"if self.training: {call}"))
    arguments = FORMS["method"][0](CALL)
    expected = function(*arguments)
    deform_compat.patch(fast=True)
    with left_alone():
        assert_same_bits(function(*arguments), expected)


@pytest.mark.parametrize(
    "edit",
    [
        ("attention_weights):", "attention_weights, *, mode=None):"),
        ("attention_weights):", "attention_weights, **options):"),
        ("def multi_scale", "@(lambda real: lambda *given: real(*given))\ndef multi_scale"),
    ],
)
def test_a_changed_signature_is_left_alone(load, edit):
    deform_compat.patch(fast=True)
    with left_alone():
        assert load(edit=edit)(*usual()).shape == CALL.output_shape


def test_a_decorator_goes_on_working(load):
    deform_compat.patch(fast=True)
    function = load(edit=("def multi_scale", "@torch.no_grad()\ndef multi_scale"))
    with ran_on(fast_backend(CALL)):
        assert not function(*usual(as_leaves(CALL))).requires_grad


def test_a_function_that_is_gone_is_no_error(plant):
    deform_compat.patch(fast=True)
    name = plant_attention(plant, COPIES["method"], ("class MultiScale", "class Renamed"))
    assert import_module(name).RenamedDeformableAttention


def test_a_variant_that_we_lack(load):
    function, arguments = load(COPIES["with_points"]), FORMS["with_points"][0](CALL)
    expected = function(*arguments, "discrete")
    deform_compat.patch(fast=True)
    with left_alone():
        assert_same_bits(function(*arguments, "discrete"), expected)


SAMPLERS = """
def bilinear(image, grid, align_corners):
    import torch.nn.functional as F
    if image.device.type not in ("mps", "xla"):
        return F.grid_sample(image, grid, align_corners=align_corners)

def nearest(image, grid, align_corners):
    return nn.functional.grid_sample(image, grid, "nearest", align_corners=align_corners)
"""


def test_a_sampler_that_comes_as_an_argument_is_proved_too(plant):
    """As in rfdetr."""
    text = attention_copy(top=SAMPLERS, options=", sampler=bilinear", sampler="sampler")
    module = import_module(plant("net.py", text))
    expected = module.attend(*usual(), module.nearest)
    deform_compat.patch(fast=True)
    assert_agrees(lambda call: module.attend(*usual(call)), CALL)
    with left_alone():
        assert_same_bits(module.attend(*usual(), module.nearest), expected)


def test_a_forced_back_end(load):
    function = load()
    with deform_compat.patched(fast=True, backend="native"), left_alone():
        function(*usual())
    with deform_compat.patched(fast=True, backend="portable"), ran_on("portable"):
        function(*usual())


def test_what_we_would_refuse_gets_the_originals_answer(load):
    function, (value, _, locations, weights) = load(), usual()
    longer = torch.cat([value, value], dim=1)
    expected = function(longer, LEVELS, locations, weights)
    deform_compat.patch(fast=True)
    with left_alone():
        assert_same_bits(function(longer, LEVELS, locations, weights), expected)
        assert function(value, LEVELS, locations, weights.double()).dtype == torch.float64
        with pytest.raises(TypeError, match="missing 1 required"):
            function(value, LEVELS, locations)
        with pytest.raises(TypeError, match="multiple values"):
            function(*usual(), value=value)


def test_transforms_and_subclasses_stay_with_the_original(load):
    class Subclass(torch.Tensor):
        pass

    function, (value, *rest) = load(), usual()
    deform_compat.patch(fast=True)
    with left_alone():
        assert type(function(value.as_subclass(Subclass), *rest)) is Subclass
        assert torch.func.grad(lambda value: function(value, *rest).sum())(value).any()


@pytest.mark.parametrize(
    "mode",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.utils.flop_counter.FlopCounterMode(display=False),
    ],
    ids=["inference", "autocast", "dispatch mode"],
)
def test_the_first_use_may_be_in_any_mode(load, mode):
    import_module("torch.utils.flop_counter")
    function, expected = load(), deform_compat.deform_attention(*usual())
    deform_compat.patch(fast=True)
    random_state = torch.get_rng_state()
    with mode(), ran_on(fast_backend(CALL)):
        assert_same_bits(function(*usual()), expected)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_first_use_may_be_in_a_checkpoint(load):
    function, call = load(), as_leaves(CALL)
    deform_compat.patch(fast=True)
    with ran_on(fast_backend(CALL), 2):
        checkpoint(function, *usual(call), use_reentrant=False).square().sum().backward()
    assert call.locations.grad.any()


def test_under_autocast_the_result_has_the_originals_dtype(load):
    function, call = load(), CALL._replace(value=CALL.value.bfloat16())
    results = []
    for scope in (nullcontext(), deform_compat.patched(fast=True)):
        with scope, torch.autocast("cpu", torch.bfloat16):
            results.append(function(*usual(call)))
            counted = deform_compat.stats()
    assert counted == {fast_backend(CALL): 1}
    torch.testing.assert_close(results[1], results[0], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("kind", ["usual", "with_points"])
def test_a_batch_norm_right_before_it_gets_the_right_gradient(load, kind):
    """As in D-FINE. For one image, torch's own backward is wrong if the channels come last."""
    function, call, norm = load(COPIES[kind]), random_attention(batch=1), torch.nn.BatchNorm2d(8)
    maps = [torch.randn(1, 8, *level, requires_grad=True) for level in LEVELS]
    normed = [norm(level) for level in maps]
    value = torch.cat([level.flatten(2).transpose(1, 2) for level in normed], dim=1)
    deform_compat.patch(fast=True)
    with ran_on(fast_backend(call)):
        output = function(*FORMS[kind][0](call._replace(value=value.reshape(1, -1, 2, 4))))
    *grads, bias = torch.autograd.grad(output.square().sum(), [*normed, norm.bias])
    torch.testing.assert_close(
        bias, sum(grad.sum((0, 2, 3)) for grad in grads), rtol=1e-4, atol=1e-4
    )


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, value, locations, weights):
        return self.function(value, LEVELS, locations, weights, [4, 4, 4])


TENSORS = (CALL.value, CALL.locations, CALL.weights)


@pytest.fixture(autouse=True)
def _forget_dynamos_imports():
    """It keeps modules in this one's globals by name, and each test loads new ones."""
    for name in [name for name in globals() if name.startswith("__import_my_net")]:
        del globals()[name]


@pytest.mark.parametrize(
    "capture",
    [
        lambda model: torch.export.export(model, TENSORS).graph,
        pytest.param(lambda model: torch.jit.trace(model, TENSORS).graph, marks=needs_jit),
        pytest.param(lambda model: torch.jit.script(model.function).inlined_graph, marks=needs_jit),
    ],
    ids=["export", "trace", "script"],
)
def test_an_exported_graph_holds_the_original(load, capture):
    deform_compat.patch(fast=True)
    graph = str(capture(Model(load(COPIES["with_points"]))))
    assert "grid_sample" in graph or torch.__version__ < "2.2"  # whose export decomposes it
    assert "ops.deform_compat" not in graph


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its torch.compile cannot trace the adapter")
@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_compiled_graph_holds_ours_from_the_first_use_until_unpatch(load, compiled_first):
    model = Model(load(COPIES["with_points"]))
    expected, compiled = model(*TENSORS), torch.compile(model, backend="eager", fullgraph=True)
    if compiled_first:
        if "2.8" <= torch.__version__ < "2.13":
            pytest.skip(
                "its torch.compile does not notice new code, and keeps the original's graph"
            )
        compiled(*TENSORS)
    with deform_compat.patched(fast=True), ran_on(fast_backend(CALL)):
        torch.testing.assert_close(compiled(*TENSORS), expected)
    with left_alone():
        assert_same_bits(compiled(*TENSORS), expected)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its torch.compile cannot trace the adapter")
def test_a_compiled_backward_of_one_image(load):
    model, call = Model(load(COPIES["with_points"])), as_leaves(random_attention(batch=1))
    tensors = (call.value, call.locations, call.weights)
    expected = torch.autograd.grad(model(*tensors).square().sum(), tensors)
    deform_compat.patch(fast=True)
    with ran_on(fast_backend(call)):
        output = torch.compile(model, backend="aot_eager", fullgraph=True)(*tensors)
    found = torch.autograd.grad(output.square().sum(), tensors)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_the_real_mmcv(ops):
    deform_compat.patch(fast=True, extensions=True)
    function = ops.multi_scale_deform_attn.multi_scale_deformable_attn_pytorch
    assert_agrees(lambda call: function(*FORMS["usual"][1](call)), CALL)


def test_from_the_variable_with_no_torchvision(plant, tmp_path):
    name = plant_attention(plant, COPIES["usual"])
    plant("sitecustomize.py", f"import site; site.addsitedir({str(ROOT)!r})")
    path = os.pathsep.join([str(tmp_path), str(ROOT)])
    code = f"""
        from {name} import multi_scale_deformable_attn_pytorch, torch
        ones = torch.ones(1, 1, 1, 1, 1, 2)
        multi_scale_deformable_attn_pytorch(ones[0, 0], [(1, 1)], ones, ones[..., 0])
        import sys, deform_compat
        print(deform_compat.stats(), "torchvision" in sys.modules)
    """
    result = run_code(code, env={"DEFORM_COMPAT": "fast,backend=portable", "PYTHONPATH": path})
    assert result.stdout.strip() == "{'portable': 1} False"


def test_a_vectorised_jacobian_of_one_image_behind_a_norm(load):
    function, call = load(), random_attention(batch=1, queries=2)

    def model(maps):
        normed = torch.nn.functional.instance_norm(maps)
        if not deform_compat.is_patched():
            normed.register_hook(torch.Tensor.contiguous)  # the stand-in falls into torch's trap
        value = normed.flatten(2).transpose(1, 2).reshape(call.value.shape)
        return function(*usual(call._replace(value=value)))

    jacobian, maps = torch.autograd.functional.jacobian, torch.randn(1, 8, 1, 89)
    expected = jacobian(model, maps)
    deform_compat.patch(fast=True)
    with ran_on(fast_backend(call)):
        torch.testing.assert_close(jacobian(model, maps, vectorize=True), expected)


def test_checkpoints_are_recomputed_as_they_ran_whatever_is_switched_since(load):
    function, call = load(), as_leaves(CALL)
    code = function.__code__
    expected = torch.autograd.grad(function(*usual(call)).sin().sum(), call.value)

    def forward():
        return checkpoint(lambda: function(*usual(call)).sin(), use_reentrant=False).sum()

    def assert_recomputed(loss, calls):
        before = sum(deform_compat.stats().values())
        torch.testing.assert_close(
            torch.autograd.grad(loss, call.value, retain_graph=True), expected
        )
        assert sum(deform_compat.stats().values()) - before == calls

    before = forward()
    with deform_compat.patched(fast=True):
        inside = forward()
        assert_recomputed(before, 0)
        with deform_compat.patched(fast=True, backend="native"):
            forced = forward()
        assert_recomputed(forced, 0)
    with left_alone():
        after = forward()
    assert_recomputed(inside, 1)
    assert_recomputed(before, 0)
    assert_recomputed(after, 0)
    (before + inside + after).backward()
    del inside
    assert function.__code__ is code


def test_one_proof_serves_every_size_for_the_life_of_the_process(load, monkeypatch):
    function = load()
    prove = Mock(wraps=verdict.prove)
    monkeypatch.setattr(verdict, "prove", prove)
    for size in (1, 2, 3):
        levels = [(size, 5), (2, size), (3, 3)]
        call = random_attention(batch=size, queries=size, heads=size, depth=size, levels=levels)
        with deform_compat.patched(fast=True):
            assert_agrees(lambda c: function(*FORMS["usual"][1](c)), call)
    assert prove.call_count == 1


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its torch.compile cannot trace the adapter")
@pytest.mark.parametrize("kind", ["usual", "either", "rfdetr", "method"])
def test_one_compiled_graph_serves_every_size(load, kind):
    function, counter = load(COPIES[kind]), CompileCounter()
    deform_compat.patch(fast=True)
    torch._dynamo.reset()
    compiled = torch.compile(lambda *x: function(*x), backend=counter, fullgraph=True, dynamic=True)
    for batch, queries in ((5, 13), (6, 17)):
        call = random_attention(batch=batch, queries=queries)
        arguments = FORMS[kind][-1](call)
        with ran_on(fast_backend(call)):
            found = compiled(*arguments)
        torch.testing.assert_close(found, deform_compat.deform_attention(*usual(call)))
    assert counter.frame_count == 1
