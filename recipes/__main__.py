"""Runs each recipe of table.py on a CPU, and prints a row for each thing that it checks.

A recipe gets a copy of its clone, and a virtual environment in FOLDER/.environments that sees this
Python's packages too. Its output is kept there as recipe.log. It needs a POSIX shell.
"""

from __future__ import annotations

import argparse
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from recipes.recipe import ROOT, Recipe
from recipes.table import RECIPES

# These shell functions come before a recipe's commands. The environment has no pip of its own, and
# the recipe's check stands in for the reader's script.
_PREAMBLE = """
pip() { command python -m pip "$@" --constraint "$RECIPE_PINS"; }
python() { cp "$RECIPE_SCRIPT" your_script.py; command python "$@"; }
"""
_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "MPLBACKEND": "agg",
    "YOLO_OFFLINE": "true",
    "PIP_COMPILE": "false",
}


def main(arguments: list[str] | None = None) -> int:
    known = {recipe.name: recipe for recipe in RECIPES}
    parser = argparse.ArgumentParser("python dev.py models", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the clones, under their own names")
    parser.add_argument("names", nargs="*", help=f"by default all of {', '.join(known)}")
    options = parser.parse_args(arguments)
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    for name in options.names:
        if name not in known:
            parser.error(f"no recipe is named {name}. There are {', '.join(known)}")
    failed = False
    for name in options.names or known:
        for row in run(known[name], options.folder.resolve()):
            print(f"{name:<17}{row}", flush=True)
            if row.startswith("FAILED"):
                failed = True
    return 1 if failed else 0


def run(recipe: Recipe, folder: Path) -> list[str]:
    """The rows that the recipe's check reports, and one more if the recipe fails."""
    clones = [clone.folder for clone in recipe.clones]
    for name in clones:
        if not (folder / name).is_dir():
            return [f"skipped {folder / name} is missing"]
    home = _environment(folder / ".environments" / recipe.check)
    with tempfile.TemporaryDirectory() as scratch, open(home / "recipe.log", "w") as log:
        for name in clones:
            ignore = shutil.ignore_patterns(".git")
            shutil.copytree(folder / name, Path(scratch, name), symlinks=True, ignore=ignore)
        script = Path(scratch, "script")
        rows = Path(scratch, "rows")
        script.write_text(f"import recipes.checks.{recipe.check}\n")
        rows.touch()
        variables = {
            **{name: value for name, value in os.environ.items() if name != "DEFORM_COMPAT"},
            **_SETTINGS,
            "PATH": os.pathsep.join([str(home / "bin"), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "RECIPE_CLONES": str(folder),
            "RECIPE_PINS": str(ROOT / "recipes" / "pins.txt"),
            "RECIPE_ROWS": str(rows),
            "RECIPE_SCRIPT": str(script),
            "TORCH_HOME": scratch,
            "YOLO_CONFIG_DIR": scratch,
        }
        command = ["sh", "-ec", _PREAMBLE + "\n".join(recipe.commands)]
        status = subprocess.call(command, cwd=scratch, env=variables, stdout=log, stderr=log)
        found = rows.read_text().splitlines()
    if status != 0 or not found:
        found.append(f"FAILED  status {status}: see {log.name}")
    return found


def _environment(home: Path) -> Path:
    """Makes a virtual environment that also sees this Python's packages and their .pth files."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "parent.pth").write_text("".join(lines))
    return home


if __name__ == "__main__":
    sys.exit(main())
