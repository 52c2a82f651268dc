"""When a module is supplied, and when it is left alone."""

import importlib
import importlib.metadata
import importlib.util
import shutil
import sys
import sysconfig
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, SourceFileLoader

import pytest

import deform_compat
from deform_compat.extensions import finder
from tests.support.processes import run_code, run_program

NAMES = ["dcn_v2", "_ext", "DCNv3", "DCNv4"]
LIBRARY = EXTENSION_SUFFIXES[0]


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """Starts with none of the modules imported, and gives a way to put files on the path."""

    def take_out():
        names = [name for name in sys.modules if name.split(".")[0] in (*NAMES, "mmcv")]
        return {name: sys.modules.pop(name) for name in names}

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        return tmp_path / name

    earlier = take_out()
    monkeypatch.syspath_prepend(tmp_path)
    yield write
    take_out()
    sys.modules.update(earlier)


@pytest.mark.parametrize("name", NAMES)
def test_only_while_extensions_are_on(name):
    deform_compat.patch()
    assert importlib.util.find_spec(name) is None
    assert finder.status()[name] == "supplied with extensions on"
    with deform_compat.patched(extensions=True):
        spec = importlib.util.find_spec(name)
        assert (spec.name, type(spec.loader)) == (name, SourceFileLoader)
        assert finder.status()[name] == "supplied"
        assert name not in sys.modules
    assert importlib.util.find_spec(name) is None
    deform_compat.patch(extensions=True)
    deform_compat.patch(extensions=True)
    deform_compat.unpatch()
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)


