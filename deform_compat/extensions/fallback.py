"""Loads an installed extension, and the supplied module in its place if that fails.

What is hooked: the loader in the real module's spec is replaced by a ``FallbackLoader``.
When: finder.py does that for each import of an installed module that we may be able to supply.
The undo: the real loader goes back before the module runs, so a module that loads bears no trace.
One that fails is emptied and filled with our stand-in, and stays so after ``unpatch()``.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import FunctionType, ModuleType

from deform_compat.process.failures import one_line, warn
from deform_compat.settings import state

# These come from a missing symbol or library, a failed just-in-time build, or a query about a GPU
# that is not there. In a torch without CUDA, that query raises an AssertionError.
_LOAD_ERRORS = (ImportError, OSError, RuntimeError, AssertionError)


class FallbackLoader(Loader):
    def __init__(
        self,
        real: ModuleSpec,
        stand_in: Callable[[], ModuleSpec | None],
        on_real: Callable[[str], None],
    ) -> None:
        """``on_real`` is called with the module's name if the real one loads.

        If not, ``stand_in`` gives our module's spec, or None to let the import fail.
        """
        self._real = real
        self._real_loader = real.loader
        self._stand_in = stand_in
        self._on_real = on_real
        self._error_in_creation: Exception | None = None

    def __getattr__(self, name: str) -> object:
        """The real loader's other methods, such as ``get_source``."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._real_loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        """A compiled library is opened in this step. If that fails, Python makes a plain module."""
        import torch  # noqa: F401 - A working extension cannot find torch's libraries without it.

        assert self._real_loader is not None
        try:
            return self._real_loader.create_module(spec)
        except _LOAD_ERRORS as error:
            self._error_in_creation = error
            return None

    def exec_module(self, module: ModuleType) -> None:
        self._real.loader = self._real_loader
        module.__loader__ = self._real_loader
        error = self._error_in_creation
        self._error_in_creation = None
        if error is None:
            error = self._run_the_real_one(module)
        if error is None:
            self._on_real(self._real.name)
            return
        supplied = self._stand_in()
        if supplied is None:
            raise error
        warn(
            f"{self._real.name} at {self._real.origin} failed to load "
            f"({type(error).__name__}: {error}), so a stand-in takes its place."
        )
        state.findings[self._real.name] = {f"supplied, since it did not load ({one_line(error)})"}
        self._run_ours(module, supplied)

    def _run_the_real_one(self, module: ModuleType) -> Exception | None:
        """Returns an error that calls for our stand-in, and raises any other."""
        assert self._real_loader is not None
        try:
            self._real_loader.exec_module(module)
            _refuse_legacy_functions(module)
        except _LOAD_ERRORS as error:
            if _is_a_namesake(self._real, error):
                raise
            return error
        return None

    def _run_ours(self, module: ModuleType, supplied: ModuleSpec) -> None:
        """The import already holds this module object, so ours must run in it."""
        for name in list(sys.modules):
            if name.startswith(f"{self._real.name}."):  # This part of a package did load.
                del sys.modules[name]
        vars(module).clear()
        vars(module).update(vars(module_from_spec(supplied)))
        assert supplied.loader is not None
        supplied.loader.exec_module(module)


def _refuse_legacy_functions(module: ModuleType) -> None:
    """CenterNet's copy of DCNv2 loads, but calls instances of autograd functions."""
    from torch.autograd import Function

    for name, value in vars(module).items():
        if isinstance(value, type) and issubclass(value, Function) and _is_legacy(value):
            raise RuntimeError(f"{name} is a legacy autograd function, which torch cannot run")


def _is_legacy(function: type) -> bool:
    """A modern autograd function has no ``__init__``, and its forward is a static method."""
    methods = vars(function)
    return all(isinstance(methods.get(name), FunctionType) for name in ("__init__", "forward"))


def _is_a_namesake(real: ModuleSpec, error: Exception) -> bool:
    """Whether it is unrelated Python code, which failed only for want of some other package."""
    if not isinstance(error, ModuleNotFoundError) or not str(real.origin).endswith(".py"):
        return False
    missing_package = str(error.name).partition(".")[0]
    own_package = real.name.partition(".")[0]
    if missing_package in ("torch", own_package):
        return False
    return not any(b"deform" in file.read_bytes().lower() for file in _source_files(real))


def _source_files(spec: ModuleSpec) -> list[Path]:
    files: list[Path] = []
    for folder in spec.submodule_search_locations or ():
        files += Path(folder).rglob("*.py")
    return files or [Path(str(spec.origin))]
