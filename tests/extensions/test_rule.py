"""An extension is known by the names that its sources bind."""

import importlib.util
import pickle
import shutil
import sys
import sysconfig
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
import torch

import deform_compat
from deform_compat.extensions.sources import tree
from deform_compat.operators.conv.samples import random_conv
from deform_compat.report import findings
from deform_compat.settings import state
from tests.extensions.helpers import assert_close_to_reference, fast_backend, window_scalars
from tests.extensions.trees import binding
from tests.support.calls import ran_on
from tests.support.processes import run_program, run_python

DCN_V2 = binding("dcn_v2_forward", "dcn_v2_backward")
LIBRARY = EXTENSION_SUFFIXES[0]
ON = {"DEFORM_COMPAT": "extensions"}


@pytest.fixture(autouse=True)
def extensions_on(supplied, monkeypatch):
    monkeypatch.setattr(state, "findings", {})


@pytest.fixture
def kit(plant):
    """A project with a deformable extension, and a sibling that we know nothing of."""
    plant("kit/__init__.py")
    plant("kit/dcn/src/vision.cpp", DCN_V2)
    plant("kit/sort/src/sort_cuda.cpp", binding("order"))
    return plant


def assert_convolves(dcn_v2_forward):
    call = random_conv()
    tensors = (call.input, call.weight, call.bias, call.offset, call.mask)
    with ran_on(fast_backend(call)):
        output = dcn_v2_forward(*tensors, *window_scalars(call), call.offset_groups)
    assert_close_to_reference(call, output, None, ())


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("mono/csrc/vision.cpp", "from mono import _ext as ext"),
        ("mono/layers/csrc/vision.cu", "import mono._C as ext"),
        ("mono/src/dcn_api.cc", "from . import dcn_cuda as ext"),
        ("mono/src/fast.cpp", "from . import fast as ext"),
        ("mono/src/bind.cpp", "from . import any_name as ext; ext.dcn_v2_forward"),
        ("mono/src/bind.cpp", "import at_the_top as ext; ext.dcn_v2_forward"),
        ("src/bind.cpp", "from mono import ext; ext.dcn_v2_forward"),
        ("csrc/bind.cpp", "from . import _C as ext"),
    ],
)
def test_an_unbuilt_extension_is_supplied_whatever_its_name_and_package(plant, source, line):
    plant("mono/__init__.py")
    plant("setup.py")
    plant(source, DCN_V2)
    ext = import_module(plant("mono/layer.py", line)).ext
    try:
        assert_convolves(ext.dcn_v2_forward)
        assert pickle.loads(pickle.dumps(ext.dcn_v2_forward)) is ext.dcn_v2_forward
        assert not hasattr(ext, "dcnv3_forward")  # Its sources do not bind that.
    finally:
        sys.modules.pop("at_the_top", None)


def test_a_source_may_name_its_module_and_leave_the_binding_to_others(plant):
    plant("mono/src/main.cpp", binding(module="kernels"))
    plant("mono/src/dcn/bind.h", 'void init(py::module &m) { m.def("dcn_v2_forward", &f); }')
    assert_convolves(import_module("mono.kernels").dcn_v2_forward)


@pytest.mark.parametrize(
    "line",
    [
        "from . import _version",
        "from .version import __version__",
        "from . import other_cuda",
        "from . import _C; _C.another_function",
        "import apex; apex.amp; dcn_v2_forward",
    ],
)
def test_any_other_missing_module_of_that_project_stays_missing(plant, line):
    plant("mono/csrc/vision.cpp", DCN_V2)
    with pytest.raises(ImportError):
        import_module(plant("mono/__init__.py", line))


@pytest.mark.parametrize("line", ["import scan_cuda as it", "from . import helpers as it"])
def test_a_common_name_such_as_forward_is_no_ground(kit, line):
    kit("kit/blur/src/blur_cuda.cpp", binding("forward"))
    with pytest.raises(ImportError):
        import_module(kit("kit/layer.py", f"{line}; it.forward"))


def test_another_packages_sources_are_not_borrowed(kit):
    kit("setup.py")
    kit("kit/dcn/__init__.py")
    with pytest.raises(ImportError):
        import_module(kit("other/__init__.py", "from . import _C"))


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_package_under_src(plant, tmp_path, monkeypatch, is_linked):
    plant("clone/setup.py")
    plant("clone/csrc/vision.cpp", DCN_V2)
    plant("clone/src/mono/__init__.py", "from . import _C")
    plant("mono.txt")  # The fixture forgets the modules of each top-level name that it has planted.
    if not is_linked:
        monkeypatch.syspath_prepend(tmp_path / "clone" / "src")
    elif sys.platform == "win32":
        pytest.skip("needs a link")
    else:
        (tmp_path / "mono").symlink_to(tmp_path / "clone" / "src" / "mono")
    assert_convolves(import_module("mono")._C.dcn_v2_forward)


