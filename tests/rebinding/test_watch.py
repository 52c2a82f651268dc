"""Finding code in modules that no table names, and leaving all the others as they are."""

import importlib.util
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

import pytest
import torch

import deform_compat
from deform_compat.report import findings
from deform_compat.settings import state
from tests.extensions.helpers import fast_backend
from tests.extensions.trees import COPIES, plant_attention, source_of
from tests.rebinding.editable import attention_copy
from tests.rebinding.helpers import CALL, FORMS, left_alone, usual
from tests.support.calls import ran_on

WITNESS = """
import sys
seen = type(__loader__), type(__spec__), [f.f_code.co_name for f in map(sys._getframe, (3, 4))]
"""


def test_an_unrelated_module_loads_as_it_would_without_us(plant):
    expected = import_module(plant("before.py", WITNESS)).seen
    deform_compat.patch(fast=True, extensions=True)
    name = plant("after.py", WITNESS + "reformatted = 'deformed'")
    assert type(importlib.util.find_spec(name).loader) is SourceFileLoader
    assert import_module(name).seen == expected


def test_a_related_module_keeps_its_loader_and_spec_too(plant):
    deform_compat.patch(fast=True)
    module = import_module(plant_attention(plant, COPIES["usual"]))
    assert (type(module.__loader__), type(module.__spec__)) == (SourceFileLoader, ModuleSpec)


def test_a_lazy_module_is_not_woken(monkeypatch):
    asked = []

    class Lazy(ModuleType):
        def __getattribute__(self, name):
            asked.append(name)
            return super().__getattribute__(name)

    deform_compat.patch()
    monkeypatch.setitem(sys.modules, "sleeper", Lazy("sleeper"))
    monkeypatch.setitem(sys.modules, "not_a_module", object())
    deform_compat.patch(fast=True, extensions=True)
    findings.lines(state.settings)
    assert asked == []


@pytest.mark.parametrize("kind", ["usual", "method"])
def test_code_that_is_never_imported_is_seen_when_it_defines_a_layer(kind):
    deform_compat.patch(fast=True)
    notebook, copy = {"__name__": "notebook"}, COPIES[kind]
    layer = "class Net(nn.Module):\n    def forward(self): ..." if kind == "usual" else ""
    exec(source_of(copy) + layer, notebook)
    function = notebook.get(copy.function) or notebook["MultiScaleDeformableAttention"]()
    with ran_on(fast_backend(CALL)):
        function(*FORMS[kind][0](CALL))


def test_a_scripts_copy_is_seen_at_the_next_patch(monkeypatch):
    monkeypatch.setattr(state, "findings", {})
    monkeypatch.setitem(sys.modules, "__main__", script := ModuleType("__main__"))
    deform_compat.patch(fast=True)
    exec(source_of(COPIES["usual"]), vars(script))
    assert "Call `patch()` after it is defined" in str(findings.lines(state.settings))
    deform_compat.patch(fast=True)
    with ran_on(fast_backend(CALL)):
        script.multi_scale_deformable_attn_pytorch(*usual())


def test_a_module_that_patches_before_it_defines_its_copy(plant):
    edit = ("calls = []", "import deform_compat; deform_compat.patch(fast=True)")
    module = import_module(plant_attention(plant, COPIES["usual"], edit))
    assert type(module.__spec__) is ModuleSpec
    with ran_on(fast_backend(CALL)):
        module.multi_scale_deformable_attn_pytorch(*usual())


def test_the_report_says_what_was_taken_and_why_the_rest_was_left(plant, monkeypatch):
    def load(kind, module, edit=("", "")):
        copy = COPIES[kind]._replace(module=module)
        return getattr(import_module(plant_attention(plant, copy, edit)), copy.function)

    monkeypatch.setattr(state, "findings", {})
    deform_compat.patch(fast=True, extensions=True)
    import_module(plant("user.py", "import MultiScaleDeformableAttention"))
    good, arguments = load("with_points", "good"), FORMS["with_points"][0](CALL)
    good(*arguments)
    with left_alone():
        good(*arguments, "discrete")
        load("usual", "wrong", ("align_corners=False", "align_corners=True"))(*usual())
    load("usual", "other", ("attention_weights):", "attention_weights, *scales):"))
    load("usual", "idle")
    said = {
        line.partition(":")[0].partition(".")[0]: line for line in findings.lines(state.settings)
    }
    assert "left for calls with `method='discrete'`: it uses `round` of a tensor" in said["good"]
    assert said["good"].endswith(": `sampling_locations = sampling_locations.round()`); taken over")
    assert "left: it gives grid_sample other options (line" in said["wrong"]
    assert "left: its parameters are (value," in said["other"]
    assert said["idle"].endswith("never called")
    assert said["MultiScaleDeformableAttention"].endswith(": supplied")


def test_the_report_shows_every_finding(plant, monkeypatch):
    monkeypatch.setattr(state, "findings", {})
    deform_compat.patch(fast=True)
    names = [f"copy_{number}" for number in range(30)]
    for name in names:
        import_module(plant_attention(plant, COPIES["usual"]._replace(module=name)))
    assert set(names) <= {line.partition(".")[0] for line in findings.lines(state.settings)}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({}, {"clamp": True}, "left for calls with `clamp=True`: it uses `clamp` of a tensor"),
        ({}, {"scale": 0.5}, "left: it depends on `scale`"),
        ({"backend": "native"}, {}, "left for some calls: `backend=native` has no attention"),
    ],
)
def test_a_call_that_is_left_names_the_option(
    plant, monkeypatch, is_compiled, settings, options, cause
):
    if is_compiled and torch.__version__ < "2.6" and options:
        cause = "left for some calls: torch.compile before torch 2.6 cannot trace ours"
    monkeypatch.setattr(state, "findings", {})
    deform_compat.patch(fast=True, **settings)
    after = "out = out.clamp(0, 1) if clamp else out if scale == 1 else out * scale"
    text = attention_copy(options=", scale=1.0, clamp=False", after=after)
    function = import_module(plant("my_net.py", text)).attend
    if is_compiled:
        torch._dynamo.reset()
        function = torch.compile(function, backend="eager", fullgraph=True)
    with left_alone():
        function(*usual(), **options)
    (line,) = [line for line in findings.lines(state.settings) if line.startswith("my_net.")]
    assert f": {cause}" in line


def test_arguments_that_we_would_refuse_have_one_note_with_the_reason(plant, monkeypatch):
    monkeypatch.setattr(state, "findings", {})
    deform_compat.patch(fast=True)
    module = import_module(plant_attention(plant, COPIES["usual"]))
    value, *others = usual()
    for copies in (2, 3):
        module.multi_scale_deformable_attn_pytorch(value.repeat(1, copies, 1, 1), *others)
    (line,) = [line for line in findings.lines(state.settings) if line.startswith("my_net.")]
    assert line.count("we would refuse its arguments (RuntimeError: spatial_shapes is") == 1
