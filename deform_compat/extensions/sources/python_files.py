"""Reads what a project's Python does with an extension, and what it does without one."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

from deform_compat.process import importers, probes
from deform_compat.process.modules import frames_from, globals_of
from deform_compat.process.syntax import always_stops, name_of, names_in, parsed

_ABOUT_CUDA = ("is_available", "CUDA_HOME")


def functions_used(importer: FrameType, module_name: str) -> set[str]:
    """The names that the importing file takes from a module, under whatever alias."""
    last_part = _last_part(module_name)
    nodes = list(ast.walk(parsed(importer.f_code.co_filename)))
    used: set[str] = set()
    aliases = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and _last_part(node.module or "") == last_part:
            used.update(alias.name for alias in node.names)
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                if _last_part(alias.name) == last_part:
                    aliases.add(_last_part(alias.asname or alias.name))
    for node in nodes:
        if isinstance(node, ast.Attribute) and name_of(node.value) in aliases:
            used.add(node.attr)
    return {name for name in used if name[0].isalpha()}  # Not ``*``, nor such as ``__file__``.


def place_that_copes(error: type[Exception], project: Path) -> str | None:
    """Where the program would catch this error, if we raised it now, and go on.

    The importing line counts, and so do the project and the script. The libraries that lead there
    do not: a test runner or a notebook catches every error, and has no other way to compute.
    """
    if probes.is_in_find_spec():
        return "a call of `find_spec`"  # Code that asks first is ready for either answer.
    importer = importers.nearest()
    for frame in frames_from(importer):
        counts = frame is importer or _is_the_script(frame) or _is_in(project, frame)
        if counts and probes.goes_on_after(frame, [error]):
            return f"{frame.f_code.co_filename}, line {frame.f_lineno}"
    return None


def _is_the_script(frame: FrameType) -> bool:
    """With ``python -m``, the main module may be a tool of Python's own, such as ``pdb``."""
    is_main = frame.f_globals is globals_of(sys.modules.get("__main__"))
    real_name = getattr(frame.f_globals.get("__spec__"), "name", "")
    return is_main and not importers.is_never_touched(real_name)


def _is_in(project: Path, frame: FrameType) -> bool:
    file = Path(frame.f_code.co_filename).resolve()
    if "site-packages" in file.parts:  # A virtual environment may lie inside a clone.
        return "site-packages" in project.parts and project in file.parents
    # A clone with no setup.py still has more code beside its package.
    clone = project if os.path.isfile(project / "setup.py") else project.parent
    module_name = str(frame.f_globals.get("__name__"))
    return clone in file.parents and not importers.is_never_touched(module_name)


def insists_on_cuda(script: str) -> bool:
    """Whether a ``setup.py`` has a test of CUDA that ends it on a machine without."""
    for statement in _unconditional_statements(parsed(script).body):
        if not isinstance(statement, (ast.If, ast.Assert)):
            continue
        test = ast.unparse(statement.test)
        if not any(word in test for word in _ABOUT_CUDA):
            continue
        if isinstance(statement, ast.Assert):
            return True
        is_negated = test.startswith("not ") or test.endswith(" is None")
        if always_stops(statement.body if is_negated else statement.orelse):
            return True
    return False


def _unconditional_statements(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a script and its functions, but not those that depend on an option."""
    for statement in block:
        yield statement
        if isinstance(statement, ast.If) and "__name__" not in names_in(statement.test):
            continue
        if isinstance(statement, (ast.FunctionDef, ast.For, ast.If)):
            yield from _unconditional_statements(statement.body)


def _last_part(dotted: str) -> str:
    return dotted.rpartition(".")[2]
