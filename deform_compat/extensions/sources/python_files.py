"""Reads what a project's Python does with an extension, and what it does without one."""

from __future__ import annotations

import ast
import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FrameType

from deform_compat.process.modules import frames_from

_EXITS = ("exit", "quit")
_ABOUT_CUDA = ("is_available", "CUDA_HOME")


def functions_used(importer: FrameType, module_name: str) -> set[str]:
    """The names that the importing file takes from a module, under whatever alias."""
    last_part = module_name.rpartition(".")[2]
    nodes = list(ast.walk(_parsed(importer.f_code.co_filename)))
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
        if isinstance(node, ast.Attribute) and _name_of(node.value) in aliases:
            used.add(node.attr)
    return {name for name in used if name[0].isalpha()}  # Not ``*``, nor such as ``__file__``.


def place_that_copes(error: type[Exception], project: Path) -> str | None:
    """Where the project or the script would catch this error, if we raised it now, and go on."""
    for frame in frames_from(sys._getframe()):
        path = frame.f_code.co_filename
        if frame.f_code.co_name == "find_spec" and frame.f_globals["__name__"] == "importlib.util":
            return "a call of `find_spec`"  # Code that asks first is ready for either answer.
        is_the_script = frame.f_globals.get("__name__") == "__main__"
        # A virtual environment may lie inside the project.
        is_installed = "site-packages" in path and "site-packages" not in project.parts
        is_the_projects = project in Path(path).absolute().parents and not is_installed
        if (is_the_script or is_the_projects) and _copes(_parsed(path), frame.f_lineno, error):
            return f"{path}, line {frame.f_lineno}"
    return None


def insists_on_cuda(script: str) -> bool:
    """Whether a ``setup.py`` has a test of CUDA that ends it on a machine without."""
    for statement in _unconditional_statements(_parsed(script).body):
        if not isinstance(statement, (ast.If, ast.Assert)):
            continue
        test = ast.unparse(statement.test)
        if not any(word in test for word in _ABOUT_CUDA):
            continue
        if isinstance(statement, ast.Assert):
            return True
        is_negated = test.startswith("not ") or test.endswith(" is None")
        if _always_stops(statement.body if is_negated else statement.orelse):
            return True
    return False


def _parsed(path: str) -> ast.Module:
    """It is empty for a file that cannot be read."""
    linecache.checkcache(path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has warned of the file's faults already.
        try:
            return ast.parse("".join(linecache.getlines(path)))
        except SyntaxError:
            return ast.Module(body=[], type_ignores=[])


def _copes(file: ast.Module, line: int, error: type[Exception]) -> bool:
    caught_as = {kind.__name__ for kind in error.__mro__}
    for node in ast.walk(file):
        if isinstance(node, ast.Try) and _holds(node.body, line):
            for handler in node.handlers:
                if handler.type is None or caught_as & _names_in(handler.type):
                    if not any(_stops(inner) for inner in ast.walk(handler)):
                        return True
                    break  # Only the first handler that fits would run.
        elif isinstance(node, ast.With) and _holds(node.body, line):
            for item in node.items:
                names = _names_in(item.context_expr)
                if "suppress" in names and caught_as & names:
                    return True
    return False


def _holds(block: Sequence[ast.stmt], line: int) -> bool:
    return block[0].lineno <= line <= (block[-1].end_lineno or 0)


def _unconditional_statements(block: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """The statements of a script and its functions, but not those that depend on an option."""
    for statement in block:
        yield statement
        if isinstance(statement, ast.If) and "__name__" not in _names_in(statement.test):
            continue
        if isinstance(statement, (ast.FunctionDef, ast.For, ast.If)):
            yield from _unconditional_statements(statement.body)


def _always_stops(block: Sequence[ast.stmt]) -> bool:
    if not block:
        return False
    last = block[-1]
    if isinstance(last, ast.If):
        return _always_stops(last.body) and _always_stops(last.orelse)
    return _stops(last)


def _stops(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return _name_of(node.value.func) in _EXITS
    return isinstance(node, ast.Raise)


def _names_in(expression: ast.expr) -> set[str]:
    return {_name_of(node) for node in ast.walk(expression)}


def _name_of(node: ast.AST) -> str:
    """The last part of a name such as ``sys.exit``. It is empty for anything else."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _last_part(dotted: str) -> str:
    return dotted.rpartition(".")[2]