def test_two_sources_that_fit_equally_are_no_ground_for_a_guess(plant):
    plant("mono/one/vision.cpp", DCN_V2)
    plant("mono/two/vision.cpp", binding("dcnv3_forward"))
    with pytest.raises(ModuleNotFoundError):
        import_module("mono._C")


def test_it_is_opt_in_and_undone(kit):
    deform_compat.patch(extensions=False)
    assert importlib.util.find_spec("kit.dcn._ext") is None
    with deform_compat.patched(extensions=True):
        assert importlib.util.find_spec("kit.dcn._ext") is not None
    with pytest.raises(ModuleNotFoundError):
        import_module("kit.sort.sort_cuda")


def test_a_finder_that_joins_later_comes_first(kit, monkeypatch, tmp_path):
    kit("elsewhere.py", "theirs = True")

    class Finder:
        def find_spec(self, name, path, target=None):
            if name == "kit.dcn._ext":
                return importlib.util.spec_from_file_location(name, tmp_path / "elsewhere.py")

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Finder()])
    assert import_module("kit.dcn._ext").theirs


@pytest.mark.parametrize(
    "text",
    [
        "from .sort_cuda import order",
        "from .sort_cuda import *",
        "try: from .sort_cuda import order\nexcept ImportError: raise OSError('build it')",
        "try: from .sort_cuda import order\nexcept ImportError: exit('build it')",
        "try: from .sort_cuda import order\nexcept KeyError: pass",
        "try: import absent\nexcept ImportError: from .sort_cuda import order",
    ],
)
def test_a_sibling_imports_and_names_the_module_to_build_when_called(kit, text):
    order = import_module(kit("kit/sort/__init__.py", text)).order
    with pytest.raises(NotImplementedError, match=r"operator order .* build kit\.sort\.sort_cuda"):
        order([2, 1])


@pytest.mark.parametrize(
    "text",
    [
        "try: from .sort_cuda import order\nexcept ImportError: pass",
        "try: from .inner import order\nexcept: pass",
        "try: from .sort_cuda import order\nexcept (OSError, ModuleNotFoundError): pass",
        "def load(): from .inner import order; return order\n"
        "try: order = load()\nexcept Exception: pass",
        "ERRORS = (OSError, ImportError)\ntry: from .sort_cuda import order\nexcept ERRORS: pass",
        "from beside import order",
        "import pytest\ntry: pytest.importorskip('kit.sort.sort_cuda')\n"
        "except pytest.skip.Exception: pass",
        "from . import lazy\norder = getattr(lazy, 'order', sorted)",
        "import contextlib\nwith contextlib.suppress(ImportError): from .sort_cuda import order",
        "import importlib.util\n"
        "if importlib.util.find_spec('kit.sort.sort_cuda'): from .sort_cuda import order",
    ],
)
def test_a_project_that_copes_without_a_sibling_keeps_its_own_way(kit, text):
    kit("kit/sort/inner.py", "from .sort_cuda import order")
    kit("beside.py", "try: from kit.sort.inner import order\nexcept ImportError: order = sorted")
    lazy = """
    def __getattr__(name):
        try: from .sort_cuda import order
        except ImportError: raise AttributeError(name)
        return order
    """
    kit("kit/sort/lazy.py", lazy)
    assert import_module(kit("kit/sort/__init__.py", f"order = sorted\n{text}")).order is sorted
    (note,) = state.findings["kit.sort.sort_cuda"]
    assert note.startswith("left: the project copes without it")


def test_a_project_with_no_deformable_extension_fails_as_without_us(kit):
    kit("other/src/speedups.cpp", binding("parse"))
    kit("other/csrc/vision.cpp", binding("nms", "roi_align_forward"))
    for name in ("other.speedups", "other._C"):
        with pytest.raises(ModuleNotFoundError, match=name):
            import_module(name)
    assert state.findings == {}


@pytest.mark.parametrize("their_own", [[], ["their_own"]])
def test_a_try_gets_a_deformable_extension_only_if_we_have_all_of_it(plant, their_own):
    plant("mono/csrc/vision.cpp", binding("dcn_v2_forward", *their_own))
    text = "try: from . import _C\nexcept ImportError: _C = None"
    assert (import_module(plant("mono/__init__.py", text))._C is None) == bool(their_own)


