"""Reads what a project's Python does with an extension, and what it does without one."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

from deform_compat.process import probes
from deform_compat.process.modules import frames_from
from deform_compat.process.syntax import always_stops, name_of, names_in, parsed

_ABOUT_CUDA = ("is_available", "CUDA_HOME")


def functions_used(importer: FrameType, module_name: str) -> set[str]:
    """The names that the importing file takes from a module, under whatever alias."""
    last_part = module_name.rpartition(".")[2]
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
    """Where the project or the script would catch this error, if we raised it now, and go on."""
    if probes.is_in_find_spec():
        return "a call of `find_spec`"  # Code that asks first is ready for either answer.
    for frame in frames_from(sys._getframe()):
        path = frame.f_code.co_filename
        is_the_script = frame.f_globals.get("__name__") == "__main__"
        # A virtual environment may lie inside the project.
        is_installed = "site-packages" in path and "site-packages" not in project.parts
        is_the_projects = project in Path(path).absolute().parents and not is_installed
        if (is_the_script or is_the_projects) and probes.goes_on_after(frame, [error]):
            return f"{path}, line {frame.f_lineno}"
    return None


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
