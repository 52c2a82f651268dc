"""The package as users get it. It is built with no compiler: quick, and a case in itself."""

import shutil
import sys
from importlib import metadata
from importlib.util import find_spec

import pytest
import torch

import deform_compat
from tests.dormant import distributed_job
from tests.dormant.installs import NO_COMPILER, Environment, copy_sources
from tests.support.processes import LOOPBACK, ROOT, run_program, run_python, slow, under_torchrun

pytestmark = [
    pytest.mark.skipif(
        not (find_spec("build") and find_spec("setuptools"))
        or tuple(map(int, metadata.version("setuptools").split(".")[:2])) < (70, 1),
        reason="building a wheel offline needs build and setuptools>=70.1",
    ),
]

STATE = """
import sys
armed = "deform_compat" in sys.modules and sys.modules["deform_compat"].is_patched()
state = sys.modules.get("deform_compat.settings.state")
print(("fast" if state.settings.fast else "on") if armed else "off", "torch" in sys.modules)
"""
REPORT_ROUTES = """
import sys
print("routes", sorted(sys.modules["deform_compat"].stats()))
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return copy_sources(tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def wheel(sources):
    run_python("-m", "build", "--wheel", "--no-isolation", cwd=sources, env=NO_COMPILER)
    (built,) = sources.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def shared_install(wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("venv") / "naïve 目录").install(wheel)


@pytest.fixture
def installed(shared_install):
    yield shared_install

    (shared_install.site_packages / "deform_compat.enabled").unlink(missing_ok=True)


def state(environment, variable=""):
    result = environment.run("python", "-c", STATE, env={"DEFORM_COMPAT": variable})
    assert result.stderr == ""
    switch, torch_is_loaded = result.stdout.split()
    assert torch_is_loaded == "False"
    return switch


def test_installing_switches_nothing_on_and_imports_nothing(installed):
    code = "import sys; print([name for name in sys.modules if name.startswith('deform_compat')])"
    assert installed.run("python", "-c", code).stdout == "[]\n"
    version = installed.run("deform-compat", "--version").stdout
    assert version == f"deform-compat {deform_compat.__version__}\n"


def test_the_variable_overrides_enable_both_ways(installed):
    assert [state(installed, text) for text in ("", " Yes ", "FAST")] == ["off", "on", "fast"]
    installed.run("deform-compat", "enable", "fast")
    assert [state(installed, text) for text in ("", "Off", "1")] == ["fast", "off", "on"]
    assert installed.run("deform-compat", "run", "-c", STATE).stdout == "fast False\n"
    installed.run("deform-compat", "disable")
    assert state(installed) == "off"


def test_the_variable_does_nothing_outside_site_packages(installed, tmp_path):
    """As after ``pip install --target``, which leaves the .pth file in a folder on the path."""
    variables = {"DEFORM_COMPAT": "1", "PYTHONPATH": str(installed.site_packages)}
    other = Environment(tmp_path)
    assert other.run("python", "-c", STATE, env=variables).stdout == "off False\n"
    refusal = other.run("python", "-m", "deform_compat", "enable", env=variables, check=False)
    assert "has no deform_compat.pth" in refusal.stderr


def test_enable_works_where_an_earlier_sitecustomize_hides_the_users(installed, tmp_path):
    """As Debian's does, from the standard library's folder."""
    (tmp_path / "sitecustomize.py").touch()
    own, earlier = installed.site_packages / "sitecustomize.py", {"PYTHONPATH": str(tmp_path)}
    own.write_text("import deform_compat.auto")
    try:
        assert installed.run("python", "-c", STATE, env=earlier).stdout == "off False\n"
        installed.run("deform-compat", "enable")
        assert installed.run("python", "-c", STATE, env=earlier).stdout == "on False\n"
    finally:
        own.unlink()


@pytest.mark.parametrize("encoding", ["cp437", "cp1252"])
def test_a_path_that_the_output_cannot_spell_is_escaped(installed, encoding):
    for command in ("enable", "disable"):
        result = installed.run("deform-compat", command, env={"PYTHONIOENCODING": encoding})
        assert "ve \\u76ee\\u5f55" in result.stdout


def test_auto_keeps_the_settings_of_enable(installed):
    installed.run("deform-compat", "enable", "fast")
    assert "fast" in installed.run("python", "-c", "import deform_compat.auto" + STATE).stdout


@pytest.mark.parametrize("options", [[], ["-W", "error"]])
def test_an_unknown_word_warns_once_and_python_starts(installed, options):
    code = "import deform_compat.auto" + STATE
    result = installed.run("python", *options, "-c", code, env={"DEFORM_COMPAT": "fast,verfy"})
    assert result.stdout == "fast False\n"
    assert result.stderr.count("unknown word 'verfy'. Valid words: 1, true") == 1
    assert "Traceback" not in result.stderr


@pytest.mark.skipif(find_spec("sklearn") is None, reason="the example needs scikit-learn")
@pytest.mark.parametrize(
    "way", ["variable", *[slow(way) for way in ("sitecustomize", "enable", "run")]]
)
def test_the_example_without_its_two_lines(installed, tmp_path, way):
    lines = (ROOT / "examples/train_digits.py").read_text().splitlines()
    script = tmp_path / "train.py"
    script.write_text("\n".join(x for x in lines if "deform_compat" not in x) + REPORT_ROUTES)
    command, env = ["python", script, "--epochs=1"], {}
    if way == "sitecustomize":
        (tmp_path / "sitecustomize.py").write_text("import deform_compat.auto")
        env = {"PYTHONPATH": str(tmp_path)}
    elif way == "variable":
        env = {"DEFORM_COMPAT": "1"}
    elif way == "enable":
        installed.run("deform-compat", "enable")
    else:
        command[:1] = ["deform-compat", "run"]
    assert "routes ['native']" in installed.run(*command, env=env).stdout


def test_with_no_compiler_portable_takes_over_and_info_says_why(installed):
    report = installed.run("deform-compat", "info", env={"PYTHONIOENCODING": "ascii"}).stdout
    assert f"in {installed.site_packages}".encode("ascii", "backslashreplace").decode() in report
    assert "float32: runs on portable\n      cpu declined: " in report
    assert "compiler" in report


@pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(),
    reason="it needs torch.distributed and Linux's name for the loopback interface",
)
@pytest.mark.slow
def test_every_process_of_a_torchrun_job_is_patched(installed, tmp_path):
    job = shutil.copy(distributed_job.__file__, tmp_path)
    installed.run(
        *("deform-compat", "run", "--settings=backend=portable"),
        *under_torchrun(2),
        job,
        tmp_path,
        env=LOOPBACK,
    )
    stock = distributed_job.Network()
    stock(torch.stack([distributed_job.image(rank) for rank in range(2)])).backward()
    for rank in range(2):
        gradients, in_rank, in_worker = torch.load(tmp_path / f"rank{rank}.pt")
        assert in_rank == in_worker == {"portable": 1}
        torch.testing.assert_close(gradients, [parameter.grad for parameter in stock.parameters()])


@pytest.mark.skipif(shutil.which("git") is None, reason="git is not installed")
def test_an_install_from_git_is_the_same_and_uninstalls_cleanly(installed, sources, tmp_path):
    def files(environment):
        root = environment.site_packages
        return {path.relative_to(root) for path in root.glob("deform_compat/**/*")}

    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add sources"]):
        run_program(*git, *command, cwd=sources)
    environment = Environment(tmp_path / "venv").install(f"git+{sources.as_uri()}")
    assert files(environment) == files(installed)
    environment.run("deform-compat", "enable")
    assert state(environment) == "on"

    environment.run("python", "-m", "pip", "uninstall", "--yes", "deform-compat")
    assert [state(environment, text) for text in ("", "1")] == ["off", "off"]
    left = {path.name for path in environment.site_packages.iterdir()}
    assert left == {"borrowed.pth", "deform_compat.enabled"}


A_TEST = """
import torch, torchvision, deform_compat

