"""Programs that we have nothing to offer, or only a little, run as they do without us."""

import gc
import pickle
import sys
import weakref
from importlib import import_module
from typing import Generic, TypeVar

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn.utils.parametrizations import weight_norm

import deform_compat
from tests.extensions.conftest import plant as plant
from tests.rebinding.editable import as_the_script, attention_copy
from tests.rebinding.helpers import left_alone, usual
from tests.support.calls import assert_same_bits, ran_on
from tests.support.processes import run_code

pytestmark = pytest.mark.filterwarnings("error:deform_compat")


@pytest.fixture(autouse=True)
def _patched():
    deform_compat.patch(fast=True, extensions=True)


def test_discarded_layers_and_their_classes_are_freed():
    def new_class():
        return type("Layer", (nn.Module,), {"forward": lambda self, x: x})

    layers = [weight_norm(nn.Linear(8, 8)) for _ in range(10)] + [new_class()()]
    nn.Sequential(*layers)
    references = [weakref.ref(value) for layer in layers for value in (layer, type(layer))]
    del layers
    gc.collect()
    assert [reference() for reference in references] == [None] * 22


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_model_compiles_as_often_as_it_does_without_us(fullgraph):
    def compilations():
        torch._dynamo.reset()
        layers = nn.Sequential(nn.ReLU(), nn.Tanh(), nn.ReLU())
        counter = CompileCounter()

        def forward(x):
            if not fullgraph:  # making a class breaks the graph
                x = type("Inner", (nn.Module,), {"forward": lambda self, x: x})().forward(x + 1)
            return layers[:2](x)

        compiled = torch.compile(forward, backend=counter, fullgraph=fullgraph)
        for _ in range(3):
            compiled(torch.ones(2))
            weight_norm(nn.Linear(1, 1))  # it makes a class
        return counter.frame_count

    with_us = compilations()
    deform_compat.unpatch()
    assert with_us == compilations()


def test_nothing_is_hooked_to_a_layer_and_the_undo_is_whole():
    assert not nn.modules.module._global_module_registration_hooks
    deform_compat.unpatch()
    assert "__init_subclass__" not in {*vars(nn.Module), *vars(torch.autograd.Function)}


def test_other_base_classes_still_see_their_subclasses():
    class Registered:
        def __init_subclass__(cls, name, **options):
            super().__init_subclass__(**options)
            cls.name = name

    class Layer(nn.Module, Registered, Generic[TypeVar("T")], name="mine"):
        def forward(self): ...

    assert (Layer.name, len(Layer.__parameters__)) == ("mine", 1)


class _Unhashable(type):
    __hash__ = None


@pytest.mark.parametrize(
    ("metaclass", "attributes"),
    [(_Unhashable, {}), (type, {"__module__": None}), (type, {"forward": None})],
    ids=["unhashable", "no module", "no function"],
)
def test_an_unusual_layer_class(metaclass, attributes):
    kind = metaclass("Layer", (nn.Module,), {"forward": lambda self: 0, **attributes})
    assert len(nn.Sequential(kind())) == 1


def test_a_finder_whose_target_has_no_default(plant, monkeypatch):
    class Finder:
        def find_spec(self, name, path, target):
            asked.append(name)

    asked = []
    monkeypatch.setattr(sys, "meta_path", [Finder(), *sys.meta_path])
    import_module(plant("net.py", attention_copy()))
    import_module(plant("user.py", "import deform_conv_cuda"))
    assert "net" in asked


@pytest.mark.parametrize(
    ("file", "text", "error"),
    [
        ("zoo/DCNv2/__init__.py", "import absent", ModuleNotFoundError),
        ("zoo/DCNv2/__init__.py", "raise RuntimeError", RuntimeError),
        ("zoo/DCNv2/dcn_v2.py", "import absent  # the Deep & Cross Network", ModuleNotFoundError),
        ("DCNv3/__init__.py", "import absent", ModuleNotFoundError),
    ],
)
def test_an_unrelated_package_with_an_extensions_name_keeps_its_error(plant, file, text, error):
    with pytest.raises(error):
        import_module(plant(file, text))


SCRIPT = (
    attention_copy(top="def tidy(x): return x", after="out = tidy(out)")
    + """
class Net(nn.Module):
    def forward(self, *arguments):
        return ms_deform_attn_core_pytorch(*arguments)
"""
)


def test_a_scripts_copy_runs_in_a_joblib_worker():
    joblib = pytest.importorskip("joblib", reason="joblib is not installed")
    with as_the_script(SCRIPT) as script:
        with ran_on("cpu"):
            expected = script.Net()(*usual())
        try:
            (found,) = joblib.Parallel(2)([joblib.delayed(script.Net())(*usual())])
        finally:
            joblib.externals.loky.get_reusable_executor().shutdown()
    torch.testing.assert_close(found, expected)


@pytest.fixture
def cloudpickle():
    return pytest.importorskip("cloudpickle", reason="cloudpickle is not installed")


def test_it_runs_where_this_package_is_missing(cloudpickle, tmp_path):
    with as_the_script(SCRIPT) as script:
        sent = cloudpickle.dumps((script.Net(), usual(), script.Net()(*usual())))
    (tmp_path / "sent").write_bytes(sent)
    code = """
        import pickle, sys, torch
        sys.modules["deform_compat"] = None
        model, arguments, expected = pickle.load(open("sent", "rb"))
        torch.testing.assert_close(model(*arguments), expected)
    """
    run_code(code, cwd=tmp_path)


def test_what_arrives_by_value_runs_on_its_own_globals(cloudpickle):
    with as_the_script(SCRIPT) as script:
        arrived = pickle.loads(cloudpickle.dumps(script.attend))
        deform_compat.unpatch()
        expected = script.attend(*usual())
        deform_compat.patch(fast=True)
        arrived.__globals__["tidy"] = torch.neg
        with left_alone():
            assert_same_bits(arrived(*usual()), -expected)
