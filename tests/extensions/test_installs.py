"""A project's own install, with the real setuptools, pip and compiler."""

import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.extensions.trees import binding
from tests.support.processes import run_program, run_python, slow, with_checkout_on_path

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs c++ on Linux"
)

SETUP = """
import deform_compat.auto, torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension
{guard}
extensions = [{kind}(f"net.{{name}}", [f"src/{{name}}/bind.cpp"]) for name in {names}]
commands = {{"build_ext": BuildExtension}}
setup(name="net", packages=["net"], ext_modules=extensions, cmdclass=commands)
"""
INSISTS = """
if torch.cuda.is_available() and CUDA_HOME is not None: pass
else: raise NotImplementedError("CUDA is required")
"""
KNOWN = binding("dcn_v2_forward", "their_own")
UNKNOWN = binding("parse")
NO_CUDA = {"DEFORM_COMPAT": "extensions", "CUDA_VISIBLE_DEVICES": "", "FORCE_CUDA": None}


def that_builds(source):
    """The preprocessor skips the bindings, so the compiler needs none of torch's headers."""
    return f"#if 0\n{source}#endif\n"


def project(folder, sources, kind="CppExtension", guard=""):
    (folder / "net").mkdir(parents=True)
    (folder / "net" / "__init__.py").touch()
    for name, source in sources.items():
        (folder / "src" / name).mkdir(parents=True)
        (folder / "src" / name / "bind.cpp").write_text(source)
    (folder / "setup.py").write_text(SETUP.format(guard=guard, kind=kind, names=list(sources)))
    return folder


def build(folder, **variables):
    arguments = ("setup.py", "build", "--build-lib=lib")
    return run_python(*arguments, cwd=folder, env={**NO_CUDA, **variables}, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("editable", [True, False])
def test_pip_installs_without_the_extension_and_says_so(tmp_path, editable):
    pytest.importorskip("pip", reason="this environment has no pip")
    venv.create(tmp_path / "env", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path / "env")}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "parent.pth").write_text("".join([*lines, "import deform_compat.auto\n"]))
    clone = project(tmp_path / "clone", {"_C": KNOWN, "fast": UNKNOWN}, "CUDAExtension", INSISTS)

    def python(*arguments):
        variables = with_checkout_on_path(NO_CUDA)
        return run_program(tmp_path / "env/bin/python", *arguments, cwd=tmp_path, env=variables)

    options = ["--no-build-isolation", "--no-index", "--no-cache-dir", "--use-pep517"]
    said = python("-m", "pip", "install", *options, *["-e"] * editable, clone).stderr
    assert "net._C was not built (OSError: it needs a GPU and the CUDA toolkit)" in said
    assert "will raise when called: their_own." in said
    assert "net.fast was not built" in said
    if not editable:
        shutil.rmtree(clone)
    code = "import torch; from net import _C; print(_C.dcn_v2_forward.__module__)"
    (tmp_path / "script.py").write_text(code)
    assert python("script.py").stdout.strip() == "net._C"


@pytest.mark.slow
def test_a_top_level_extension_is_found_without_its_clone(tmp_path):
    clone = project(tmp_path / "clone", {"dcn_cuda": KNOWN, "sort_cuda": UNKNOWN})
    script = clone / "setup.py"
    script.write_text(script.read_text().replace("net.{name}", "{name}"))
    assert build(clone).returncode == 0
    (clone / "lib").rename(tmp_path / "site-packages")
    shutil.rmtree(clone)
    code = (
        "import deform_compat.auto, dcn_cuda, sort_cuda; dcn_cuda.dcn_v2_forward, sort_cuda.parse"
    )
    run_python("-c", code, cwd=tmp_path / "site-packages", env=NO_CUDA)


def test_what_builds_is_kept_beside_what_fails(tmp_path):
    done = build(project(tmp_path, {"_C": KNOWN, "fast": that_builds(UNKNOWN)}))
    assert done.returncode == 0, done.stderr
    assert "deform_compat: net._C was not built" in done.stderr
    assert [file.name.partition(".")[0] for file in tmp_path.glob("lib/net/*.so")] == ["fast"]


@pytest.mark.parametrize(
    "sources",
    [
        {"_C": UNKNOWN},
        slow({"_C": that_builds(KNOWN), "fast": UNKNOWN}),
        slow({"_C": KNOWN, "fast": "#error it binds nothing"}),
    ],
    ids=["unrelated", "only a sibling fails", "no bindings"],
)
def test_any_other_failed_build_still_fails(tmp_path, sources):
    done = build(project(tmp_path, sources))
    assert done.returncode == 1
    assert "#error" in done.stdout + done.stderr
    assert "was not built" not in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("source", "words"), [(UNKNOWN, "extensions"), (KNOWN, "fast")])
def test_a_script_gets_the_truth_about_cuda_in_every_other_case(tmp_path, source, words):
    done = build(project(tmp_path, {"_C": source}, guard=INSISTS), DEFORM_COMPAT=words)
    assert "NotImplementedError: CUDA is required" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("source", "status"), [(KNOWN, 0), (UNKNOWN, 1)])
def test_a_cuda_extension_with_no_toolkit(tmp_path, source, status):
    guard = "torch.utils.cpp_extension.CUDA_HOME = None"
    done = build(project(tmp_path, {"_C": source}, "CUDAExtension", guard))
    assert done.returncode == status
    assert "CUDA_HOME environment variable is not set" in done.stderr