def test_a_layer():
    layer = torchvision.ops.DeformConv2d(1, 1, 1)
    layer(torch.ones(1, 1, 2, 2), torch.zeros(1, 2, 2, 2)).sum().backward()
    assert deform_compat.stats() == {"portable": 1}
"""


@pytest.mark.parametrize(
    ("way", "workers", "source"),
    [
        ("variable", "0", A_TEST),
        ("enable", "1", "def test_nothing(): pass"),
        slow("variable", "2", A_TEST),
        slow("enable", "0", A_TEST),
    ],
    ids=["variable", "enable and xdist", "variable and xdist", "enable"],
)
def test_pytest_runs_with_warnings_as_errors(installed, tmp_path, way, workers, source):
    """An editable install would hide the fault, since pytest reads the list of installed files."""
    (tmp_path / "test_it.py").write_text(source)
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error")
    variables = {"PYTEST_ADDOPTS": "", "DEFORM_COMPAT": "fast,verify" if way == "variable" else ""}
    if way == "enable":
        installed.run("deform-compat", "enable", "fast,verify")
    options = ("-q", "-W", "error", "-n", workers, tmp_path)
    result = installed.run("python", "-m", "pytest", *options, env=variables)
    assert "1 passed" in result.stdout
    assert "Warning" not in result.stdout + result.stderr


def test_unpatch_outlasts_a_second_reading_of_the_pth_file(installed):
    again = f"import site; site.addsitedir({str(installed.site_packages)!a})"
    code = f"import deform_compat; deform_compat.unpatch(); {again}{STATE}"
    assert installed.run("python", "-c", code, env={"DEFORM_COMPAT": "1"}).stdout == "off False\n"
