"""A Python with a ``._pth`` file, laid out as ComfyUI's portable build is."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

import deform_compat
from deform_compat.settings import marker
from tests.support.processes import ROOT, run_program

pytestmark = pytest.mark.skipif(
    sys.platform != "win32" and (sys.platform != "linux" or sys.version_info < (3, 11)),
    reason="it needs Windows, or Linux with Python 3.11",
)
COMMAND = ("-m", "deform_compat")
IS_ON = ("-c", "import deform_compat; print(deform_compat.is_patched())")


class Embedded:
    def __init__(self, folder):
        self.folder = folder
        home = Path(sys.base_prefix)
        if os.name == "nt":
            self.site_packages = folder / "Lib/site-packages"
            program, libraries = home / "python.exe", list(home.glob("*.dll"))
            libraries += home.glob("Library/bin/ffi*.dll")  # where conda keeps that of ctypes
            modules = home / "DLLs"
        else:
            self.site_packages = folder / "lib/python{}.{}/site-packages".format(*sys.version_info)
            program, libraries = Path(sys.executable).resolve(), []
            modules = sysconfig.get_config_var("DESTSHARED")
        self.site_packages.mkdir(parents=True)
        for library in libraries:
            shutil.copy(library, folder)
        self.program = shutil.copy(program, folder / f"python{sysconfig.get_config_var('EXE')}")
        self.path = [sysconfig.get_path("stdlib"), modules, self.site_packages.relative_to(folder)]
        shutil.copytree(Path(deform_compat.__file__).parent, self.site_packages / "deform_compat")
        shutil.copy(ROOT / "deform_compat.pth", self.site_packages)

    def write_path_file(self, *lines):
        text = "\n".join(map(str, [*self.path, *lines]))
        (self.folder / "python._pth").write_text(text, encoding="utf-8")

    def run(self, *arguments, variable=""):
        # A relocatable Python finds its shared library by a path that the copy has lost.
        env = {"DEFORM_COMPAT": variable, "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib"}
        return run_program(self.program, "-s", *arguments, env=env, check=False)


@pytest.fixture
def python(tmp_path):
    return Embedded(tmp_path / "naïve 目录" / "python_embeded")


def test_every_way_works_with_import_site(python):
    python.write_path_file("import site")
    assert python.run(*IS_ON).stdout == "False\n"
    assert python.run(*IS_ON, variable="fast").stdout == "True\n"
    assert python.run(*COMMAND, "run", *IS_ON).stdout == "True\n"
    for command, expected in (("enable", "True\n"), ("disable", "False\n")):
        assert python.run(*COMMAND, command).returncode == 0
        assert python.run(*IS_ON).stdout == expected


@pytest.mark.parametrize(
    ("lines", "advice"), [([], "Add the line `import site`"), (["import site"], "its own pip")]
)
def test_the_commands_refuse_where_they_would_do_nothing(python, lines, advice):
    python.write_path_file(*lines)
    if lines:
        (python.site_packages / "deform_compat.pth").unlink()
    for command in (["enable"], ["run", *IS_ON]):
        result = python.run(*COMMAND, *command)
        assert (result.returncode, result.stdout) == (1, "")
        assert advice in result.stderr
    assert not (python.site_packages / marker.NAME).exists()
    assert advice in python.run(*COMMAND, "info").stdout
