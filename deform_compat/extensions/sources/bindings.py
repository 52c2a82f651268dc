"""Reads the names that an extension's sources give to Python."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from deform_compat.extensions.sources import tree
from deform_compat.names import DEFORMABLE_FUNCTIONS, any_is_deformable

# A string is matched too, and kept, since one such as "http://" is no comment.
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_MODULE = re.compile(r"\bPYBIND11_MODULE\s*\(\s*(\w+)")
# These are ``m.def("name", &space::function`` and ``py::class_<Type>(m, "Name")``.
_FUNCTION = re.compile(r'\.\s*def\s*\(\s*"(\w+)"\s*,\s*&?\s*(?:\w+::)*(\w*)')
_CLASS = re.compile(r'\bclass_<[^;"]{0,200}>\s*\w*\s*\(\s*\w+\s*,\s*"(\w+)"')
# Such a block has ``m.def`` too, but its names go to ``torch.ops`` and not into the module.
_TORCH_LIBRARY = re.compile(r"\bTORCH_LIBRARY\w*\s*\([^{}]*\{[^}]*\}")
_CYTHON_FUNCTION = re.compile(r"^def +(\w+)", re.MULTILINE)
# A library holds each bound name as a string of C. Only these kinds of name matter to us.
_STRING_IN_A_LIBRARY = re.compile(rb"\0([a-z][a-z0-9_]{2,80})(?=\0)")
_FUNCTION_IN_A_LIBRARY = re.compile(r"\w+_(for|back)ward\w*|\w*nms")


class Bindings(NamedTuple):
    """What one extension gives to Python."""

    functions: dict[str, str]  # For each name, the C++ function that it is bound to, or "".
    files: tuple[Path, ...] = ()  # The sources that bind those names, if there are any.

    def is_deformable(self) -> bool:
        return any_is_deformable(self.functions)

    def code(self, part: str = "") -> str:
        """The code in and below the folders of ``files``, from the paths there that have ``part``.

        Some functions have one name and one signature, but several kinds of arithmetic. Only their
        kernels tell those apart.
        """
        texts = []
        for folder in sorted({file.parent for file in self.files}):
            for file in tree.sources_in(folder):
                if part.lower() in str(file.relative_to(folder)).lower():
                    texts.append(_code_of(file))
        return "\n".join(texts)


def bound_in(files: Iterable[Path]) -> Bindings:
    """What these sources bind between them."""
    functions: dict[str, str] = {}
    binding_files = []
    for file in files:
        found = _functions_in(file)
        if found:
            functions.update(found)
            binding_files.append(file)
    return Bindings(functions, tuple(binding_files))


def bound_in_library(library: Path) -> Bindings:
    """What a deformable library may bind. It can list too much, since it cannot be loaded."""
    try:
        with open(library, "rb") as file:
            content = file.read(tree.MOST_BYTES_OF_A_LIBRARY)
    except OSError:
        return Bindings({})
    if not any(part.encode() in content for part in DEFORMABLE_FUNCTIONS):
        return Bindings({})  # Any other library is spared the slower search.
    names = []
    for string in _STRING_IN_A_LIBRARY.findall(content):
        # A linker stores "deform_conv_forward" only as the end of "modulated_deform_conv_forward".
        words = string.decode().split("_")
        names += ["_".join(words[start:]) for start in range(len(words))]
    return Bindings({name: "" for name in names if _FUNCTION_IN_A_LIBRARY.fullmatch(name)})


def module_defined_by(file: Path) -> str | None:
    """The name that a source gives to its module. It is None if the file defines no module.

    Most say ``TORCH_EXTENSION_NAME``, and so leave the name to their build.
    """
    if file.suffix == ".pyx":
        return file.stem
    if "PYBIND11_MODULE" not in tree.text_of(file):  # This spares most files the slower search.
        return None
    definition = _MODULE.search(_code_of(file))
    return None if definition is None else definition[1]


def _functions_in(file: Path) -> dict[str, str]:
    if file.suffix == ".pyx":
        return dict.fromkeys(_CYTHON_FUNCTION.findall(tree.text_of(file)), "")
    code = _TORCH_LIBRARY.sub("", _code_of(file))
    return {**dict(_FUNCTION.findall(code)), **dict.fromkeys(_CLASS.findall(code), "")}


def _code_of(file: Path) -> str:
    """Its text, without comments."""
    text = tree.text_of(file)
    if file.suffix == ".pyx":
        return re.sub(r"#.*", "", text)
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or " ", text)