def test_mmcv_itself_is_never_supplied(supplied, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert "mmcv-lite is not installed" in finder.status()["mmcv._ext"]
    with pytest.raises(ModuleNotFoundError, match="'mmcv'"):
        supplied("mmcv._ext")


@pytest.mark.parametrize("name", [*NAMES, "mmcv._ext"])
def test_a_working_module_wins(supplied, install, name):
    install("mmcv/__init__.py")
    path = install(name.replace(".", "/") + ".py", "real = True")
    assert importlib.util.find_spec(name).loader.get_source(name) == "real = True"
    module = supplied(name)
    assert module.real is True
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader
    assert str(path) in finder.status()[name]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc on Linux")
def test_a_working_library_wins(supplied, install):
    source = install(
        "real.c",
        "#include <Python.h>\n"
        'static PyModuleDef module = {PyModuleDef_HEAD_INIT, "DCNv3", "the real one", -1};\n'
        "PyMODINIT_FUNC PyInit_DCNv3(void) { return PyModule_Create(&module); }\n",
    )
    headers, library = sysconfig.get_paths()["include"], install(f"DCNv3{LIBRARY}")
    run_program("cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", library)
    module = supplied("DCNv3")
    assert (module.__doc__, type(module.__loader__)) == ("the real one", ExtensionFileLoader)
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("DCNv3")


@pytest.mark.parametrize(
    ("name", "function"),
    [("mmcv._ext", "deform_conv_forward"), ("_ext", "dcn_v2_forward"), ("DCNv3", "dcnv3_forward")],
)
def test_a_library_that_fails_to_load_is_replaced(supplied, install, name, function):
    install("mmcv/__init__.py")
    install(name.replace(".", "/") + LIBRARY, f"not a library, though it holds {function}")
    assert "if that fails to load" in finder.status()[name]
    with pytest.warns(RuntimeWarning, match=f"{name} at .* failed to load") as caught:
        module = supplied(name)
    assert len(caught) == 1
    assert getattr(module, function).__module__ == name
    assert importlib.util.find_spec(name).loader is module.__loader__
    assert finder.status()[name] == "supplied"


@pytest.mark.parametrize("error", ["OSError", "RuntimeError", "AssertionError"])
def test_a_package_that_fails_half_way_is_replaced_whole(supplied, install, error):
    install("DCNv4/__init__.py", f"stale = 1\nfrom . import functions\nraise {error}('no CUDA')")
    install("DCNv4/functions.py")
    with pytest.warns(RuntimeWarning, match="no CUDA"):
        package = supplied("DCNv4")
    assert not hasattr(package, "stale")
    assert supplied("DCNv4.functions").DCNv4Function is package.DCNv4Function


@pytest.mark.filterwarnings("error:deform_compat")
def test_removing_a_build_for_another_torch_ends_the_warning(supplied, install):
    broken = install("DCNv3.py", "raise ImportError('DCNv3.so: undefined symbol: _ZN2at4_ops')")
    with pytest.warns(RuntimeWarning, match="undefined symbol.*a stand-in takes its place"):
        assert callable(supplied("DCNv3").dcnv3_forward)
    broken.unlink()
    del sys.modules["DCNv3"]
    importlib.invalidate_caches()
    assert callable(supplied("DCNv3").dcnv3_forward)


def test_a_mistake_in_the_users_own_file_is_not_hidden(supplied, install):
    install("dcn_v2.py", "misspelt")
    with pytest.raises(NameError):
        supplied("dcn_v2")


def test_upstreams_own_python_gets_only_its_compiled_half(supplied, install):
    install("DCNv4/__init__.py", "from DCNv4 import ext\nreal = True")
    install("dcn_v2.py", "import _ext as backend")
    assert supplied("DCNv4").real
    assert callable(supplied("DCNv4").ext.dcnv4_forward)
    assert callable(supplied("dcn_v2").backend.dcn_v2_forward)


def test_a_clone_on_the_path_is_not_an_extension(supplied, install):
    install("DCNv4/classification/config.py", "found = True")
    assert supplied("DCNv4").DCNv4.__module__ == "DCNv4.modules.dcnv4"
    assert supplied("DCNv4.classification.config").found


@pytest.mark.parametrize("files", [["_ext/__init__.py", "_ext/own.py"], ["_ext/own.py"]])
def test_a_users_own_ext_package_is_left_alone(supplied, install, files):
    for name in files:
        install(name, "mine = True")
    assert supplied("_ext.own").mine
    assert not hasattr(supplied("_ext"), "dcn_v2_forward")
    assert finder.status()["_ext"].startswith("not supplied")
    assert supplied("dcn_v2").DCN


@pytest.mark.parametrize("file", ["_ext.py", "_ext/__init__.py", f"_ext{LIBRARY}"])
def test_a_users_own_broken_ext_keeps_its_error(supplied, install, file):
    install(file, "import absent_module")
    with pytest.raises(ImportError):
        supplied("_ext")


def test_dcnv3s_version_through_importlib(supplied, install):
    assert importlib.metadata.version("DCNv3") == "1.1"
    assert "DCNv3" not in [d.metadata["Name"] for d in importlib.metadata.distributions()]
    deform_compat.unpatch()
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("DCNv3")
    deform_compat.patch(extensions=True)
    install("DCNv3-1.0.dist-info/METADATA", "Name: DCNv3\nVersion: 1.0\n")
    assert importlib.metadata.version("DCNv3") == "1.0"


@pytest.mark.filterwarnings("ignore:pkg_resources is deprecated")
@pytest.mark.parametrize("broken", [False, True])
def test_dcnv3s_version_through_pkg_resources(install, monkeypatch, broken, recwarn):
    """Recent setuptools has dropped it, but pip carries a copy."""
    real = pytest.importorskip("pip._vendor.pkg_resources")
    monkeypatch.setattr(real.working_set, "by_key", dict(real.working_set.by_key))
    monkeypatch.setitem(sys.modules, "pkg_resources", real)
    if broken:
        install(f"DCNv3{LIBRARY}")
    with deform_compat.patched(extensions=True):
        assert ("dcnv3" in real.working_set.by_key) != broken
    assert "dcnv3" not in real.working_set.by_key
    path = list(sys.path)
    with deform_compat.patched(extensions=True):
        importlib.import_module("DCNv3")
    assert float(real.get_distribution("DCNv3").version) == 1.1
    assert sys.path == path


def test_arming_imports_nothing_heavy():
    run_code(
        """
        # As torch is about to.
        import contextlib, functools, importlib.machinery, importlib.util, sys, typing
        before = set(sys.modules)
        from deform_compat.extensions import finder
        finder.arm()
        assert {name.split(".")[0] for name in set(sys.modules) - before} <= {"deform_compat"}
        """
    )
