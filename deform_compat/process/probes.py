"""Tells code that needs a name from a *probe*, which only asks whether the name exists."""

from __future__ import annotations

import ast
import dis
import linecache
import warnings
from types import FrameType

from deform_compat.process.modules import frames_from

_NOT_THE_PROGRAM = ("deform_compat", "importlib", "_frozen_importlib", "_frozen_importlib_external")
_READS = ("IMPORT_NAME", "IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")
_CATCH_A_MISSING_NAME = {
    "AttributeError",
    "BaseException",
    "Exception",
    "ImportError",
    "ModuleNotFoundError",
}


def is_probing_a_module(innermost: FrameType) -> bool:
    """Whether the import under way is a call of ``find_spec``, or has a ``try`` of its own."""
    for frame in frames_from(innermost):
        module_name = str(frame.f_globals.get("__name__"))
        if module_name == "importlib.util":
            return True
        if module_name.partition(".")[0] not in _NOT_THE_PROGRAM:
            return _copes_with_a_missing_name(frame)
    return False


def is_probing_an_attribute(reader: FrameType) -> bool:
    """Whether the frame reads it through a call, such as ``hasattr``, or inside a ``try``."""
    opname = dis.opname[reader.f_code.co_code[reader.f_lasti]]
    return opname not in _READS or _copes_with_a_missing_name(reader)


def _copes_with_a_missing_name(frame: FrameType) -> bool:
    """Each release of Python compiles ``try`` in its own way, so this reads the source."""
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has warned of the file's faults already.
            tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    return _is_caught(tree, frame.f_lineno, by_an_outer_try=False)


def _is_caught(node: ast.AST, line: int, by_an_outer_try: bool) -> bool:
    """Goes down through the statements that hold the line."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        by_an_outer_try = False  # A ``try`` around a definition does not cover the calls.
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", 0) <= line <= getattr(child, "end_lineno", -1):
            if isinstance(node, ast.Try) and child in node.body:
                by_an_outer_try = by_an_outer_try or any(map(_carries_on, node.handlers))
            return _is_caught(child, line, by_an_outer_try)
    return by_an_outer_try


def _carries_on(handler: ast.ExceptHandler) -> bool:
    if isinstance(handler.body[-1], ast.Raise):
        return False
    if handler.type is None:
        return True
    caught = {node.id for node in ast.walk(handler.type) if isinstance(node, ast.Name)}
    return not caught.isdisjoint(_CATCH_A_MISSING_NAME)