def test_no_source_is_read_until_an_import_fails_and_then_only_once(kit, monkeypatch):
    searched = []
    sources_in = tree.sources_in
    monkeypatch.setattr(tree, "sources_in", lambda at: searched.append(at.name) or sources_in(at))
    text = "try: import absent\nexcept ImportError: pass\nfrom . import plain_ext"
    kit("kit/plain_ext.py")
    import_module(kit("kit/layer.py", text))
    assert searched == []
    for _ in range(3):
        assert importlib.util.find_spec("kit.absent") is None
    assert searched == ["kit"]


def test_a_listed_extension_gets_the_other_names_of_its_sources_too(plant):
    plant("ops/src/deform_conv_ext.cpp", binding("deform_conv_forward", "their_own"))
    ext = import_module("ops.deform_conv_ext")
    assert callable(ext.deform_conv_forward_cuda)
    with pytest.raises(NotImplementedError, match=r"build ops\.deform_conv_ext"):
        ext.their_own()


@pytest.mark.parametrize("has_sources", [True, False])
def test_a_library_that_does_not_load_is_known_by_its_names(plant, has_sources):
    plant(f"mono/_C{LIBRARY}", "not a library" if has_sources else "\0dcn_v2_forward\0")
    plant("mono/csrc/vision.cpp", DCN_V2 if has_sources else "")
    with pytest.warns(RuntimeWarning, match=r"mono\._C at .* failed to load"):
        assert_convolves(import_module("mono._C").dcn_v2_forward)


@pytest.mark.filterwarnings("error")
def test_an_unrelated_library_keeps_its_error(plant):
    plant(f"other/_C{LIBRARY}", "\0attention_forward\0")
    with pytest.raises(ImportError, match="_C"):
        import_module("other._C")
    assert "other._C" not in sys.modules


REFUSING_BUILD = """
#include <Python.h>
static PyObject *refuse(PyObject *self, PyObject *arguments) {
  return PyErr_Format(PyExc_RuntimeError, "Not implemented on the CPU");
}
static PyMethodDef functions[] = {
  {"dcn_v2_forward", refuse, METH_VARARGS}, {"deform_conv3d_forward", refuse, METH_VARARGS}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C", 0, -1, functions};
PyMODINIT_FUNC PyInit__C(void) { return PyModule_Create(&module); }
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc on Linux")
def test_we_take_the_calls_that_a_real_build_of_any_package_refuses(plant, tmp_path):
    plant("built/real.c", REFUSING_BUILD)
    headers = f"-I{sysconfig.get_paths()['include']}"
    run_program("cc", "-shared", "-fPIC", headers, "real.c", "-o", "_C.so", cwd=tmp_path / "built")
    ext = import_module("built._C")
    assert_convolves(ext.dcn_v2_forward)
    with pytest.raises(RuntimeError, match="Not implemented on the CPU"):
        ext.deform_conv3d_forward(torch.ones(1))
    deform_compat.unpatch()
    with pytest.raises(RuntimeError, match="Not implemented on the CPU"):
        ext.dcn_v2_forward(torch.ones(1))


def test_the_report_says_what_was_supplied_from_where_and_without_what(kit, tmp_path):
    import_module("kit.dcn._ext")
    import_module("kit.sort.sort_cuda")
    dcn = tmp_path / "kit" / "dcn" / "src" / "vision.cpp"
    sort = tmp_path / "kit" / "sort" / "src" / "sort_cuda.cpp"
    assert set(findings.lines(state.settings)) >= {
        f"kit.dcn._ext: supplied from {dcn}, with all its functions",
        f"kit.sort.sort_cuda: supplied from {sort}, without order",
    }


def test_info_says_the_same_of_the_current_folder(kit, tmp_path, monkeypatch):
    from deform_compat.cli import info

    monkeypatch.chdir(tmp_path)
    deformable, sibling = [line for line in info._extensions() if line.startswith("By its sources")]
    assert "a deformable extension from" in deformable
    assert deformable.endswith("vision.cpp, with all its functions")
    assert sibling.endswith("sort_cuda.cpp, without order")
    monkeypatch.chdir(tmp_path / "kit" / "sort")
    assert any(line.startswith("By their sources: none") for line in info._extensions())


def test_the_report_of_a_failed_import_names_the_setting():
    crash = ImportError("cannot import name '_C' from 'fcos_core'", name="fcos_core")
    assert findings.after_a_crash(state.Settings(), crash)[0].startswith(
        "Try `extensions`, which supplies _C"
    )


def test_the_auto_patch_wakes_for_an_extension_that_comes_before_torch(kit, tmp_path):
    code = "from kit.dcn import _C; print(_C.dcn_v2_forward.__module__)"
    done = run_python("-c", f"import deform_compat.auto; {code}", cwd=tmp_path, env=ON)
    assert done.stdout.strip() == "kit.dcn._C"
