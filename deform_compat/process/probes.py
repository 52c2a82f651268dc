"""Tells code that needs a name from a *probe*, which only asks whether the name exists."""

from __future__ import annotations

import ast
import dis
import sys
from collections.abc import Iterable, Iterator
from types import FrameType

from deform_compat.process import importers, syntax
from deform_compat.process.modules import frames_from

_READS = ("IMPORT_NAME", "IMPORT_FROM", "LOAD_ATTR", "LOAD_METHOD")


def is_probing_a_module() -> bool:
    """Whether the import under way is a call of ``find_spec``, or has a ``try`` of its own."""
    if is_in_find_spec():
        return True
    importer = importers.nearest()
    return importer is not None and goes_on_after(importer, [ModuleNotFoundError])


def is_probing_an_attribute(reader: FrameType) -> bool:
    """Whether the frame reads it through a call, such as ``hasattr``, or inside a ``try``."""
    opname = dis.opname[reader.f_code.co_code[reader.f_lasti]]
    return opname not in _READS or goes_on_after(reader, [AttributeError, ImportError])


def is_in_find_spec() -> bool:
    """Whether the module is only asked for. The packages that ``find_spec`` imports are needed."""
    for frame in frames_from(sys._getframe()):
        if frame.f_globals.get("__name__") == "importlib.util":
            return True
        if frame.f_code.co_name == "_find_and_load" or not importers.is_machinery(frame):
            return False
    return False


def goes_on_after(frame: FrameType, errors: Iterable[type[Exception]]) -> bool:
    """Whether the frame would catch one of these errors at its present line, and not stop.

    Each release of Python compiles ``try`` in its own way, so this reads the source.
    """
    caught_as = {kind.__name__ for error in errors for kind in error.__mro__}
    caught_as.update(_aliases_of(caught_as, frame))
    is_caught = False
    node: ast.AST = syntax.parsed(frame.f_code.co_filename)
    while (child := _child_at(node, frame.f_lineno)) is not None:
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            is_caught = False  # A ``try`` around a definition does not cover the calls.
        elif isinstance(node, (ast.Try, ast.With)) and child in node.body:
            is_caught = is_caught or _swallows(node, caught_as)
        node = child
    return is_caught


def _aliases_of(error_names: set[str], frame: FrameType) -> Iterator[str]:
    """The frame's variables that hold one of these classes, alone or in a tuple."""
    for name, value in [*frame.f_globals.items(), *frame.f_locals.items()]:
        kinds = value if type(value) is tuple else (value,)
        if any(type(kind) is type and kind.__name__ in error_names for kind in kinds):
            yield name


def _child_at(node: ast.AST, line: int) -> ast.AST | None:
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno"):
            if child.lineno <= line <= getattr(child, "end_lineno", -1):
                return child
        elif hasattr(child, "body") and _child_at(child, line) is not None:
            return child  # The case of a ``match`` has no lines of its own.
    return None


def _swallows(block: ast.Try | ast.With, caught_as: set[str]) -> bool:
    if isinstance(block, ast.With):
        contexts = [syntax.names_in(item.context_expr) for item in block.items]
        return any("suppress" in names and names & caught_as for names in contexts)
    for handler in block.handlers:
        if handler.type is None or syntax.names_in(handler.type) & caught_as:
            # Only the first handler that fits would run. A lazy module's may answer ``hasattr``.
            says_it_is_absent = "AttributeError" in syntax.names_in(handler.body[-1])
            return says_it_is_absent or not syntax.always_stops(handler.body)
    return False
