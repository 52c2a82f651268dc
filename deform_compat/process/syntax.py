"""Reads other people's Python files, without running them."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Sequence

_EXITS = ("exit", "quit")


def parsed(path: str) -> ast.Module:
    """It is empty for a file that cannot be read."""
    linecache.checkcache(path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has warned of the file's faults already.
        try:
            return ast.parse("".join(linecache.getlines(path)))
        except (SyntaxError, ValueError):
            return ast.Module(body=[], type_ignores=[])


def always_stops(block: Sequence[ast.stmt]) -> bool:
    """Whether every way through these statements ends in a ``raise`` or an exit."""
    if not block:
        return False
    last = block[-1]
    if isinstance(last, ast.If):
        return always_stops(last.body) and always_stops(last.orelse)
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return name_of(last.value.func) in _EXITS
    return isinstance(last, ast.Raise)


def names_in(code: ast.AST) -> set[str]:
    return {name_of(node) for node in ast.walk(code)}


def name_of(node: ast.AST) -> str:
    """The last part of a name such as ``sys.exit``. It is empty for anything else."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""
